//! One weight panel times a tile of activation rows: `sums[t][r] = Σ_c panel[r][c] * x[t][c]`.
//!
//! A few columns of the panel are unpacked into registers, and every row of the tile streams past them, adding to
//! its sums in the L1 cache. So one body serves decoding, which memory bounds, and prefill, which the multipliers
//! bound, and a row's result does not depend on the rows beside it. Activations lie `[block of columns][row]`.

use bytemuck::{Pod, Zeroable};

use super::formats::{Block, Format, PIECE, Piece, WithFormat, with_format};
use super::panels::FLOAT_BLOCK;
use super::simd::{Simd, prefetch};
use crate::quant::DType;

/// How far ahead of their use weights are requested into the L2 cache, and from there into the L1. The L1 cache
/// tracks too few misses to keep memory busy by itself.
const AHEAD: [usize; 2] = [8192, 1024];

/// 32 activations as `scale * byte`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Quantised {
    bytes: [u32; 8],
    scale: f32,
    /// -128 times the sums of the first half, the second half and all of the bytes.
    offsets: [i32; 3],
}

pub type Floats = [f32; FLOAT_BLOCK];

impl Quantised {
    #[inline(always)]
    pub fn new<S: Simd>(s: S, values: &[f32; PIECE]) -> Self {
        let mut block = Self::zeroed();
        let bytes: &mut [u8; PIECE] = bytemuck::cast_mut(&mut block.bytes);
        block.scale = round_to_bytes(s, values, bytes);
        let [low, high] = [&bytes[..16], &bytes[16..]];
        let offset = |half: &[u8]| 128 * (128 * 16 - half.iter().map(|&byte| i32::from(byte ^ 128)).sum::<i32>());
        block.offsets = [offset(low), offset(high), offset(low) + offset(high)];
        block
    }
}

/// Rounds values to signed bytes of at most 127 in magnitude, and returns their scale.
#[inline(always)]
pub fn round_to_bytes<S: Simd>(s: S, values: &[f32; PIECE], bytes: &mut [u8]) -> f32 {
    let mut largest = s.splat(0.0);
    for values in values.chunks_exact(S::LANES) {
        largest = s.max(largest, s.with_bits(s.to_bits(s.load(values)) & s.int(u32::MAX >> 1)));
    }
    let scale = s.max_lane(largest) / 127.0;
    let inverse = s.splat(if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 });
    for (values, bytes) in values.chunks_exact(S::LANES).zip(bytes.chunks_exact_mut(S::LANES)) {
        s.store_i8(bytes, s.to_bits(s.fma(s.load(values), inverse, s.splat(super::math::ROUNDER))));
    }
    scale
}

/// Fills `sums`, `[rows][S::PANEL_ROWS]`, from a panel of a quantised type.
pub fn quantised<S: Simd>(s: S, dtype: DType, panel: &[u8], x: &[Quantised], sums: &mut [f32]) {
    struct Call<'a, S>(S, &'a [u8], &'a [Quantised], &'a mut [f32]);

    impl<S: Simd> WithFormat for Call<'_, S> {
        fn call<F: Format>(self) {
            let Self(s, panel, x, sums) = self;
            s.enable(
                #[inline(always)]
                move || multiply::<S, F>(s, panel, x, sums),
            );
        }
    }

    sums.fill(0.0);
    with_format(dtype, Call(s, panel, x, sums));
}

#[inline(always)]
fn request(bytes: &[u8], start: usize, len: usize) {
    for line in 0..len.div_ceil(64) {
        let now = bytes.as_ptr().wrapping_add(start + 64 * line);
        prefetch::<2>(now.wrapping_add(AHEAD[0]));
        prefetch::<1>(now.wrapping_add(AHEAD[1]));
    }
}

#[inline(always)]
fn multiply<S: Simd, F: Format>(s: S, panel: &[u8], mut x: &[Quantised], sums: &mut [f32]) {
    let (pieces, block_bytes) = const { (F::DTYPE.block_len() / PIECE, F::DTYPE.block_bytes() * S::PANEL_ROWS) };
    let rows = sums.len() / S::PANEL_ROWS;
    for bytes in panel.chunks_exact(block_bytes) {
        for j in 0..pieces {
            request(bytes, j * (block_bytes / pieces), block_bytes / pieces);
            let mut weights = [F::read(Block { s, bytes, first_row: 0 }, j); 2];
            if S::PANEL_VECTORS == 2 {
                weights[1] = F::read(Block { s, bytes, first_row: S::LANES }, j);
            }
            let column;
            (column, x) = x.split_at(rows);
            // Two rows at a time give the multipliers enough independent chains.
            let (pairs, rest) = column.as_chunks::<2>();
            for (x, sums) in pairs.iter().zip(sums.chunks_exact_mut(2 * S::PANEL_ROWS)) {
                accumulate::<S, F, 2>(s, &weights, x, sums);
            }
            if let [x] = rest {
                accumulate::<S, F, 1>(s, &weights, std::array::from_ref(x), &mut sums[(rows - 1) * S::PANEL_ROWS..]);
            }
        }
    }
}

#[inline(always)]
fn accumulate<S: Simd, F: Format, const T: usize>(s: S, weights: &[Piece<S>; 2], x: &[Quantised; T], sums: &mut [f32]) {
    let mut totals = [[s.splat(0.0); 2]; T];
    for group in 0..F::GROUPS {
        let (steps, which) = (8 / F::GROUPS, if F::GROUPS == 1 { 2 } else { group });
        let mut dots = [[s.dot_start(s.int(0), F::TOP); 2]; T];
        for t in 0..if F::ZERO > 0 { T } else { 0 } {
            let offset = s.shr_signed(s.int(x[t].offsets[which] as u32), F::ZERO.leading_zeros() as usize - 24);
            dots[t] = [s.dot_start(offset, F::TOP); 2];
        }
        for step in 0..steps {
            let k = group * steps + step;
            for t in 0..T {
                for v in 0..S::PANEL_VECTORS {
                    dots[t][v] = s.dot_step(dots[t][v], weights[v].codes[k], s.int(x[t].bytes[k]), F::TOP, step);
                }
            }
        }
        for t in 0..T {
            for v in 0..S::PANEL_VECTORS {
                let (dot, scale, total) =
                    (s.to_float(s.dot_end(dots[t][v])), weights[v].scales[group], &mut totals[t][v]);
                *total = if group == 0 { dot * scale } else { s.fma(dot, scale, *total) };
                if F::MINS {
                    let min = weights[v].mins[group] * s.splat(1.0 / 128.0);
                    *total = s.fma(s.to_float(s.int(x[t].offsets[which] as u32)), min, *total);
                }
            }
        }
    }
    for t in 0..T {
        for v in 0..S::PANEL_VECTORS {
            let sums = &mut sums[t * S::PANEL_ROWS + v * S::LANES..];
            s.store(sums, s.fma(totals[t][v], s.splat(x[t].scale), s.load(sums)));
        }
    }
}

/// Fills `sums`, `[rows][S::PANEL_ROWS]`, from a panel of floats.
pub fn floats<S: Simd>(s: S, dtype: DType, panel: &[u8], x: &[Floats], sums: &mut [f32]) {
    sums.fill(0.0);
    let rows = sums.len() / S::PANEL_ROWS;
    s.enable(
        #[inline(always)]
        move || {
            let block_bytes = dtype.row_bytes(FLOAT_BLOCK) * S::PANEL_ROWS;
            for (bytes, x) in panel.chunks_exact(block_bytes).zip(x.chunks_exact(rows)) {
                request(bytes, 0, block_bytes);
                let mut weights = [[s.splat(0.0); FLOAT_BLOCK]; 2];
                for v in 0..S::PANEL_VECTORS {
                    weights[v] = float_columns(dtype, Block { s, bytes, first_row: v * S::LANES });
                }
                for (x, sums) in x.iter().zip(sums.chunks_exact_mut(S::PANEL_ROWS)) {
                    for (weights, sums) in weights.iter().zip(sums.chunks_exact_mut(S::LANES)) {
                        let mut chains = [weights[0] * s.splat(x[0]), weights[1] * s.splat(x[1])];
                        for k in 2..FLOAT_BLOCK {
                            chains[k % 2] = s.fma(weights[k], s.splat(x[k]), chains[k % 2]);
                        }
                        s.store(sums, s.load(sums) + (chains[0] + chains[1]));
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn float_columns<S: Simd>(dtype: DType, block: Block<S>) -> [S::F; FLOAT_BLOCK] {
    let s = block.s;
    match dtype {
        DType::F16 => eight!(k => s.load_f16(block.field(2 * k, 2))),
        DType::BF16 => eight!(k => s.with_bits(s.load_u16(block.field(2 * k, 2)) << 16)),
        _ => eight!(k => s.with_bits(s.load_u32(block.field(4 * k, 4)))),
    }
}
