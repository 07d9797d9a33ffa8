//! Float products for attention: `c = a · b` or `c += a · b`, with lanes along the rows of `b`.
//!
//! Each sum is one chain of multiply-adds, so cutting the depth into several calls changes no bit.

use half::f16;

use super::simd::{MAX_LANES, Simd, prefetch};

/// What `b` may hold.
pub trait Element: bytemuck::Pod {
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[f32]) -> S::F {
        s.load(from)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[f16]) -> S::F {
        s.load_f16(bytemuck::cast_slice(from))
    }
}

/// `a` is `[rows][depth]`, `b` is `[depth][width]` and `c` is `[rows][width]`. Each comes with its row stride.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub rows: usize,
    pub depth: usize,
    /// A multiple of [`MAX_LANES`].
    pub width: usize,
    /// If not, `c` may hold anything.
    pub adds: bool,
    /// The dense `b` of a later call, which is requested from memory at an even pace during this one.
    pub next: Option<*const u8>,
}

/// A matrix's first element and row stride, after its bounds are checked.
type Raw<T> = (*const T, usize);

impl Gemm {
    pub fn new(rows: usize, depth: usize, width: usize) -> Self {
        Self { rows, depth, width, adds: false, next: None }
    }

    #[inline(never)]
    pub fn run<S: Simd, B: Element>(self, s: S, a: (&[f32], usize), b: (&[B], usize), c: (&mut [f32], usize)) {
        let Self { rows, depth, width, .. } = self;
        let holds = |len: usize, stride: usize, rows: usize, cols: usize| rows > 0 && len >= (rows - 1) * stride + cols;
        assert!(holds(a.0.len(), a.1, rows, depth) && holds(b.0.len(), b.1, depth, width));
        assert!(holds(c.0.len(), c.1, rows, width) && width.is_multiple_of(MAX_LANES));
        s.enable(
            #[inline(always)]
            move || {
                let mut row = 0;
                while row < rows {
                    let a = (a.0[row * a.1..].as_ptr(), a.1);
                    let b = (b.0.as_ptr(), b.1);
                    let c = (c.0[row * c.1..].as_mut_ptr(), c.1);
                    // SAFETY: the bounds were checked above, and no band has more rows than remain.
                    row += unsafe {
                        match rows - row {
                            8.. if const { S::ROOMY } => self.band::<S, B, 8>(s, a, b, c),
                            6.. => self.band::<S, B, 6>(s, a, b, c),
                            4.. => self.band::<S, B, 4>(s, a, b, c),
                            3 => self.band::<S, B, 3>(s, a, b, c),
                            2 => self.band::<S, B, 2>(s, a, b, c),
                            _ => self.band::<S, B, 1>(s, a, b, c),
                        }
                    };
                }
            },
        );
    }

    /// Computes `R` rows and returns `R`.
    ///
    /// # Safety
    /// `a` and `c` must have `R` rows, and all three the other sizes that `self` gives.
    #[inline(always)]
    unsafe fn band<S: Simd, B: Element, const R: usize>(
        self,
        s: S,
        a: Raw<f32>,
        b: Raw<B>,
        c: (*mut f32, usize),
    ) -> usize {
        let mut column = 0;
        while column < self.width {
            let b = (b.0.wrapping_add(column), b.1);
            let c = (c.0.wrapping_add(column), c.1);
            let next = self.next.map_or(b.0.cast(), |next| next.wrapping_add(column * self.depth * size_of::<B>()));
            // SAFETY: no block has more columns than remain.
            column += unsafe {
                if const { R <= 3 } && self.width - column >= 4 * S::LANES {
                    self.block::<S, B, R, 4>(s, a, b, c, next)
                } else if const { 2 * S::LANES <= MAX_LANES } || self.width - column >= 2 * S::LANES {
                    self.block::<S, B, R, 2>(s, a, b, c, next)
                } else {
                    self.block::<S, B, R, 1>(s, a, b, c, next)
                }
            };
        }
        R
    }

    /// Computes `R` rows of `V` vectors in registers, and returns their width.
    ///
    /// # Safety
    /// `a` must be `[R][depth]`, `b` `[depth][V vectors]` and `c` `[R][V vectors]`.
    #[inline(always)]
    unsafe fn block<S: Simd, B: Element, const R: usize, const V: usize>(
        self,
        s: S,
        a: Raw<f32>,
        b: Raw<B>,
        c: (*mut f32, usize),
        next: *const u8,
    ) -> usize {
        // SAFETY: within the sizes that the caller promises.
        let vector =
            |r: usize, v: usize| unsafe { std::slice::from_raw_parts_mut(c.0.add(r * c.1 + v * S::LANES), S::LANES) };
        let mut sums = [[s.splat(0.0); V]; R];
        if self.adds {
            for r in 0..R {
                for v in 0..V {
                    sums[r][v] = s.load(vector(r, v));
                }
            }
        }
        let bytes = V * S::LANES * size_of::<B>();
        let pace = if self.next.is_some() { bytes } else { 0 };
        for k in 0..self.depth {
            let row = b.0.wrapping_add(k * b.1);
            let mut vectors = [s.splat(0.0); V];
            for line in 0..bytes.div_ceil(64) {
                prefetch::<2>(next.wrapping_add(k * pace + 64 * line));
            }
            for v in 0..V {
                // SAFETY: within the sizes that the caller promises.
                vectors[v] = B::load(s, unsafe { std::slice::from_raw_parts(row.add(v * S::LANES), S::LANES) });
            }
            for r in 0..R {
                // SAFETY: as above.
                let factor = s.splat(unsafe { *a.0.add(r * a.1 + k) });
                for v in 0..V {
                    sums[r][v] = s.fma(factor, vectors[v], sums[r][v]);
                }
            }
        }
        for r in 0..R {
            for v in 0..V {
                s.store(vector(r, v), sums[r][v]);
            }
        }
        V * S::LANES
    }
}
