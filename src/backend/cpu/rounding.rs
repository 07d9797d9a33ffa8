//! Activations as the products read them: rounded to bytes in pieces of 32, to bf16, or not at all.

use bytemuck::{Pod, Zeroable};

use super::formats::PIECE;
use super::math::ROUNDER;
use super::simd::Simd;

/// How a block format wants its activations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rounding {
    /// The code that stands for zero. It is 0 where the format has mins.
    pub zero: u32,
    /// Scales in a piece of weights: 1 or 2.
    pub groups: usize,
    /// Whether two neighbours share the range of one byte, so that their products with codes above 127 fit 16 bits.
    pub narrow: bool,
}

/// 32 activations as `scale * byte`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Quantised {
    pub bytes: [u32; 8],
    pub scale: f32,
    /// For each group, minus the sum of its bytes: as an integer times the zero, or for mins as a float times `scale`.
    pub offsets: [u32; 2],
}

impl Quantised {
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, s: S, values: &[f32; PIECE], rounding: Rounding) {
        let (scale, halves) = round_to_bytes(s, values, rounding.narrow, bytemuck::bytes_of_mut(&mut self.bytes));
        self.scale = scale;
        let totals = match rounding.groups {
            1 => [s.sum_lanes(halves[0] + halves[1]), 0.0],
            _ => each!(half in [0 1] => s.sum_lanes(halves[half])),
        };
        self.offsets = each!(group in [0 1] => match rounding.zero {
            0 => (-totals[group] * scale).to_bits(),
            zero => (totals[group] as i32 * -(zero as i32)) as u32,
        });
    }
}

/// Rounds values to signed bytes of at most 127 in magnitude. Returns their scale and, by lanes, each half's sum.
#[inline(always)]
pub fn round_to_bytes<S: Simd>(s: S, values: &[f32; PIECE], narrow: bool, bytes: &mut [u8]) -> (f32, [S::F; 2]) {
    let mut largest = s.splat(0.0);
    for at in 0..PIECE / S::LANES {
        let values = s.load(&values[at * S::LANES..]);
        largest = s.max(largest, s.abs(values));
        if narrow {
            largest = s.max(largest, s.abs(s.pair_sums(values)));
        }
    }
    let scale = s.max_lane(largest) * (1.0 / 127.0);
    let inverse = s.splat(if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 });
    let mut halves = [s.splat(0.0); 2];
    for at in 0..PIECE / S::LANES {
        let biased = s.fma(s.load(&values[at * S::LANES..]), inverse, s.splat(ROUNDER));
        s.store_i8(&mut bytes[at * S::LANES..], s.to_bits(biased));
        let half = at * S::LANES / 16;
        halves[half] = halves[half] + (biased - s.splat(ROUNDER));
    }
    (scale, halves)
}

/// Rounds to the nearest bf16, in place, a tie going to the even one.
#[inline(always)]
pub fn round_to_bf16<S: Simd>(s: S, values: &mut [f32]) {
    update!(s, values, |_, value| {
        let bits = s.to_bits(value);
        s.with_bits((bits + s.int(0x7fff) + ((bits >> 16) & s.int(1))) & s.int(0xffff_0000))
    });
}
