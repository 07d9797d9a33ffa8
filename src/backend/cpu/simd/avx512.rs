//! AVX-512 with VNNI: Zen 4, Cascade Lake and their successors.

use std::arch::asm;
use std::arch::x86_64::*;

use super::Simd;

#[derive(Clone, Copy)]
pub struct Avx512 {
    bf16: bool,
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        // On a Xeon, the two multiply-adds that give the same bits take two thirds of the instruction's time.
        let is_intel = __cpuid(0).ebx == u32::from_le_bytes(*b"Genu");
        found.then_some(Self { bf16: is_x86_feature_detected!("avx512bf16") && !is_intel })
    }
}

#[derive(Clone, Copy)]
pub struct F(__m512);

#[derive(Clone, Copy)]
pub struct I(__m512i);

/// The intrinsic would need its feature in every kernel, which only some of these processors have.
///
/// # Safety
/// The CPU must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn dot_bf16(mut sums: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack));
    }
    sums
}

operators! { F:
    Add<F>::add(a, b) _mm512_add_ps(a.0, b.0);
    Sub<F>::sub(a, b) _mm512_sub_ps(a.0, b.0);
    Mul<F>::mul(a, b) _mm512_mul_ps(a.0, b.0);
    Div<F>::div(a, b) _mm512_div_ps(a.0, b.0);
}

operators! { I:
    Add<I>::add(a, b) _mm512_add_epi32(a.0, b.0);
    Sub<I>::sub(a, b) _mm512_sub_epi32(a.0, b.0);
    Mul<I>::mul(a, b) _mm512_mullo_epi32(a.0, b.0);
    BitAnd<I>::bitand(a, b) _mm512_and_si512(a.0, b.0);
    BitOr<I>::bitor(a, b) _mm512_or_si512(a.0, b.0);
    BitXor<I>::bitxor(a, b) _mm512_xor_si512(a.0, b.0);
    Shl<usize>::shl(a, by) _mm512_sllv_epi32(a.0, _mm512_set1_epi32(by as i32));
    Shr<usize>::shr(a, by) _mm512_srlv_epi32(a.0, _mm512_set1_epi32(by as i32));
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const ROOMY: bool = true;
    const MAY_HAVE_BF16: bool = true;
    type Extended = Self;
    type F = F;
    type I = I;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { call(body) }
    }

    /// Each 64 entries are one permutation, and the higher bits of an index choose among those.
    #[inline(always)]
    fn look_up_halves<const N: usize>(self, table: &[u16; N], indices: I) -> I {
        // SAFETY: `self` proves that the CPU has the instructions, and each load has 32 entries of the table.
        unsafe {
            let entries = |first: usize| _mm512_loadu_si512(table[first..first + 32].as_ptr().cast());
            let has = |bit: i16| _mm512_test_epi16_mask(indices.0, _mm512_set1_epi16(bit));
            let mut found = _mm512_setzero_si512();
            let high = _mm512_and_si512(indices.0, _mm512_set1_epi16((N as i16 - 1) & !255));
            for first in (0..N / 256).map(|quarter| 256 * quarter) {
                let [a, b, c, d] = each!(i in [0 1 2 3] => {
                    _mm512_permutex2var_epi16(entries(first + 64 * i), indices.0, entries(first + 64 * i + 32))
                });
                let [low, upper] = [_mm512_mask_mov_epi16(a, has(64), b), _mm512_mask_mov_epi16(c, has(64), d)];
                let these = _mm512_mask_mov_epi16(low, has(128), upper);
                let is_here = _mm512_cmpeq_epi16_mask(high, _mm512_set1_epi16(first as i16));
                found = if first == 0 { these } else { _mm512_mask_mov_epi16(found, is_here, these) };
            }
            I(found)
        }
    }

    fn has_bf16(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    fn dot_bf16(self, sums: F, a: F, b: F) -> F {
        debug_assert!(self.bf16);
        // SAFETY: callers ask `has_bf16` first.
        F(unsafe { dot_bf16(sums.0, a.0, b.0) })
    }

    methods! {
        fn splat(value: f32) -> F { F(_mm512_set1_ps(value)) }
        fn load(from: &[f32]) -> F { F(_mm512_loadu_ps(from[..16].as_ptr())) }
        fn store(to: &mut [f32], value: F) { _mm512_storeu_ps(to[..16].as_mut_ptr(), value.0) }
        fn load_f16(from: &[u8]) -> F { F(_mm512_cvtph_ps(_mm256_loadu_si256(from[..32].as_ptr().cast()))) }
        fn store_f16(to: &mut [u8], value: F) {
            _mm256_storeu_si256(to[..32].as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value.0))
        }
        fn fma(a: F, b: F, c: F) -> F { F(_mm512_fmadd_ps(a.0, b.0, c.0)) }
        fn max(a: F, b: F) -> F { F(_mm512_max_ps(a.0, b.0)) }
        fn min(a: F, b: F) -> F { F(_mm512_min_ps(a.0, b.0)) }
        fn pair_sums(values: F) -> F { values + F(_mm512_permute_ps::<0b10_11_00_01>(values.0)) }
        fn sum_lanes(value: F) -> f32 {
            let eight = _mm256_add_ps(_mm512_castps512_ps256(value.0), _mm512_extractf32x8_ps::<1>(value.0));
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn max_lane(value: F) -> f32 { _mm512_reduce_max_ps(value.0) }
        fn to_bits(value: F) -> I { I(_mm512_castps_si512(value.0)) }
        fn with_bits(bits: I) -> F { F(_mm512_castsi512_ps(bits.0)) }
        fn to_float(value: I) -> F { F(_mm512_cvtepi32_ps(value.0)) }

        fn int(value: u32) -> I { I(_mm512_set1_epi32(value as i32)) }
        fn load_u32(from: &[u8]) -> I { I(_mm512_loadu_si512(from[..64].as_ptr().cast())) }
        fn load_u16(from: &[u8]) -> I { I(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..32].as_ptr().cast()))) }
        fn load_i8(from: &[u8]) -> I { I(_mm512_cvtepi8_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()))) }
        fn store_i8(to: &mut [u8], value: I) {
            _mm_storeu_si128(to[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(value.0))
        }
        fn shr_signed(value: I, by: usize) -> I { I(_mm512_srav_epi32(value.0, _mm512_set1_epi32(by as i32))) }
        fn lookup(table: [u8; 16], bytes: I) -> I {
            I(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(table)), bytes.0))
        }
        fn add_where(bytes: I, value: u8, bits: I, nibble: usize) -> I {
            let copies = _mm512_shuffle_epi8(bits.0, _mm512_broadcast_i32x4(super::spread_byte(nibble / 2)));
            let set = _mm512_test_epi8_mask(copies, _mm512_set1_epi32(0x0804_0201 << (4 * (nibble % 2))));
            I(_mm512_mask_add_epi8(bytes.0, set, bytes.0, _mm512_set1_epi8(value as i8)))
        }

        fn dot(sums: I, codes: I, bytes: I) -> I { I(_mm512_dpbusd_epi32(sums.0, codes.0, bytes.0)) }
    }
}
