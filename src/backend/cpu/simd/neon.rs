//! NEON with the dot-product extension: Apple silicon, Cortex-A55 and A76, Neoverse, and their successors.
//! Apple's M2, Neoverse V1 and N2 and their successors add the products of byte matrices, i8mm.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::{cast, pod_read_unaligned as read};

use super::Simd;

#[derive(Clone, Copy)]
pub struct Neon<const I8MM: bool = false> {
    has_i8mm: bool,
}

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self { has_i8mm: false })
    }

    pub fn detect_with_i8mm() -> Option<Self> {
        let has_i8mm = std::arch::is_aarch64_feature_detected!("i8mm");
        Self::detect().filter(|_| has_i8mm).map(|_| Self { has_i8mm })
    }
}

#[derive(Clone, Copy)]
pub struct F(float32x4_t);

#[derive(Clone, Copy)]
pub struct I(uint32x4_t);

/// Adds to each lane the products of its four signed bytes. The intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

/// Adds to lane `2i + j` the products of half `i` of `a` with half `j` of `b`. The intrinsic is not stable.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

operators! { F:
    Add<F>::add(a, b) vaddq_f32(a.0, b.0);
    Sub<F>::sub(a, b) vsubq_f32(a.0, b.0);
    Mul<F>::mul(a, b) vmulq_f32(a.0, b.0);
    Div<F>::div(a, b) vdivq_f32(a.0, b.0);
}

operators! { I:
    Add<I>::add(a, b) vaddq_u32(a.0, b.0);
    Sub<I>::sub(a, b) vsubq_u32(a.0, b.0);
    Mul<I>::mul(a, b) vmulq_u32(a.0, b.0);
    BitAnd<I>::bitand(a, b) vandq_u32(a.0, b.0);
    BitOr<I>::bitor(a, b) vorrq_u32(a.0, b.0);
    BitXor<I>::bitxor(a, b) veorq_u32(a.0, b.0);
    Shl<usize>::shl(a, by) vshlq_u32(a.0, vdupq_n_s32(by as i32));
    Shr<usize>::shr(a, by) vshlq_u32(a.0, vdupq_n_s32(-(by as i32)));
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    const LANES: usize = 4;
    const ROOMY: bool = true;
    const SIGNED_CODES: bool = true;
    const MATRICES: bool = I8MM;
    type Extended = Neon<true>;
    type F = F;
    type I = I;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn call_with_i8mm<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { if const { I8MM } { call_with_i8mm(body) } else { call(body) } }
    }

    fn extended(self) -> Option<Neon<true>> {
        self.has_i8mm.then_some(Neon { has_i8mm: true })
    }

    #[inline(always)]
    fn look_up_halves<const N: usize>(self, table: &[u16; N], indices: I) -> I {
        let indices: [u16; 8] = cast(indices.0);
        I(cast(eight!(half => table[usize::from(indices[half]) % N])))
    }

    methods! {
        fn splat(value: f32) -> F { F(vdupq_n_f32(value)) }
        fn load(from: &[f32]) -> F { F(vld1q_f32(from[..4].as_ptr())) }
        fn store(to: &mut [f32], value: F) { vst1q_f32(to[..4].as_mut_ptr(), value.0) }
        fn load_f16(from: &[u8]) -> F { F(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from[..8].as_ptr())))) }
        fn store_f16(to: &mut [u8], value: F) { vst1_u8(to[..8].as_mut_ptr(), vreinterpret_u8_f16(vcvt_f16_f32(value.0))) }
        fn fma(a: F, b: F, c: F) -> F { F(vfmaq_f32(c.0, a.0, b.0)) }
        fn max(a: F, b: F) -> F { F(vmaxq_f32(a.0, b.0)) }
        fn min(a: F, b: F) -> F { F(vminq_f32(a.0, b.0)) }
        fn pair_sums(values: F) -> F { values + F(vrev64q_f32(values.0)) }
        fn sum_lanes(value: F) -> f32 { vaddv_f32(vadd_f32(vget_low_f32(value.0), vget_high_f32(value.0))) }
        fn max_lane(value: F) -> f32 { vmaxvq_f32(value.0) }
        fn to_bits(value: F) -> I { I(cast(value.0)) }
        fn with_bits(bits: I) -> F { F(cast(bits.0)) }
        fn to_float(value: I) -> F { F(vcvtq_f32_s32(cast(value.0))) }

        fn int(value: u32) -> I { I(vdupq_n_u32(value)) }
        fn load_u32(from: &[u8]) -> I { I(read(&from[..16])) }
        fn load_u16(from: &[u8]) -> I { I(vmovl_u16(read(&from[..8]))) }
        fn load_i8(from: &[u8]) -> I { I(cast(vmovl_s16(vget_low_s16(vmovl_s8(cast(vdup_n_u32(read(&from[..4])))))))) }
        fn store_i8(to: &mut [u8], value: I) {
            let words = vmovn_u32(value.0);
            to[..4].copy_from_slice(&cast::<_, [u8; 8]>(vmovn_u16(vcombine_u16(words, words)))[..4])
        }
        fn shr_signed(value: I, by: usize) -> I { I(cast(vshlq_s32(cast(value.0), vdupq_n_s32(-(by as i32))))) }
        fn lookup(table: [u8; 16], bytes: I) -> I { I(cast(vqtbl1q_u8(cast(table), cast(bytes.0)))) }
        fn add_where(bytes: I, value: u8, bits: I, nibble: usize) -> I {
            let copies = vqtbl1q_u8(cast(bits.0), super::spread_byte(nibble / 2));
            let set = vtstq_u8(copies, cast(vdupq_n_u32(0x0804_0201 << (4 * (nibble % 2)))));
            I(cast(vaddq_u8(cast(bytes.0), vandq_u8(set, vdupq_n_u8(value)))))
        }

        fn dot(sums: I, codes: I, bytes: I) -> I { I(sdot(sums.0, codes.0, bytes.0)) }
        fn dot_matrices(sums: [I; 2], codes: [I; 2], bytes: [[u32; 2]; 2]) -> [I; 2] {
            let rows = [vzip1q_u32(codes[0].0, codes[1].0), vzip2q_u32(codes[0].0, codes[1].0)];
            each!(half in [0 1] => I(smmla(sums[half].0, rows[half], cast(bytes))))
        }
        fn matrices_by_row(sums: [I; 2]) -> [I; 2] {
            [I(vuzp1q_u32(sums[0].0, sums[1].0)), I(vuzp2q_u32(sums[0].0, sums[1].0))]
        }
    }
}
