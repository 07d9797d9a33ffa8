//! One panel of F32, F16 or BF16 weights times a tile of activation rows.
//!
//! A slab of the panel stays in the L1 cache while the rows pass in small bands, whose sums are in registers. Each sum
//! is one chain of multiply-adds over all the columns, however slabs and bands fall.

use super::memory::Input;
use super::panels::Panel;
use super::rounding::round_to_bf16;
use super::simd::{STRIPS, Simd, prefetch};
use crate::quant::DType;

/// Bytes of each strip in a slab. While its first band passes, the next slab is requested for the L2 cache.
const SLAB_BYTES: usize = 4096;
/// How many bytes ahead a strip is requested for the L1 cache.
const NEAR: usize = 512;

/// How one field of each row of a strip meets the activations.
trait Field {
    /// Bytes in a row's field.
    const BYTES: usize;
    /// Floats of activations that it takes.
    const FLOATS: usize = 1;

    fn load<S: Simd>(s: S, from: &[u8]) -> S::F;

    #[inline(always)]
    fn add<S: Simd>(s: S, weights: S::F, x: &[f32], sums: S::F) -> S::F {
        s.fma(weights, s.splat(x[0]), sums)
    }
}

struct Single;

impl Field for Single {
    const BYTES: usize = 4;

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[u8]) -> S::F {
        s.with_bits(s.load_u32(from))
    }
}

struct Half;

impl Field for Half {
    const BYTES: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[u8]) -> S::F {
        s.load_f16(from)
    }
}

/// Two columns of BF16. Without the processor's own instruction, two multiply-adds give the same bits.
struct Pair<const NATIVE: bool>;

impl<const NATIVE: bool> Field for Pair<NATIVE> {
    const BYTES: usize = 4;
    const FLOATS: usize = if NATIVE { 1 } else { 2 };

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[u8]) -> S::F {
        Single::load(s, from)
    }

    #[inline(always)]
    fn add<S: Simd>(s: S, weights: S::F, x: &[f32], sums: S::F) -> S::F {
        if NATIVE {
            return s.dot_bf16(sums, weights, s.splat(x[0]));
        }
        let second = s.with_bits(s.to_bits(weights) & s.int(0xffff_0000));
        let first = s.with_bits(s.to_bits(weights) << 16);
        s.fma(first, s.splat(x[0]), s.fma(second, s.splat(x[1]), sums))
    }
}

/// Turns a row of activations, padded to an even length, into what BF16 weights take.
#[inline(always)]
pub fn prepare_for_bf16<S: Simd>(s: S, row: &mut [f32]) {
    round_to_bf16(s, row);
    if s.has_bf16() {
        for pair in 0..row.len() / 2 {
            row[pair] = f32::from_bits(row[2 * pair].to_bits() >> 16 | row[2 * pair + 1].to_bits());
        }
    }
}

/// Fills `sums`, which is `[row][S::PANEL_ROWS]`.
pub fn multiply<S: Simd>(s: S, dtype: DType, panel: Panel, x: Input, sums: &mut [f32]) {
    sums.fill(0.0);
    match dtype {
        DType::F16 => walk::<S, Half>(s, panel, x, sums),
        DType::BF16 if const { S::MAY_HAVE_BF16 } && s.has_bf16() => walk::<S, Pair<true>>(s, panel, x, sums),
        DType::BF16 => walk::<S, Pair<false>>(s, panel, x, sums),
        _ => walk::<S, Single>(s, panel, x, sums),
    }
}

#[derive(Clone, Copy)]
struct Slab<'a> {
    panel: Panel<'a>,
    /// Whether it is in the L1 cache. Requests would then only take a sixth of the time from the multiply-adds.
    is_cached: bool,
}

fn walk<S: Simd, F: Field>(s: S, panel: Panel, x: Input, sums: &mut [f32]) {
    s.enable(
        #[inline(always)]
        move || {
            let rows = sums.len() / S::PANEL_ROWS;
            let field_bytes = F::BYTES * S::LANES;
            // Two floats at a time leave registers for fewer rows.
            let most = if F::FLOATS == 1 { 6 } else { 4 };
            let bands = rows.div_ceil(most);
            for start in (0..panel.strip_bytes).step_by(SLAB_BYTES) {
                let strip_bytes = SLAB_BYTES.min(panel.strip_bytes - start);
                let bytes = &panel.bytes[start..];
                let mut slab = Slab { panel: Panel { bytes, strip_bytes, ..panel }, is_cached: false };
                let mut row = 0;
                for band in 0..bands {
                    let count = (rows - row).div_ceil(bands - band);
                    let x = Input { values: &x.values[row * x.stride + start / field_bytes * F::FLOATS..], ..x };
                    let sums = &mut sums[row * S::PANEL_ROWS..];
                    match count {
                        1 => add_band::<S, F, 1>(s, slab, x, sums),
                        2 => add_band::<S, F, 2>(s, slab, x, sums),
                        3 => add_band::<S, F, 3>(s, slab, x, sums),
                        4 => add_band::<S, F, 4>(s, slab, x, sums),
                        5 if const { F::FLOATS == 1 } => add_band::<S, F, 5>(s, slab, x, sums),
                        6 if const { F::FLOATS == 1 } => add_band::<S, F, 6>(s, slab, x, sums),
                        _ => unreachable!("no band has {count} rows"),
                    }
                    row += count;
                    slab.is_cached = true;
                }
            }
        },
    );
}

/// `R` rows, by as many strips at a time as the registers hold.
#[inline(always)]
fn add_band<S: Simd, F: Field, const R: usize>(s: S, slab: Slab, x: Input, sums: &mut [f32]) {
    if const { S::ROOMY || R <= 2 } {
        add_block::<S, F, R, STRIPS>(s, slab, 0, x, sums);
    } else {
        for first in [0, 2] {
            add_block::<S, F, R, 2>(s, slab, first, x, sums);
        }
    }
}

/// `R` rows by the `V` strips from `first`.
#[inline(always)]
fn add_block<S: Simd, F: Field, const R: usize, const V: usize>(
    s: S,
    Slab { panel, is_cached }: Slab,
    first: usize,
    x: Input,
    sums: &mut [f32],
) {
    let field_bytes = F::BYTES * S::LANES;
    let fields = panel.strip_bytes / field_bytes;
    assert!(x.values.len() >= (R - 1) * x.stride + fields * F::FLOATS);
    assert!(panel.bytes.len() >= (first + V - 1) * panel.spacing + panel.strip_bytes);
    let sums = &mut sums[first * S::LANES..][..(R - 1) * S::PANEL_ROWS + V * S::LANES];
    let mut held = [[s.splat(0.0); V]; R];
    for r in 0..R {
        for v in 0..V {
            held[r][v] = s.load(&sums[r * S::PANEL_ROWS + v * S::LANES..]);
        }
    }
    for field in 0..fields {
        if !is_cached {
            for v in 0..V {
                let here = panel.bytes.as_ptr().wrapping_add((first + v) * panel.spacing + field * field_bytes);
                prefetch::<2>(here.wrapping_add(panel.strip_bytes));
                prefetch::<1>(here.wrapping_add(NEAR));
            }
        }
        let mut weights = [s.splat(0.0); V];
        for v in 0..V {
            let at = (first + v) * panel.spacing + field * field_bytes;
            // SAFETY: the last strip's end was checked above.
            weights[v] = F::load(s, unsafe { panel.bytes.get_unchecked(at..at + field_bytes) });
        }
        for r in 0..R {
            let at = r * x.stride + field * F::FLOATS;
            // SAFETY: the last row's end was checked above.
            let x = unsafe { x.values.get_unchecked(at..at + F::FLOATS) };
            for v in 0..V {
                held[r][v] = F::add(s, weights[v], x, held[r][v]);
            }
        }
    }
    for r in 0..R {
        for v in 0..V {
            s.store(&mut sums[r * S::PANEL_ROWS + v * S::LANES..], held[r][v]);
        }
    }
}
