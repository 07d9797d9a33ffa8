//! Plain arrays, which the compiler vectorises as far as the target's baseline allows.

use std::array::from_fn;

use bytemuck::{cast, pod_read_unaligned as read};
use half::f16;

use super::Simd;

#[derive(Clone, Copy)]
pub struct Portable;

#[derive(Clone, Copy)]
pub struct F([f32; 4]);

#[derive(Clone, Copy)]
pub struct I([u32; 4]);

/// Evaluates an expression for each lane.
macro_rules! lanes {
    ($i:ident => $lane:expr) => {
        [
            {
                let $i = 0;
                $lane
            },
            {
                let $i = 1;
                $lane
            },
            {
                let $i = 2;
                $lane
            },
            {
                let $i = 3;
                $lane
            },
        ]
    };
}

operators! { F:
    Add<F>::add(a, b) lanes!(i => a.0[i] + b.0[i]);
    Sub<F>::sub(a, b) lanes!(i => a.0[i] - b.0[i]);
    Mul<F>::mul(a, b) lanes!(i => a.0[i] * b.0[i]);
    Div<F>::div(a, b) lanes!(i => a.0[i] / b.0[i]);
}

operators! { I:
    Add<I>::add(a, b) lanes!(i => a.0[i].wrapping_add(b.0[i]));
    Sub<I>::sub(a, b) lanes!(i => a.0[i].wrapping_sub(b.0[i]));
    Mul<I>::mul(a, b) lanes!(i => a.0[i].wrapping_mul(b.0[i]));
    BitAnd<I>::bitand(a, b) lanes!(i => a.0[i] & b.0[i]);
    BitOr<I>::bitor(a, b) lanes!(i => a.0[i] | b.0[i]);
    BitXor<I>::bitxor(a, b) lanes!(i => a.0[i] ^ b.0[i]);
    Shl<usize>::shl(a, by) lanes!(i => a.0[i].wrapping_shl(by as u32));
    Shr<usize>::shr(a, by) lanes!(i => a.0[i].wrapping_shr(by as u32));
}

impl Simd for Portable {
    const LANES: usize = 4;
    const ROOMY: bool = false;
    const TUNED: bool = false;
    type Extended = Self;
    type F = F;
    type I = I;

    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn look_up_halves<const N: usize>(self, table: &[u16; N], indices: I) -> I {
        I(cast(cast::<_, [u16; 8]>(indices.0).map(|index| table[usize::from(index) % N])))
    }

    #[inline]
    fn load_f16(self, from: &[u8]) -> F {
        F(read::<[f16; 4]>(&from[..8]).map(f16::to_f32))
    }

    #[inline]
    fn store_f16(self, to: &mut [u8], value: F) {
        to[..8].copy_from_slice(bytemuck::bytes_of(&value.0.map(f16::from_f32)));
    }

    #[inline]
    fn lookup(self, table: [u8; 16], bytes: I) -> I {
        I(cast(cast::<_, [u8; 16]>(bytes.0).map(|byte| table[usize::from(byte & 15)])))
    }

    #[inline]
    fn dot(self, sums: I, codes: I, bytes: I) -> I {
        let (codes, bytes): ([u8; 16], [i8; 16]) = (cast(codes.0), cast(bytes.0));
        let products: [i32; 16] = from_fn(|i| i32::from(i16::from(codes[i]) * i16::from(bytes[i])));
        sums + I(
            lanes!(i => (products[4 * i] + products[4 * i + 1] + products[4 * i + 2] + products[4 * i + 3]) as u32),
        )
    }

    methods! {
        fn splat(value: f32) -> F { F([value; 4]) }
        fn load(from: &[f32]) -> F { F(lanes!(i => from[..4][i])) }
        fn store(to: &mut [f32], value: F) { to[..4].copy_from_slice(&value.0) }
        fn fma(a: F, b: F, c: F) -> F { a * b + c }
        fn max(a: F, b: F) -> F { F(lanes!(i => if a.0[i] > b.0[i] { a.0[i] } else { b.0[i] })) }
        fn min(a: F, b: F) -> F { F(lanes!(i => if a.0[i] < b.0[i] { a.0[i] } else { b.0[i] })) }
        fn pair_sums(values: F) -> F { F(lanes!(i => values.0[i] + values.0[i ^ 1])) }
        fn sum_lanes(value: F) -> f32 { (value.0[0] + value.0[2]) + (value.0[1] + value.0[3]) }
        fn max_lane(value: F) -> f32 { value.0[0].max(value.0[2]).max(value.0[1].max(value.0[3])) }
        fn to_bits(value: F) -> I { I(lanes!(i => value.0[i].to_bits())) }
        fn with_bits(bits: I) -> F { F(lanes!(i => f32::from_bits(bits.0[i]))) }
        fn to_float(value: I) -> F { F(lanes!(i => value.0[i] as i32 as f32)) }

        fn int(value: u32) -> I { I([value; 4]) }
        fn load_u32(from: &[u8]) -> I { I(read(&from[..16])) }
        fn load_u16(from: &[u8]) -> I { I(lanes!(i => u16::from_le_bytes([from[2 * i], from[2 * i + 1]]).into())) }
        fn load_i8(from: &[u8]) -> I { I(lanes!(i => from[..4][i] as i8 as u32)) }
        fn store_i8(to: &mut [u8], value: I) { to[..4].copy_from_slice(&lanes!(i => value.0[i] as u8)) }
        fn shr_signed(value: I, by: usize) -> I { I(lanes!(i => (value.0[i] as i32).wrapping_shr(by as u32) as u32)) }
        fn add_where(bytes: I, value: u8, bits: I, nibble: usize) -> I {
            let spread = (((bits >> (4 * nibble)) & I([15; 4])) * I([0x0020_4081; 4])) & I([0x0101_0101; 4]);
            bytes + spread * I([value.into(); 4])
        }
    }
}
