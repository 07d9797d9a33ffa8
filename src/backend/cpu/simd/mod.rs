//! The few vector operations that the kernels are written in, once for each instruction set.
//!
//! A value of a [`Simd`] type exists only where the CPU has its instructions. Code reaches them by being inlined
//! into [`Simd::enable`], so every function and closure that handles vectors is `#[inline(always)]`.

/// Builds an array, unrolled whatever the optimisation level.
macro_rules! each {
    ($i:ident in [$($n:literal)+] => $item:expr) => { [$({ let $i: usize = $n; $item }),+] };
}

macro_rules! eight {
    ($i:ident => $item:expr) => { each!($i in [0 1 2 3 4 5 6 7] => $item) };
}

/// Replaces each vector of a slice of any length by an expression of its first item's index and its old value.
macro_rules! update {
    ($s:ident, $values:expr, |$i:pat_param, $old:pat_param| $new:expr) => {
        for (vector, values) in $values.chunks_mut(S::LANES).enumerate() {
            let $i = vector * S::LANES;
            let $old = $s.load_some(values);
            $s.store_some(values, $new);
        }
    };
}

/// Sums `$len` items, by an expression of a vector's first item's index and of the sum so far. Items 16 apart are added
/// first, so the result has the same bits whatever the number of lanes.
macro_rules! total {
    ($s:ident, $len:expr, |$i:ident, $sum:ident| $new:expr) => {{
        let len: usize = $len;
        let mut sums = [$s.splat(0.0); 4];
        for first in (0..len).step_by(16) {
            each!(v in [0 1 2 3] => if v < 16 / S::LANES && first + v * S::LANES < len {
                let $i = first + v * S::LANES;
                let $sum = sums[v];
                sums[v] = $new;
            });
        }
        $s.sum_lanes(match S::LANES {
            4 => (sums[0] + sums[2]) + (sums[1] + sums[3]),
            8 => sums[0] + sums[1],
            _ => sums[0],
        })
    }};
}

/// Implements operators for a vector newtype whose existence proves that the CPU has the instructions.
macro_rules! operators {
    ($vector:ident: $($trait:ident<$right:ty>::$method:ident($a:ident, $b:ident) $body:expr;)+) => {$(
        impl std::ops::$trait<$right> for $vector {
            type Output = Self;

            #[inline(always)]
            #[allow(unused_unsafe)]
            fn $method(self, $b: $right) -> Self {
                let $a = self;
                // SAFETY: only a `Simd` value makes vectors.
                Self(unsafe { $body })
            }
        }
    )+};
}

/// Implements methods of [`Simd`] with intrinsics.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)+) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has the instructions, and each pointer comes from a slice that
            // was just cut to the length that is accessed.
            unsafe { $body }
        }
    )+};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The most lanes that any instruction set has. Head and state sizes are multiples of it.
pub const MAX_LANES: usize = 16;
/// Strips in a panel of weights.
pub const STRIPS: usize = 4;

/// A stream from memory is requested for the L1 cache just before its use, and this many bytes earlier for the L2 cache.
/// Two cores of a Zen 4 draw a fifth more than with requests for either alone.
pub const FAR_AHEAD: usize = 3072;

/// Loads and stores take the first [`Simd::LANES`] items of their slice.
pub trait Simd: Copy + Send + Sync + 'static {
    const LANES: usize;
    /// Whether there are 32 vector registers rather than 16.
    const ROOMY: bool;
    const PANEL_ROWS: usize = STRIPS * Self::LANES;
    /// Whether speed is worth long, unrolled loops, which are slow to compile.
    const TUNED: bool = true;
    /// Whether [`Simd::dot`] sums in two 16-bit halves of each lane. The caller must then widen the sums before they
    /// overflow, and for codes above 127 keep each pair of bytes to a sum of at most 128 in magnitude.
    const PAIRS: bool = false;
    /// Whether [`Simd::dot`] takes its codes as signed bytes.
    const SIGNED_CODES: bool = false;
    /// Whether [`Simd::has_bf16`] is ever true.
    const MAY_HAVE_BF16: bool = false;

    /// Whether [`Simd::dot_matrices`] may be called.
    const MATRICES: bool = false;

    /// This set with an extension that only the products of bytes use, so that nothing else is compiled twice.
    type Extended: Simd;
    /// f32 lanes.
    type F: Copy + Add<Output = Self::F> + Sub<Output = Self::F> + Mul<Output = Self::F> + Div<Output = Self::F>;
    /// 32-bit lanes, each also four bytes. `>>` shifts zeros in.
    type I: Copy
        + Add<Output = Self::I>
        + Sub<Output = Self::I>
        + Mul<Output = Self::I>
        + BitAnd<Output = Self::I>
        + BitOr<Output = Self::I>
        + BitXor<Output = Self::I>
        + Shl<usize, Output = Self::I>
        + Shr<usize, Output = Self::I>;

    /// Calls `body`, compiled with this instruction set.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    fn extended(self) -> Option<Self::Extended> {
        None
    }

    fn splat(self, value: f32) -> Self::F;
    fn load(self, from: &[f32]) -> Self::F;
    fn store(self, to: &mut [f32], value: Self::F);
    /// Two bytes a lane.
    fn load_f16(self, from: &[u8]) -> Self::F;
    fn store_f16(self, to: &mut [u8], value: Self::F);
    /// `a * b + c`
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Gives NaN where `b` is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// Gives NaN where `b` is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Each lane plus the other of its pair.
    fn pair_sums(self, values: Self::F) -> Self::F;
    /// Adds the upper half of the lanes to the lower, again and again.
    fn sum_lanes(self, value: Self::F) -> f32;
    fn max_lane(self, value: Self::F) -> f32;
    fn to_bits(self, value: Self::F) -> Self::I;
    fn with_bits(self, bits: Self::I) -> Self::F;
    /// From signed integers.
    fn to_float(self, value: Self::I) -> Self::F;

    fn int(self, value: u32) -> Self::I;
    fn load_u32(self, from: &[u8]) -> Self::I;
    fn load_u16(self, from: &[u8]) -> Self::I;
    fn load_i8(self, from: &[u8]) -> Self::I;
    /// Stores each lane's low byte.
    fn store_i8(self, to: &mut [u8], value: Self::I);
    /// Shifts copies of the sign in.
    fn shr_signed(self, value: Self::I, by: usize) -> Self::I;
    /// `table[byte]` for bytes under 16.
    fn lookup(self, table: [u8; 16], bytes: Self::I) -> Self::I;
    /// `table[half % N]` for both 16-bit halves of each lane. `N` is a power of two, at least 256.
    fn look_up_halves<const N: usize>(self, table: &[u16; N], indices: Self::I) -> Self::I;
    /// Adds `value` to each lane's byte `i` if the lane has bit `4 * nibble + i` set in `bits`.
    fn add_where(self, bytes: Self::I, value: u8, bits: Self::I, nibble: usize) -> Self::I;

    /// Adds to each lane the products of four codes with four signed bytes.
    fn dot(self, sums: Self::I, codes: Self::I, bytes: Self::I) -> Self::I;

    /// The results of [`Simd::dot`] as 32-bit integers.
    #[inline(always)]
    fn widen(self, sums: Self::I) -> Self::I {
        sums
    }

    /// The same value, but computed here. Left alone, the compiler regroups integer sums until they spill.
    #[inline(always)]
    fn settle(self, value: Self::I) -> Self::I {
        value
    }

    /// Two steps of [`Simd::dot`] for each of two rows of bytes. The sums are in an order of its own.
    fn dot_matrices(self, _sums: [Self::I; 2], _codes: [Self::I; 2], _bytes: [[u32; 2]; 2]) -> [Self::I; 2] {
        unreachable!("this instruction set has no matrices")
    }

    /// The sums of [`Simd::dot_matrices`], as one vector for each row.
    fn matrices_by_row(self, sums: [Self::I; 2]) -> [Self::I; 2] {
        sums
    }

    /// Whether [`Simd::dot_bf16`] may be called.
    fn has_bf16(self) -> bool {
        false
    }

    /// Adds to each lane the product of the bf16 in the upper halves of `a` and `b`, then that of the lower halves.
    fn dot_bf16(self, _sums: Self::F, _a: Self::F, _b: Self::F) -> Self::F {
        unreachable!("this instruction set has no bf16")
    }

    #[inline(always)]
    fn abs(self, value: Self::F) -> Self::F {
        self.with_bits(self.to_bits(value) & self.int(u32::MAX >> 1))
    }

    /// Like `load`, with zeros for the lanes that `from` lacks.
    #[inline(always)]
    fn load_some(self, from: &[f32]) -> Self::F {
        if from.len() >= Self::LANES {
            return self.load(from);
        }
        let mut lanes = [0.0; MAX_LANES];
        lanes[..from.len()].copy_from_slice(from);
        self.load(&lanes)
    }

    /// Like `store`, without the lanes that `to` lacks.
    #[inline(always)]
    fn store_some(self, to: &mut [f32], value: Self::F) {
        if to.len() >= Self::LANES {
            return self.store(to, value);
        }
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, value);
        to.copy_from_slice(&lanes[..to.len()]);
    }
}

/// The 16-byte shuffle that fills each lane with its own byte number `byte`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn spread_byte<V: bytemuck::Pod>(byte: usize) -> V {
    bytemuck::cast(each!(lane in [0 1 2 3] => (4 * lane + byte) as u32 * 0x0101_0101))
}

/// Asks for the line at any address, valid or not, in the cache of level 1 or 2.
#[inline(always)]
pub fn prefetch<const LEVEL: u8>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if LEVEL == 1 {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl{}keep, [{}]", const LEVEL, in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}
