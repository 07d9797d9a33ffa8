//! One panel of quantised weights times a tile of activation rows: `sums[t][r] = Σ_c panel[r][c] * x[t][c]`.
//!
//! 32 columns of a strip or two are unpacked, and every row streams past them, with its sums in the L1 cache. One row is
//! bound by memory and many by the multipliers, but the loop is the same. So each row adds a little time and never a
//! step, and its result does not depend on the rows beside it.

use super::formats::{Block, Format, PIECE, Piece, WithFormat, with_format};
use super::panels::Panel;
use super::rounding::{Quantised, Rounding};
use super::simd::{STRIPS, Simd, prefetch};
use crate::quant::DType;

/// With few registers, two strips at a time must be kept in memory, which pays from this many rows.
const MANY_ROWS: usize = 12;

/// What a quantised type needs of its activations. It is the same for all the kernel sets of one processor.
pub fn rounding(dtype: DType) -> Rounding {
    struct Ask;

    impl WithFormat for Ask {
        type Result = Rounding;

        fn call<F: Format>(self) -> Rounding {
            Rounding { zero: F::ZERO, groups: F::GROUPS, narrow: cfg!(target_arch = "x86_64") && F::TOP > 127 }
        }
    }

    with_format(dtype, Ask)
}

/// Fills `sums`, which is `[row][S::PANEL_ROWS]`. `x` is `[piece][row]`.
pub fn multiply<S: Simd>(s: S, dtype: DType, panel: Panel, x: &[Quantised], sums: &mut [f32]) {
    struct Call<'a, S> {
        s: S,
        panel: Panel<'a>,
        x: &'a [Quantised],
        sums: &'a mut [f32],
    }

    impl<S: Simd> WithFormat for Call<'_, S> {
        type Result = ();

        fn call<F: Format>(self) {
            let Self { s, panel, x, sums } = self;
            if const { S::ROOMY } {
                walk::<S, F, 2, 2>(s, panel, x, sums);
            } else if const { S::TUNED } && sums.len() >= MANY_ROWS * S::PANEL_ROWS {
                walk::<S, F, 2, 3>(s, panel, x, sums);
            } else {
                walk::<S, F, 1, 1>(s, panel, x, sums);
            }
        }
    }

    sums.fill(0.0);
    match s.extended() {
        Some(s) => with_format(dtype, Call { s, panel, x, sums }),
        None => with_format(dtype, Call { s, panel, x, sums }),
    }
}

/// Whether unrolling, which is slow to compile, is worth it: where few rows meet the types that most files have.
const fn is_unrolled<S: Simd, F: Format, const T: usize>() -> bool {
    use DType::*;
    S::TUNED && T < 3 && matches!(F::DTYPE, Q2_K | Q3_K | Q4_K | Q5_K | Q6_K)
}

/// Runs a block of code for each piece of a block of weights. Unrolled, its shifts and offsets are constants.
macro_rules! each_piece {
    ($j:ident => $body:block) => {
        if const { is_unrolled::<S, F, T>() } {
            eight!($j => $body);
        } else {
            for $j in 0..const { F::DTYPE.block_len() / PIECE } $body
        }
    };
}

/// `V` strips, one or two, and `T` rows at a time.
fn walk<S: Simd, F: Format, const V: usize, const T: usize>(s: S, panel: Panel, x: &[Quantised], sums: &mut [f32]) {
    s.enable(
        #[inline(always)]
        move || {
            let pieces = const { F::DTYPE.block_len() / PIECE };
            let block_bytes = const { F::DTYPE.block_bytes() * S::LANES };
            // All four strips are requested at an even pace, whichever are being read.
            let pace = block_bytes / pieces * V / STRIPS;
            let blocks = panel.strip_bytes / block_bytes;
            let rows = sums.len() / S::PANEL_ROWS;
            assert!(x.len() == blocks * pieces * rows);
            assert!(panel.bytes.len() >= (STRIPS - 1) * panel.spacing + panel.strip_bytes);
            for block in 0..blocks {
                for set in 0..STRIPS / V {
                    let mut strips = [Block { s, bytes: &[] }; V];
                    for v in 0..V {
                        let start = (set * V + v) * panel.spacing + block * block_bytes;
                        // SAFETY: the last strip's end was checked above.
                        strips[v].bytes = unsafe { panel.bytes.get_unchecked(start..start + block_bytes) };
                    }
                    each_piece!(j => {
                        request(panel, (block + 1) * block_bytes + (set * pieces + j) * pace, pace);
                        let mut weights = [read::<S, F>(strips[0], j); V];
                        if const { V > 1 } {
                            weights[V - 1] = read::<S, F>(strips[V - 1], j);
                        }
                        let x = x.as_ptr().wrapping_add((block * pieces + j) * rows);
                        let sums = sums.as_mut_ptr().wrapping_add(set * V * S::LANES);
                        // SAFETY: both lengths were checked above.
                        unsafe { pass_rows::<S, F, V, T>(s, &weights, x, sums, rows) };
                    });
                }
            }
        },
    );
}

/// Asks for some bytes of every strip, which may lie beyond the panel, and for as many further on.
#[inline(always)]
fn request(panel: Panel, start: usize, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        each!(strip in [0 1 2 3] => {
            let next = strip * panel.spacing + start + 64 * line;
            prefetch::<2>(panel.ahead.wrapping_add(next));
            prefetch::<1>(panel.bytes.as_ptr().wrapping_add(next));
        });
    }
}

/// Whether the codes are read as signed bytes, which have no zero to take off.
const fn is_signed<S: Simd, F: Format>() -> bool {
    S::SIGNED_CODES && F::TOP > 127
}

#[inline(always)]
fn read<S: Simd, F: Format>(block: Block<S>, j: usize) -> Piece<S> {
    let mut piece = F::read(block, j);
    if const { is_signed::<S, F>() } {
        piece.codes = eight!(k => piece.codes[k] ^ block.s.int(0x8080_8080));
    }
    piece
}

/// # Safety
/// `x` must have so many rows, and `sums` as many of `V` vectors, `S::PANEL_ROWS` floats apart.
#[inline(always)]
unsafe fn pass_rows<S: Simd, F: Format, const V: usize, const T: usize>(
    s: S,
    weights: &[Piece<S>; V],
    mut x: *const Quantised,
    mut sums: *mut f32,
    mut rows: usize,
) {
    // SAFETY: no call takes more rows than remain.
    unsafe {
        while rows >= T {
            accumulate::<S, F, V, T>(s, weights, &*x.cast(), sums);
            x = x.add(T);
            sums = sums.wrapping_add(T * S::PANEL_ROWS);
            rows -= T;
        }
        if const { T > 1 } {
            for row in 0..rows {
                accumulate::<S, F, V, 1>(s, weights, &*x.add(row).cast(), sums.add(row * S::PANEL_ROWS));
            }
        }
    }
}

/// How many steps of [`Simd::dot`] make one chain: no more than its sums hold, and for a lone row, whose chains nothing
/// else overlaps, no more than four.
const fn run<S: Simd, F: Format, const T: usize>() -> usize {
    let steps = 8 / F::GROUPS;
    let fit = i16::MAX as usize / (2 * 127 * F::TOP as usize);
    match fit {
        _ if !S::PAIRS && T == 1 => 4,
        _ if !S::PAIRS || fit >= steps => steps,
        0 => 1,
        _ => 1 << fit.ilog2(),
    }
}

/// Adds the products of `V` vectors of weight rows with `T` activation rows.
///
/// # Safety
/// `sums` must have `T` rows of `V` vectors, `S::PANEL_ROWS` floats apart.
#[inline(always)]
unsafe fn accumulate<S: Simd, F: Format, const V: usize, const T: usize>(
    s: S,
    weights: &[Piece<S>; V],
    x: &[Quantised; T],
    sums: *mut f32,
) {
    let steps = 8 / F::GROUPS;
    let run = const { run::<S, F, T>() };
    let has_offset = const { F::ZERO > 0 && !is_signed::<S, F>() };
    let starts_at_offset = const { !(S::PAIRS || S::MATRICES && T == 2) };
    // SAFETY: within the sizes that the caller promises.
    let vector = |t: usize, v: usize| unsafe {
        std::slice::from_raw_parts_mut(sums.add(t * S::PANEL_ROWS + v * S::LANES), S::LANES)
    };
    let mut held = [[s.splat(0.0); V]; T];
    for group in 0..F::GROUPS {
        let mut dots = [[s.int(0); V]; T];
        if const { S::MATRICES && T == 2 } {
            dots = multiply_matrices(s, weights, x, group * steps..(group + 1) * steps);
        }
        for chain in 0..if const { S::MATRICES && T == 2 } { 0 } else { steps / run } {
            let mut partial = [[s.int(0); V]; T];
            if has_offset && starts_at_offset && chain == 0 {
                for t in 0..T {
                    partial[t] = [s.int(x[t].offsets[group]); V];
                }
            }
            for step in 0..run {
                let k = group * steps + chain * run + step;
                for t in 0..T {
                    let bytes = s.int(x[t].bytes[k]);
                    for v in 0..V {
                        let new = s.dot(partial[t][v], weights[v].codes[k], bytes);
                        let new = if step + 1 == run { dots[t][v] + s.widen(new) } else { new };
                        let sum = if step + 1 == run { &mut dots[t][v] } else { &mut partial[t][v] };
                        *sum = if V * T > 2 { s.settle(new) } else { new };
                    }
                }
            }
        }
        for t in 0..T {
            let offset = s.int(x[t].offsets[group]);
            for v in 0..V {
                let dots = if has_offset && !starts_at_offset { dots[t][v] + offset } else { dots[t][v] };
                let mut sum = if group == 0 || !S::ROOMY && T > 1 { s.load(vector(t, v)) } else { held[t][v] };
                if const { F::ZERO == 0 } {
                    sum = s.fma(weights[v].mins[group], s.with_bits(offset), sum);
                }
                held[t][v] = s.fma(s.to_float(dots), weights[v].scales[group] * s.splat(x[t].scale), sum);
                if group + 1 == F::GROUPS || !S::ROOMY && T > 1 {
                    s.store(vector(t, v), held[t][v]);
                }
            }
        }
    }
}

/// The sums of some steps for two rows, by [`Simd::dot_matrices`].
#[inline(always)]
fn multiply_matrices<S: Simd, const V: usize, const T: usize>(
    s: S,
    weights: &[Piece<S>; V],
    x: &[Quantised; T],
    steps: std::ops::Range<usize>,
) -> [[S::I; V]; T] {
    let mut dots = [[s.int(0); V]; T];
    for v in 0..V {
        let mut sums = [s.int(0); 2];
        for pair in steps.start / 2..steps.end / 2 {
            let bytes = each!(t in [0 1] => each!(i in [0 1] => x[t % T].bytes[2 * pair + i]));
            sums = s.dot_matrices(sums, each!(i in [0 1] => weights[v].codes[2 * pair + i]), bytes);
        }
        [dots[0][v], dots[T - 1][v]] = s.matrices_by_row(sums);
    }
    dots
}
