//! One weight panel times a tile of activation rows: `sums[t][r] = Σ_c panel[r][c] * x[t][c]`.
//!
//! A few rows are bound by memory, and meet the weights in registers as those are unpacked. More are bound by the
//! multipliers: a slab of 256 columns is unpacked into the L1 cache, and the rows stream past it in small tiles. The
//! arithmetic is the same both ways, so a row's result does not depend on the rows beside it.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::formats::{Block, Format, PIECE, Piece, WithFormat, with_format};
use super::gemm::Gemm;
use super::math::ROUNDER;
use super::memory::Input;
use super::panels::Panel;
use super::simd::{STRIPS, Simd, prefetch};
use crate::quant::DType;

/// Columns that stay in the L1 cache while the rows pass.
pub const SLAB: usize = 256;
const SLAB_PIECES: usize = SLAB / PIECE;

/// Up to this many rows, a buffer costs more than it saves.
const FEW_ROWS: usize = 4;

/// How many bytes beyond the current block of each strip a few rows request their weights.
const AHEAD: usize = 1024;

/// 32 activations as `scale * byte`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Quantised {
    bytes: [u32; 8],
    scale: f32,
    /// Minus the sums of the first half, the second half and all of the rounded values.
    totals: [f32; 3],
}

/// One row's activations in a slab. A row's last may be partly unused.
pub type Slab = [Quantised; SLAB_PIECES];

impl Quantised {
    /// `wide` says whether the weights have codes above 127.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, s: S, values: &[f32; PIECE], wide: bool) {
        let (scale, halves) = round_to_bytes(s, values, wide, bytemuck::bytes_of_mut(&mut self.bytes));
        let [low, high] = each!(half in [0 1] => -s.sum_lanes(halves[half]));
        (self.scale, self.totals) = (scale, [low * scale, high * scale, (low + high) * scale]);
    }
}

/// Rounds values to signed bytes of at most 127 in magnitude. Returns their scale and, by lanes, each half's sum.
#[inline(always)]
pub fn round_to_bytes<S: Simd>(s: S, values: &[f32; PIECE], wide: bool, bytes: &mut [u8]) -> (f32, [S::F; 2]) {
    let mut largest = s.splat(0.0);
    for at in 0..PIECE / S::LANES {
        let values = s.load(&values[at * S::LANES..]);
        largest = s.max(largest, s.abs(values));
        if S::PAIRS && wide {
            largest = s.max(largest, s.abs(s.pair_sums(values)));
        }
    }
    let scale = s.max_lane(largest) * (1.0 / 127.0);
    let inverse = s.splat(if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 });
    let mut halves = [s.splat(0.0); 2];
    for at in 0..PIECE / S::LANES {
        let (biased, half) = (s.fma(s.load(&values[at * S::LANES..]), inverse, s.splat(ROUNDER)), at * S::LANES / 16);
        s.store_i8(&mut bytes[at * S::LANES..], s.to_bits(biased));
        halves[half] = halves[half] + (biased - s.splat(ROUNDER));
    }
    (scale, halves)
}

/// Fills `sums`, which is `[row][S::PANEL_ROWS]`, from a panel of a quantised type. `x` is `[slab][row]`.
pub fn quantised<S: Simd>(s: S, dtype: DType, panel: Panel, x: &[Slab], sums: &mut [f32], scratch: &mut [f32]) {
    struct Call<'a, S>(S, Panel<'a>, &'a [Slab], &'a mut [f32], &'a mut [f32]);

    impl<S: Simd> WithFormat for Call<'_, S> {
        fn call<F: Format>(self) {
            let Self(s, panel, x, sums, scratch) = self;
            if const { is_tuned::<S, F>() } && sums.len() <= FEW_ROWS * S::PANEL_ROWS {
                return few_rows::<S, F>(s, panel, x, sums);
            }
            let slab_bytes = const { F::DTYPE.row_bytes(SLAB) * S::LANES };
            for (index, x) in x.chunks_exact(sums.len() / S::PANEL_ROWS).enumerate() {
                let start = index * slab_bytes;
                let slab = Panel {
                    bytes: &panel.bytes[start..],
                    strip_bytes: slab_bytes.min(panel.strip_bytes - start),
                    ..panel
                };
                (const { streamer::<S, F>() })(s, unpack::<S, F>(s, slab, scratch), x, sums, slab);
            }
        }
    }

    sums.fill(0.0);
    with_format(dtype, Call(s, panel, x, sums, scratch));
}

/// The types that are worth a loop of their own, which is slow to compile.
const fn is_tuned<S: Simd, F: Format>() -> bool {
    use DType::*;
    S::TUNED && matches!(F::DTYPE, Q4_0 | Q5_0 | Q8_0 | Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | IQ4_NL | IQ4_XS | MXFP4)
}

/// Runs a block of code for each piece of a block of weights. Unrolled, its shifts and offsets are constants.
macro_rules! each_piece {
    ($j:ident => $body:block) => {
        if const { is_tuned::<S, F>() && F::DTYPE.block_len() == SLAB } {
            eight!($j => $body);
        } else {
            for $j in 0..const { F::DTYPE.block_len() / PIECE } $body
        }
    };
}

/// A piece whose mins include the format's zero: `value = scale * code - min`.
#[inline(always)]
fn read<S: Simd, F: Format>(block: Block<S>, j: usize) -> Piece<S> {
    let (s, mut piece) = (block.s, F::read(block, j));
    let signed = S::SIGNED_CODES && F::TOP > 127;
    if signed {
        piece.codes = eight!(k => piece.codes[k] ^ s.int(0x8080_8080));
    }
    if !signed && F::ZERO > 0 {
        piece.mins = each!(group in [0 1] => piece.scales[group] * s.splat(F::ZERO as f32));
    }
    piece
}

/// How many steps of [`Simd::dot`] may pass before its sums must be widened: 1, 2, 4 or 8.
const fn run<S: Simd, F: Format>() -> usize {
    let (fit, steps) = (i16::MAX as usize / (2 * 127 * F::TOP as usize), 8 / F::GROUPS);
    match fit {
        _ if !S::PAIRS || fit >= steps => steps,
        0 => 1,
        _ => 1 << fit.ilog2(),
    }
}

fn few_rows<S: Simd, F: Format>(s: S, panel: Panel, x: &[Slab], sums: &mut [f32]) {
    s.enable(
        #[inline(always)]
        move || {
            let (pieces, block_bytes) = const { (F::DTYPE.block_len() / PIECE, F::DTYPE.block_bytes() * S::LANES) };
            let (share, rows, blocks) = (block_bytes / pieces, sums.len() / S::PANEL_ROWS, SLAB_PIECES / pieces);
            assert!(rows > 0 && panel.bytes.len() >= (STRIPS - 1) * panel.spacing + panel.strip_bytes);
            for block in 0..panel.strip_bytes / block_bytes {
                let x = &x[block / blocks * rows..][..rows];
                for strip in 0..STRIPS {
                    let start = strip * panel.spacing + block * block_bytes;
                    // SAFETY: the last strip's end was checked above.
                    let bytes = unsafe { panel.bytes.get_unchecked(start..start + block_bytes) };
                    each_piece!(j => {
                        for line in 0..share.div_ceil(64) {
                            prefetch::<1>(bytes.as_ptr().wrapping_add(block_bytes + AHEAD + j * share + 64 * line));
                        }
                        let piece = [read::<S, F>(Block { s, bytes }, j)];
                        for (x, sums) in x.iter().zip(sums.chunks_exact_mut(S::PANEL_ROWS)) {
                            let sums = &mut sums[strip * S::LANES..];
                            let mut sum = [[s.load(sums)]];
                            accumulate(s, F::GROUPS, const { run::<S, F>() }, &piece, [&x[block % blocks * pieces + j]], &mut sum);
                            s.store(sums, sum[0][0]);
                        }
                    });
                }
            }
        },
    );
}

/// Floats that hold an unpacked slab.
pub const fn scratch<S: Simd>() -> usize {
    SLAB_PIECES * STRIPS * size_of::<Piece<S>>() / size_of::<f32>()
}

/// `[piece][strip]`
type Unpacked<S> = [[Piece<S>; STRIPS]];

/// Unpacks up to a slab.
fn unpack<'a, S: Simd, F: Format>(s: S, slab: Panel, scratch: &'a mut [f32]) -> &'a Unpacked<S> {
    s.enable(
        #[inline(always)]
        move || {
            let (pieces, block_bytes) = const { (F::DTYPE.block_len() / PIECE, F::DTYPE.block_bytes() * S::LANES) };
            // SAFETY: a piece is only vectors, which take any bits, and `s` proves that they may exist.
            let (_, buffer, _) = unsafe { scratch.align_to_mut::<[Piece<S>; STRIPS]>() };
            let buffer = &mut buffer[..slab.strip_bytes / block_bytes * pieces];
            for strip in 0..STRIPS {
                for (bytes, buffer) in slab.strip(strip).chunks_exact(block_bytes).zip(buffer.chunks_exact_mut(pieces))
                {
                    each_piece!(j => {
                        let (piece, to) = (read::<S, F>(Block { s, bytes }, j), &mut buffer[j][strip]);
                        to.codes = piece.codes;
                        for group in 0..F::GROUPS {
                            (to.scales[group], to.mins[group]) = (piece.scales[group], piece.mins[group]);
                        }
                    });
                }
            }
            &*buffer
        },
    )
}

type Stream<S> = fn(S, &Unpacked<S>, &[Slab], &mut [f32], Panel);

/// Once unpacked, formats differ so little that a few loops serve them all.
const fn streamer<S: Simd, F: Format>() -> Stream<S> {
    match (F::GROUPS, run::<S, F>()) {
        (1, 1) => stream::<S, 1, 1>,
        (1, 2) => stream::<S, 1, 2>,
        (1, 4) => stream::<S, 1, 4>,
        (1, _) => stream::<S, 1, 8>,
        (_, 1) => stream::<S, 2, 1>,
        (_, 2) => stream::<S, 2, 2>,
        _ => stream::<S, 2, 4>,
    }
}

/// Multiplies an unpacked slab by every row, and all the while requests the slab that follows `packed` from memory.
fn stream<S: Simd, const GROUPS: usize, const RUN: usize>(
    s: S,
    pieces: &Unpacked<S>,
    x: &[Slab],
    sums: &mut [f32],
    packed: Panel,
) {
    s.enable(
        #[inline(always)]
        move || {
            let tiles = x.len().div_ceil(if S::ROOMY { 6 } else { 3 });
            let share = (packed.strip_bytes as u32).div_ceil((tiles * pieces.len()) as u32) as usize;
            let (mut ahead, mut row) = (packed.bytes.as_ptr().wrapping_add(packed.strip_bytes), 0);
            macro_rules! rows {
                ($rows:literal) => {{
                    let (x, sums) = (&x[row..row + $rows], &mut sums[row * S::PANEL_ROWS..][..$rows * S::PANEL_ROWS]);
                    for pair in 0..STRIPS / 2 {
                        let at = |t: usize, v: usize| t * S::PANEL_ROWS + (2 * pair + v) * S::LANES;
                        let mut held = [[s.splat(0.0); 2]; $rows];
                        for t in 0..$rows {
                            held[t] = each!(v in [0 1] => s.load(&sums[at(t, v)..]));
                        }
                        for (j, pieces) in (0..SLAB_PIECES).zip(pieces) {
                            each!(v in [0 1] => {
                                let next = ahead.wrapping_add((2 * pair + v) * packed.spacing + j * share);
                                prefetch::<2>(next);
                                if share > 64 {
                                    each!(line in [1 2] => prefetch::<2>(next.wrapping_add(64 * line)));
                                }
                            });
                            let mut column = [&x[0][j]; $rows];
                            for t in 0..$rows {
                                column[t] = &x[t][j];
                            }
                            accumulate(s, GROUPS, RUN, &pieces.as_chunks().0[pair], column, &mut held);
                        }
                        for t in 0..$rows {
                            each!(v in [0 1] => s.store(&mut sums[at(t, v)..], held[t][v]));
                        }
                    }
                    ahead = ahead.wrapping_add(pieces.len() * share);
                    $rows
                }};
            }
            while row < x.len() {
                row += match x.len() - row {
                    6.. if const { S::ROOMY } => rows!(6),
                    1 => rows!(1),
                    2 | 4 => rows!(2),
                    _ => rows!(3),
                };
            }
        },
    );
}

/// Adds the products of `V` vectors of weight rows with `T` activation rows. `groups` and `run` are constants.
#[inline(always)]
fn accumulate<S: Simd, const V: usize, const T: usize>(
    s: S,
    groups: usize,
    run: usize,
    weights: &[Piece<S>; V],
    x: [&Quantised; T],
    sums: &mut [[S::F; V]; T],
) {
    for group in 0..groups {
        let (steps, mut dots) = (8 / groups, [[s.int(0); V]; T]);
        for start in 0..steps / run {
            let mut partial = [[s.int(0); V]; T];
            for step in 0..run {
                let k = group * steps + start * run + step;
                let mut codes = [s.int(0); V];
                for v in 0..V {
                    codes[v] = weights[v].codes[k];
                }
                for t in 0..T {
                    let bytes = s.int(x[t].bytes[k]);
                    for v in 0..V {
                        let new = s.dot(partial[t][v], codes[v], bytes);
                        let new = if step + 1 == run { dots[t][v] + s.widen(new) } else { new };
                        let sum = if step + 1 == run { &mut dots[t][v] } else { &mut partial[t][v] };
                        *sum = if V * T > 1 { s.settle(new) } else { new };
                    }
                }
            }
        }
        for t in 0..T {
            let (scale, total) = (s.splat(x[t].scale), s.splat(x[t].totals[if groups == 1 { 2 } else { group }]));
            for v in 0..V {
                let less_mins = s.fma(weights[v].mins[group], total, sums[t][v]);
                sums[t][v] = s.fma(s.to_float(dots[t][v]), weights[v].scales[group] * scale, less_mins);
            }
        }
    }
}

/// Fills `sums` from a panel of floats.
pub fn floats<S: Simd>(s: S, dtype: DType, panel: Panel, x: Input, sums: &mut [f32]) {
    let (rows, spacing) = (sums.len() / S::PANEL_ROWS, Some(panel.spacing / dtype.block_bytes()));
    for first in (0..x.width).step_by(SLAB) {
        let gemm = Gemm::new(rows, SLAB.min(x.width - first), S::PANEL_ROWS, first.min(1) as f32);
        let (gemm, slab) = (Gemm { spacing, ..gemm }, &panel.bytes[dtype.row_bytes(first) * S::LANES..]);
        let (x, sums) = ((&x.values[first..], x.stride), (&mut *sums, S::PANEL_ROWS));
        match dtype {
            DType::F16 => gemm.run::<S, f16>(s, x, (bytemuck::cast_slice(slab), S::LANES), sums),
            DType::BF16 => gemm.run::<S, bf16>(s, x, (bytemuck::cast_slice(slab), S::LANES), sums),
            _ => gemm.run::<S, f32>(s, x, (bytemuck::cast_slice(slab), S::LANES), sums),
        }
    }
}
