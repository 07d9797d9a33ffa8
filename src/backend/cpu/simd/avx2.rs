//! AVX2 with FMA and F16C: Haswell, Zen and their successors. Alder Lake and its successors add AVX-VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Simd, spread_byte};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool = false> {
    has_vnni: bool,
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        (found && is_x86_feature_detected!("f16c")).then_some(Self { has_vnni: false })
    }

    pub fn detect_with_vnni() -> Option<Self> {
        let has_vnni = is_x86_feature_detected!("avxvnni") || has_stand_in();
        Self::detect().filter(|_| has_vnni).map(|_| Self { has_vnni })
    }
}

/// AVX-512 has the same instruction in a longer encoding, so the tests can run these kernels on more processors.
fn has_stand_in() -> bool {
    cfg!(test) && is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512vl")
}

/// The intrinsic would need its feature in every kernel.
///
/// # Safety
/// The CPU must have AVX-VNNI, or its stand-in.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn dot_vnni(mut sums: __m256i, codes: __m256i, bytes: __m256i) -> __m256i {
    macro_rules! encoded {
        ($prefix:literal) => {
            asm!(
                concat!($prefix, " vpdpbusd {}, {}, {}"),
                inout(ymm_reg) sums, in(ymm_reg) codes, in(ymm_reg) bytes,
                options(pure, nomem, nostack),
            )
        };
    }
    // SAFETY: the instruction touches only these registers.
    unsafe { if has_stand_in() { encoded!("{{evex}}") } else { encoded!("{{vex}}") } };
    sums
}

#[derive(Clone, Copy)]
pub struct F(__m256);

#[derive(Clone, Copy)]
pub struct I(__m256i);

/// Puts the entries that four 16-bit indices name into the words from `FIRST`.
///
/// # Safety
/// All four must be within the table.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn look_up_four<const FIRST: u8>(mut entries: __m128i, table: &[u16], indices: u64) -> __m128i {
    // SAFETY: it reads the entries, as the caller allows.
    unsafe {
        asm!(
            "movzx {index:e}, {indices:x}",
            "vpinsrw {entries}, {entries}, word ptr [{table} + 2 * {index}], {first}",
            "mov {index:e}, {indices:e}",
            "shr {index:e}, 16",
            "vpinsrw {entries}, {entries}, word ptr [{table} + 2 * {index}], {first} + 1",
            "shr {indices}, 32",
            "movzx {index:e}, {indices:x}",
            "vpinsrw {entries}, {entries}, word ptr [{table} + 2 * {index}], {first} + 2",
            "shr {indices:e}, 16",
            "vpinsrw {entries}, {entries}, word ptr [{table} + 2 * {indices}], {first} + 3",
            first = const FIRST,
            index = out(reg) _,
            indices = inout(reg) indices => _,
            table = in(reg) table.as_ptr(),
            entries = inout(xmm_reg) entries,
            options(pure, readonly, nostack),
        );
    }
    entries
}

#[inline]
#[target_feature(enable = "avx2")]
fn settle(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
    value
}

operators! { F:
    Add<F>::add(a, b) _mm256_add_ps(a.0, b.0);
    Sub<F>::sub(a, b) _mm256_sub_ps(a.0, b.0);
    Mul<F>::mul(a, b) _mm256_mul_ps(a.0, b.0);
    Div<F>::div(a, b) _mm256_div_ps(a.0, b.0);
}

operators! { I:
    Add<I>::add(a, b) _mm256_add_epi32(a.0, b.0);
    Sub<I>::sub(a, b) _mm256_sub_epi32(a.0, b.0);
    Mul<I>::mul(a, b) _mm256_mullo_epi32(a.0, b.0);
    BitAnd<I>::bitand(a, b) _mm256_and_si256(a.0, b.0);
    BitOr<I>::bitor(a, b) _mm256_or_si256(a.0, b.0);
    BitXor<I>::bitxor(a, b) _mm256_xor_si256(a.0, b.0);
    Shl<usize>::shl(a, by) _mm256_sllv_epi32(a.0, _mm256_set1_epi32(by as i32));
    Shr<usize>::shr(a, by) _mm256_srlv_epi32(a.0, _mm256_set1_epi32(by as i32));
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const ROOMY: bool = false;
    const PAIRS: bool = !VNNI;
    type Extended = Avx2<true>;
    type F = F;
    type I = I;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { call(body) }
    }

    fn extended(self) -> Option<Avx2<true>> {
        self.has_vnni.then_some(Avx2 { has_vnni: true })
    }

    /// One by one, which on a Zen 4 is a little faster than the gather instruction.
    #[inline(always)]
    fn look_up_halves<const N: usize>(self, table: &[u16; N], indices: I) -> I {
        let indices: [u64; 4] = bytemuck::cast((indices & self.int((N as u32 - 1) * 0x0001_0001)).0);
        // SAFETY: `self` proves that the CPU has the instructions, and every index is below `N`.
        unsafe {
            let [low, high] = each!(half in [0 1] => {
                let four = look_up_four::<0>(_mm_setzero_si128(), table, indices[2 * half]);
                look_up_four::<4>(four, table, indices[2 * half + 1])
            });
            I(_mm256_set_m128i(high, low))
        }
    }

    methods! {
        fn splat(value: f32) -> F { F(_mm256_set1_ps(value)) }
        fn load(from: &[f32]) -> F { F(_mm256_loadu_ps(from[..8].as_ptr())) }
        fn store(to: &mut [f32], value: F) { _mm256_storeu_ps(to[..8].as_mut_ptr(), value.0) }
        fn load_f16(from: &[u8]) -> F { F(_mm256_cvtph_ps(_mm_loadu_si128(from[..16].as_ptr().cast()))) }
        fn store_f16(to: &mut [u8], value: F) {
            _mm_storeu_si128(to[..16].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value.0))
        }
        fn fma(a: F, b: F, c: F) -> F { F(_mm256_fmadd_ps(a.0, b.0, c.0)) }
        fn max(a: F, b: F) -> F { F(_mm256_max_ps(a.0, b.0)) }
        fn min(a: F, b: F) -> F { F(_mm256_min_ps(a.0, b.0)) }
        fn sum_lanes(value: F) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(value.0), _mm256_extractf128_ps::<1>(value.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn max_lane(value: F) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(value.0), _mm256_extractf128_ps::<1>(value.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn to_bits(value: F) -> I { I(_mm256_castps_si256(value.0)) }
        fn with_bits(bits: I) -> F { F(_mm256_castsi256_ps(bits.0)) }
        fn to_float(value: I) -> F { F(_mm256_cvtepi32_ps(value.0)) }

        fn int(value: u32) -> I { I(_mm256_set1_epi32(value as i32)) }
        fn load_u32(from: &[u8]) -> I { I(_mm256_loadu_si256(from[..32].as_ptr().cast())) }
        fn load_u16(from: &[u8]) -> I { I(_mm256_cvtepu16_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()))) }
        fn load_i8(from: &[u8]) -> I { I(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from[..8].as_ptr().cast()))) }
        fn store_i8(to: &mut [u8], value: I) {
            let fours = _mm256_shuffle_epi8(value.0, _mm256_set1_epi32(0x0c08_0400));
            let eight = _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256::<1>(fours));
            _mm_storel_epi64(to[..8].as_mut_ptr().cast(), eight)
        }
        fn shr_signed(value: I, by: usize) -> I { I(_mm256_srav_epi32(value.0, _mm256_set1_epi32(by as i32))) }
        fn lookup(table: [u8; 16], bytes: I) -> I {
            I(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(table)), bytes.0))
        }
        fn add_where(bytes: I, value: u8, bits: I, nibble: usize) -> I {
            let copies = _mm256_shuffle_epi8(bits.0, _mm256_broadcastsi128_si256(spread_byte(nibble / 2)));
            let wanted = _mm256_set1_epi32(0x0804_0201 << (4 * (nibble % 2)));
            let set = _mm256_cmpeq_epi8(_mm256_and_si256(copies, wanted), wanted);
            I(_mm256_add_epi8(bytes.0, _mm256_and_si256(set, _mm256_set1_epi8(value as i8))))
        }

        fn dot(sums: I, codes: I, bytes: I) -> I {
            if VNNI {
                return I(dot_vnni(sums.0, codes.0, bytes.0));
            }
            I(_mm256_add_epi16(sums.0, _mm256_maddubs_epi16(codes.0, bytes.0)))
        }
        fn widen(sums: I) -> I { if VNNI { sums } else { I(_mm256_madd_epi16(sums.0, _mm256_set1_epi16(1))) } }
        fn settle(value: I) -> I { I(settle(value.0)) }
        fn pair_sums(values: F) -> F { values + F(_mm256_permute_ps::<0b10_11_00_01>(values.0)) }
    }
}
