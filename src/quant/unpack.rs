//! The block layouts. Every quantised type is some packing of `value = scale * code - min`, with an 8-bit code and
//! a scale and min that change at most every 16 values. Each reader's comment lists its fields in file order, with
//! their bytes.

use half::f16;

use super::DType;
use super::codebook::{self, even_signs};

/// Values that share a scale and a min.
pub const GROUP: usize = 16;

/// One block, as `value[i] = scales[i / GROUP] * codes[i] - mins[i / GROUP]`. Small blocks fill only the start.
#[derive(Clone)]
pub struct Unpacked {
    pub codes: [i8; 256],
    pub scales: [f32; 256 / GROUP],
    pub mins: [f32; 256 / GROUP],
}

impl Default for Unpacked {
    fn default() -> Self {
        Self { codes: [0; _], scales: [0.0; _], mins: [0.0; _] }
    }
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
fn dword(bytes: &[u8], at: usize) -> u32 {
    u32::from(word(bytes, at)) | u32::from(word(bytes, at + 2)) << 16
}

#[inline(always)]
fn half(bytes: &[u8], at: usize) -> f32 {
    f16::from_bits(word(bytes, at)).to_f32()
}

/// Field `index` of `bytes`, seen as a run of `bits`-wide fields from the low bits up.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    (bytes[index * bits / 8] >> (index * bits % 8)) & ((1 << bits) - 1)
}

/// Hands `visit` each code with its field of a bit plane. In a plane, each run of `RUN` bytes holds `RUN`
/// consecutive values in its lowest `BITS` bits, the next `RUN` values in the bits above, and so on.
#[inline(always)]
fn plane<const BITS: usize, const RUN: usize>(codes: &mut [i8], bytes: &[u8], visit: impl Fn(&mut i8, i8)) {
    for (codes, run) in codes.chunks_exact_mut(RUN * 8 / BITS).zip(bytes.as_chunks::<RUN>().0) {
        for (layer, codes) in codes.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            for (code, byte) in codes.iter_mut().zip(run) {
                visit(code, (byte >> (layer * BITS)) as i8 & ((1 << BITS) - 1));
            }
        }
    }
}

/// Writes eight magnitudes, negated where `signs` has a bit set.
#[inline(always)]
fn signed(codes: &mut [i8], magnitudes: [i8; 8], signs: u8) {
    // One byte per sign bit, then two's complement in every byte at once; no magnitude is 0, so nothing carries.
    const ONES: u64 = 0x0101_0101_0101_0101;
    let picked = (u64::from(signs) * ONES) & 0x8040_2010_0804_0201;
    let negative = ((picked + 0x7f * ONES) >> 7) & ONES;
    let value = (u64::from_le_bytes(bytemuck::cast(magnitudes)) ^ (negative * 0xff)) + negative;
    codes[..8].copy_from_slice(bytemuck::cast_slice(&value.to_le_bytes()));
}

impl Unpacked {
    /// Reads one block of a quantised type.
    #[inline(always)]
    pub fn read(&mut self, dtype: DType, block: &[u8]) {
        let b = &block[..dtype.block_bytes()];
        self.mins = [0.0; _];
        match dtype {
            DType::F32 | DType::F16 | DType::BF16 => unreachable!("{dtype} has no blocks"),
            DType::Q4_0 => self.small(half(b, 0), 0.0, &b[2..], |q| q - 8),
            DType::Q4_1 => self.small(half(b, 0), -half(b, 2), &b[4..], |q| q),
            DType::Q5_0 => self.five_bits(half(b, 0), 0.0, &b[2..], 16),
            DType::Q5_1 => self.five_bits(half(b, 0), -half(b, 2), &b[4..], 0),
            DType::IQ4_NL => self.small(half(b, 0), 0.0, &b[2..], |q| codebook::IQ4_VALUES[q as usize]),
            DType::MXFP4 => self.small(half_e8m0(b[0]), 0.0, &b[1..], |q| codebook::MXFP4_VALUES[q as usize]),
            DType::NVFP4 => self.nvfp4(b),
            DType::Q1_0 => {
                self.scales[..8].fill(half(b, 0));
                plane::<1, 1>(&mut self.codes, &b[2..], |code, q| *code = 2 * q - 1);
            }
            DType::Q2_0 => {
                self.scales[..4].fill(half(b, 0));
                plane::<2, 1>(&mut self.codes, &b[2..], |code, q| *code = q - 1);
            }
            DType::Q8_0 => {
                self.scales[..2].fill(half(b, 0));
                self.codes[..32].copy_from_slice(bytemuck::cast_slice(&b[2..]));
            }
            DType::Q2_K => self.q2_k(b),
            DType::Q3_K => self.q3_k(b),
            DType::Q4_K => self.q4_k(b, &b[16..]),
            DType::Q5_K => {
                // Q4_K with 32 bytes of fifth bits before the nibbles.
                self.q4_k(b, &b[48..]);
                plane::<1, 32>(&mut self.codes, &b[16..48], |code, high| *code |= high << 4);
            }
            DType::Q6_K => self.q6_k(b),
            DType::IQ1_S => self.iq1_s(b),
            DType::IQ1_M => self.iq1_m(b),
            DType::IQ2_XXS => self.iq2_xxs(b),
            DType::IQ2_XS => self.iq2_xs(b),
            DType::IQ2_S => self.iq2_s(b),
            DType::IQ3_XXS => self.iq3_xxs(b),
            DType::IQ3_S => self.iq3_s(b),
            DType::IQ4_XS => self.iq4_xs(b),
            DType::TQ1_0 => self.tq1_0(b),
            DType::TQ2_0 => {
                self.scales.fill(half(b, 64));
                plane::<2, 32>(&mut self.codes, &b[..64], |code, q| *code = q - 1);
            }
        }
    }

    #[inline(always)]
    fn small(&mut self, scale: f32, min: f32, nibbles: &[u8], value: impl Fn(i8) -> i8) {
        self.scales[..2].fill(scale);
        self.mins[..2].fill(min);
        plane::<4, 16>(&mut self.codes, nibbles, |code, q| *code = value(q));
    }

    /// After the scales: fifth bits 4, nibbles 16.
    #[inline(always)]
    fn five_bits(&mut self, scale: f32, min: f32, b: &[u8], zero: i8) {
        self.small(scale, min, &b[4..], |q| q - zero);
        let high = dword(b, 0);
        for (i, code) in self.codes[..32].iter_mut().enumerate() {
            *code += ((high >> i) as i8 & 1) << 4;
        }
    }

    /// E4M3 scales 4, then 8 bytes of nibbles for each.
    #[inline(always)]
    fn nvfp4(&mut self, b: &[u8]) {
        for (scale, &byte) in self.scales.iter_mut().zip(&b[..4]) {
            // In an f16's places, the exponent and mantissa are 2⁸ too small. The table's values are doubled.
            *scale = 128.0 * f16::from_bits(u16::from(e4m3_magnitude(byte)) << 7).to_f32();
        }
        plane::<4, 8>(&mut self.codes, &b[4..], |code, q| *code = codebook::MXFP4_VALUES[q as usize]);
    }

    /// Scale and min nibbles 16, codes 64, d 2, dmin 2.
    #[inline(always)]
    fn q2_k(&mut self, b: &[u8]) {
        let d = half(b, 80);
        let dmin = half(b, 82);
        self.scales = std::array::from_fn(|g| d * f32::from(b[g] & 15));
        self.mins = std::array::from_fn(|g| dmin * f32::from(b[g] >> 4));
        plane::<2, 32>(&mut self.codes, &b[16..80], |code, q| *code = q);
    }

    /// Third bits 32, low bits 64, scale nibbles 8, scale high bits 4, d 2.
    #[inline(always)]
    fn q3_k(&mut self, b: &[u8]) {
        let d = half(b, 108);
        let mut scales = [0; 16];
        plane::<4, 8>(&mut scales, &b[96..104], |scale, low| *scale = low - 32);
        plane::<2, 4>(&mut scales, &b[104..108], |scale, high| *scale += high << 4);
        self.scales = scales.map(|scale| d * f32::from(scale));
        plane::<2, 32>(&mut self.codes, &b[32..96], |code, low| *code = low - 4);
        plane::<1, 32>(&mut self.codes, &b[..32], |code, high| *code += high << 2);
    }

    /// d 2, dmin 2, scales and mins 12, nibbles 128.
    #[inline(always)]
    fn q4_k(&mut self, b: &[u8], nibbles: &[u8]) {
        let d = half(b, 0);
        let dmin = half(b, 2);
        let (scales, mins) = k_scales(&b[4..16]);
        self.scales = std::array::from_fn(|g| d * f32::from(scales[g / 2]));
        self.mins = std::array::from_fn(|g| dmin * f32::from(mins[g / 2]));
        plane::<4, 32>(&mut self.codes, nibbles, |code, q| *code = q);
    }

    /// Nibbles 128, high bits 64, signed scales 16, d 2.
    #[inline(always)]
    fn q6_k(&mut self, b: &[u8]) {
        let d = half(b, 208);
        self.scales = std::array::from_fn(|g| d * f32::from(b[192 + g] as i8));
        plane::<4, 64>(&mut self.codes, &b[..128], |code, low| *code = low - 32);
        plane::<2, 32>(&mut self.codes, &b[128..192], |code, high| *code += high << 4);
    }

    /// A lattice point shifted by an eighth, in eighths.
    #[inline(always)]
    fn iq1_point(&mut self, octet: usize, index: usize, negative: bool) {
        let shift = if negative { -1 } else { 1 };
        self.codes[octet * 8..][..8].copy_from_slice(&codebook::IQ1_GRID[index].map(|q| 8 * q + shift));
    }

    /// d 2, low index bytes 32, then a word per 32 values: four times 3 index bits, 3 scale bits, the shift's sign.
    #[inline(always)]
    fn iq1_s(&mut self, b: &[u8]) {
        let d = half(b, 0);
        let header = |i: usize| word(b, 34 + 2 * i);
        self.scales = std::array::from_fn(|g| d * f32::from(2 * ((header(g / 2) >> 12) & 7) + 1) * 0.125);
        for octet in 0..32 {
            let header = usize::from(header(octet / 4));
            let high = (header >> (3 * (octet % 4))) & 7;
            self.iq1_point(octet, usize::from(b[2 + octet]) | high << 8, header >> 15 == 1);
        }
    }

    /// Low index bytes 32, nibbles of 3 index bits and the shift's sign 16, four words of four 3-bit scales and a
    /// nibble of d.
    #[inline(always)]
    fn iq1_m(&mut self, b: &[u8]) {
        let words: [u16; 4] = std::array::from_fn(|i| word(b, 48 + 2 * i));
        let d = f16::from_bits((0..4).map(|i| (words[i] >> 12) << (4 * i)).sum()).to_f32();
        self.scales = std::array::from_fn(|g| d * f32::from(2 * ((words[g / 4] >> (3 * (g % 4))) & 7) + 1) * 0.125);
        for octet in 0..32 {
            let high = usize::from(field(&b[32..], 4, octet));
            self.iq1_point(octet, usize::from(b[octet]) | (high & 7) << 8, high >= 8);
        }
    }

    /// d 2, then per 32 values: indices 4, four times 7 sign bits and a scale nibble 4.
    #[inline(always)]
    fn iq2_xxs(&mut self, b: &[u8]) {
        let d = half(b, 0);
        self.scales = std::array::from_fn(|g| d * (0.5 + f32::from(b[9 + g / 2 * 8] >> 4)) * 0.25);
        for (octet, codes) in self.codes.chunks_exact_mut(8).enumerate() {
            let at = 2 + octet / 4 * 8;
            let i = octet % 4;
            let signs = even_signs((dword(b, at + 4) >> (7 * i)) as u8 & 127);
            signed(codes, codebook::IQ2_XXS_GRID[usize::from(b[at + i])], signs);
        }
    }

    /// d 2, words of 9 index bits and 7 sign bits 64, scale nibbles 8.
    #[inline(always)]
    fn iq2_xs(&mut self, b: &[u8]) {
        let d = half(b, 0);
        self.scales = std::array::from_fn(|g| d * (0.5 + f32::from(field(&b[66..], 4, g))) * 0.25);
        for (octet, codes) in self.codes.chunks_exact_mut(8).enumerate() {
            let entry = word(b, 2 + 2 * octet);
            signed(codes, codebook::IQ2_XS_GRID[usize::from(entry & 511)], even_signs((entry >> 9) as u8));
        }
    }

    /// d 2, low index bytes 32, signs 32, high index bits 8, scale nibbles 8.
    #[inline(always)]
    fn iq2_s(&mut self, b: &[u8]) {
        let d = half(b, 0);
        self.scales = std::array::from_fn(|g| d * (0.5 + f32::from(field(&b[74..], 4, g))) * 0.25);
        for (octet, codes) in self.codes.chunks_exact_mut(8).enumerate() {
            let index = usize::from(b[2 + octet]) | usize::from(field(&b[66..], 2, octet)) << 8;
            signed(codes, codebook::IQ2_S_GRID[index], b[34 + octet]);
        }
    }

    /// d 2, indices 64, then per 32 values: four times 7 sign bits and a scale nibble 4.
    #[inline(always)]
    fn iq3_xxs(&mut self, b: &[u8]) {
        let d = half(b, 0);
        self.scales = std::array::from_fn(|g| d * (0.5 + f32::from(b[69 + g / 2 * 4] >> 4)) * 0.5);
        for (octet, codes) in self.codes.chunks_exact_mut(8).enumerate() {
            let point = |i: usize| codebook::IQ3_XXS_GRID[usize::from(b[2 + 2 * octet + i])];
            let signs = even_signs((dword(b, 66 + octet / 4 * 4) >> (7 * (octet % 4))) as u8 & 127);
            signed(codes, bytemuck::cast([point(0), point(1)]), signs);
        }
    }

    /// d 2, low index bytes 64, high index bits 8, signs 32, scale nibbles 4.
    #[inline(always)]
    fn iq3_s(&mut self, b: &[u8]) {
        let d = half(b, 0);
        self.scales = std::array::from_fn(|g| d * f32::from(1 + 2 * field(&b[106..], 4, g / 2)));
        let point = |i: usize| codebook::IQ3_S_GRID[usize::from(b[2 + i]) | usize::from(field(&b[66..], 1, i)) << 8];
        for (octet, codes) in self.codes.chunks_exact_mut(8).enumerate() {
            signed(codes, bytemuck::cast([point(2 * octet), point(2 * octet + 1)]), b[74 + octet]);
        }
    }

    /// d 2, scale high bits 2, scale nibbles 4, nibbles 128.
    #[inline(always)]
    fn iq4_xs(&mut self, b: &[u8]) {
        let d = half(b, 0);
        let scales = iq4_xs_scales(b);
        self.scales = std::array::from_fn(|g| d * f32::from(scales[g / 2]));
        plane::<4, 16>(&mut self.codes, &b[8..], |code, q| *code = codebook::IQ4_VALUES[q as usize]);
    }

    /// Runs of 32, 16 and 4 bytes, then d 2. A byte is a base-3 fraction of five digits, or four in the last run.
    #[inline(always)]
    fn tq1_0(&mut self, b: &[u8]) {
        self.scales.fill(half(b, 52));
        for (codes, run) in [(0..160, &b[..32]), (160..240, &b[32..48]), (240..256, &b[48..52])] {
            for (codes, power) in self.codes[codes].chunks_exact_mut(run.len()).zip([1, 3, 9, 27, 81]) {
                for (code, byte) in codes.iter_mut().zip(run) {
                    *code = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as i8 - 1;
                }
            }
        }
    }
}

/// Half of an E8M0 scale, which goes with the doubled values of [`codebook::MXFP4_VALUES`].
#[inline(always)]
pub fn half_e8m0(exponent: u8) -> f32 {
    let exponent = u32::from(exponent);
    f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 })
}

/// An E4M3 scale without its sign, and with zero for NaN.
#[inline(always)]
pub fn e4m3_magnitude(byte: u8) -> u8 {
    (byte & 0x7f) % 0x7f
}

/// The eight 6-bit scales and mins of Q4_K and Q5_K. The first four of each have a byte to themselves, whose top
/// two bits complete the nibbles of the last four.
#[inline(always)]
pub fn k_scales(packed: &[u8]) -> ([u8; 8], [u8; 8]) {
    let eight = |first: u32, nibbles: u32| {
        let last = (nibbles & 0x0f0f_0f0f) | (first >> 2) & 0x3030_3030;
        (u64::from(first & 0x3f3f_3f3f) | u64::from(last) << 32).to_le_bytes()
    };
    (eight(dword(packed, 0), dword(packed, 8)), eight(dword(packed, 4), dword(packed, 8) >> 4))
}

/// The eight signed scales of an IQ4_XS block.
#[inline(always)]
pub fn iq4_xs_scales(block: &[u8]) -> [i8; 8] {
    std::array::from_fn(|i| (field(&block[4..], 4, i) | field(&block[2..], 2, i) << 4) as i8 - 32)
}
