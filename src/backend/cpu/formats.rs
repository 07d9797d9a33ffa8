//! The block formats, read for a vector of rows at once. `quant::unpack` documents their fields.
//!
//! Each yields 32 columns as unsigned codes, with `value = scale * (code - ZERO) - min`.

use super::simd::Simd;
use crate::quant::DType;
use crate::quant::codebook::*;

/// Columns in a [`Piece`], and in a block of quantised activations.
pub const PIECE: usize = 32;

/// 32 columns of a vector of rows.
#[derive(Clone, Copy)]
pub struct Piece<S: Simd> {
    /// Four columns in each.
    pub codes: [S::I; 8],
    /// For each half of the columns, or only the first for all of them.
    pub scales: [S::F; 2],
    pub mins: [S::F; 2],
}

pub trait Format {
    const DTYPE: DType;
    /// 0 where the format has mins, and 128 where it has codes above 127.
    const ZERO: u32;
    /// No code is greater.
    const TOP: u8;
    /// Scales in a piece: 1 or 2.
    const GROUPS: usize;

    /// Columns `32 * j..` of a block.
    fn read<S: Simd>(block: Block<S>, j: usize) -> Piece<S>;
}

/// One block of a strip's rows.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    pub s: S,
    pub bytes: &'a [u8],
}

impl<'a, S: Simd> Block<'a, S> {
    #[inline(always)]
    pub fn field(self, at: usize, size: usize) -> &'a [u8] {
        &self.bytes[at * S::LANES..][..S::LANES * size]
    }

    #[inline(always)]
    fn dword(self, at: usize) -> S::I {
        self.s.load_u32(self.field(at, 4))
    }

    #[inline(always)]
    fn half(self, at: usize) -> S::F {
        self.s.load_f16(self.field(at, 2))
    }

    /// `width` bits, `bit` bits into the dwords that start at `at`.
    #[inline(always)]
    fn bits(self, at: usize, bit: usize, width: usize) -> S::I {
        (self.dword(at + bit / 32 * 4) >> (bit % 32)) & self.s.int((1 << width) - 1)
    }

    /// `width` bits from bit `shift` of each of four bytes.
    #[inline(always)]
    fn plane(self, at: usize, shift: usize, width: usize) -> S::I {
        (self.dword(at) >> shift) & self.s.int(((1 << width) - 1) * 0x0101_0101)
    }

    /// 32 nibbles in 16 bytes.
    #[inline(always)]
    fn nibbles(self, at: usize) -> [S::I; 8] {
        eight!(k => self.plane(at + k % 4 * 4, k / 4 * 4, 4))
    }

    /// A dword of fifth bits, then 32 nibbles.
    #[inline(always)]
    fn five_bits(self, at: usize) -> [S::I; 8] {
        let low = self.nibbles(at + 4);
        eight!(k => self.s.add_where(low[k], 16, self.dword(at), k))
    }

    #[inline(always)]
    fn looked_up(self, table: [u8; 16], indices: [S::I; 8]) -> [S::I; 8] {
        eight!(k => self.s.lookup(table, indices[k]))
    }

    /// `d * (step * n + start)`
    #[inline(always)]
    fn scale(self, d: S::F, n: S::I, step: f32, start: f32) -> S::F {
        d * self.s.fma(self.s.to_float(n), self.s.splat(step), self.s.splat(start))
    }

    #[inline(always)]
    fn piece<const GROUPS: usize>(self, codes: [S::I; 8], scales: [S::F; GROUPS]) -> Piece<S> {
        Piece { codes, scales: [scales[0], scales[GROUPS - 1]], mins: [self.s.splat(0.0); 2] }
    }

    /// Half of an E4M3 magnitude, and zero for NaN.
    #[inline(always)]
    fn half_e4m3(self, bits: S::I) -> S::F {
        let s = self.s;
        let bits = bits ^ (((bits + s.int(1)) >> 7) * s.int(127));
        let normal = s.with_bits((bits << 20) + s.int(119 << 23));
        // With an exponent of zero, the second term is the lesser.
        s.min(normal, normal + normal - s.splat(1.0 / 128.0))
    }

    /// Q4_K's and Q5_K's 6-bit scale and min.
    #[inline(always)]
    fn k_piece(self, codes: [S::I; 8], j: usize) -> Piece<S> {
        let [scale, min] = each!(i in [0 1] => {
            let at = 4 + 4 * i;
            let bit = j % 4 * 8;
            let n = if j < 4 {
                self.bits(at, bit, 6)
            } else {
                self.bits(12, bit + 4 * i, 4) | ((self.dword(at) >> (bit + 2)) & self.s.int(0x30))
            };
            self.half(2 * i) * self.s.to_float(n)
        });
        Piece { codes, scales: [scale; 2], mins: [min; 2] }
    }

    /// The even and the odd bytes of a dword, each in a half of the lane.
    #[inline(always)]
    fn byte_pairs(self, at: usize) -> [S::I; 2] {
        each!(i in [0 1] => (self.dword(at) >> (8 * i)) & self.s.int(0x00ff_00ff))
    }

    /// Completes two low bytes of indices with `width` bits from bit `first` of `high`, and from `apart` bits later.
    #[inline(always)]
    fn with_high_bits(self, low: S::I, high: S::I, first: usize, apart: usize, width: usize) -> S::I {
        let both = high | high << (16 - apart);
        low | ((both << (8 - first)) & self.s.int(((1 << width) - 1) * 0x0100_0100))
    }

    /// The lattice points that the halves of each lane name, each with its four nibbles in four bytes. The high nibbles
    /// of those bytes hold anything.
    #[inline(always)]
    fn two_points<const N: usize>(self, grid: &[u16; N], indices: S::I) -> [S::I; 2] {
        let both = self.s.look_up_halves(grid, indices);
        let points = [both & self.s.int(0xffff), both >> 16];
        each!(i in [0 1] => points[i] | points[i] << 12)
    }

    /// The eight 2-bit digits of each of four points. Half `h` of `indices[i]` names point `i + 2 * h`.
    #[inline(always)]
    fn octets<const N: usize>(self, grid: &[u16; N], indices: [S::I; 2]) -> [S::I; 8] {
        let points = each!(i in [0 1] => self.two_points(grid, indices[i]));
        eight!(k => (points[k / 2 % 2][k / 4] >> (k % 2 * 2)) & self.s.int(0x0303_0303))
    }

    /// The four digits of each of eight points. Each two of `indices` name four points, as above.
    #[inline(always)]
    fn quartets<const N: usize>(self, grid: &[u16; N], indices: [S::I; 4]) -> [S::I; 8] {
        let points = each!(i in [0 1 2 3] => self.two_points(grid, indices[i]));
        eight!(k => points[k / 4 * 2 + k % 2][k / 2 % 2] & self.s.int(0x0f0f_0f0f))
    }

    /// Codes from digits and a dword of 32 signs.
    #[inline(always)]
    fn signed(self, table: [u8; 16], digits: [S::I; 8], signs: S::I) -> [S::I; 8] {
        self.looked_up(table, eight!(k => self.s.add_where(digits[k], 8, signs, k)))
    }

    /// 32 signs from four runs of seven, each completed to even parity.
    #[inline(always)]
    fn even_signs(self, sevens: [S::I; 4]) -> S::I {
        let signs = sevens[0] | sevens[1] << 8 | sevens[2] << 16 | sevens[3] << 24;
        let parity = signs ^ (signs << 4);
        let parity = parity ^ (parity << 2);
        signs | ((parity ^ (parity << 1)) & self.s.int(0x8080_8080))
    }

    /// IQ1's codes: lattice points with their shifts, whose signs are 0 or 1.
    #[inline(always)]
    fn shifted(self, indices: [S::I; 2], signs: [S::I; 4]) -> [S::I; 8] {
        let digits = self.octets(&IQ1_DIGITS, indices);
        let table = const { biased(&[-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0], 16) };
        self.looked_up(table, eight!(k => digits[k] | (signs[k / 2] * self.s.int(0x0404_0404))))
    }
}

const fn biased(values: &[i8; 16], zero: u8) -> [u8; 16] {
    let mut codes = [0; 16];
    let mut i = 0;
    while i < 16 {
        codes[i] = zero.wrapping_add_signed(values[i]);
        i += 1;
    }
    codes
}

/// Codes for digits 0 to 7, then for their negatives.
const fn mirrored(magnitudes: &[u8], zero: u8) -> [u8; 16] {
    let mut codes = [zero; 16];
    let mut i = 0;
    while i < magnitudes.len() {
        codes[i] = zero + magnitudes[i];
        codes[i + 8] = zero - magnitudes[i];
        i += 1;
    }
    codes
}

/// A lattice with each point in 16 bits. A coordinate becomes the digit `(value + add) >> shift`. The digits of columns
/// 0 to 3 begin nibbles 0, 2, 1 and 3, and those of columns 4 to 7, if there are any, end them.
const fn digits<const N: usize, const WIDTH: usize>(grid: &[[i8; WIDTH]; N], add: i8, shift: u32) -> [u16; N] {
    let mut points = [0; N];
    let mut n = 0;
    while n < N * WIDTH {
        let point = n / WIDTH;
        let column = n % WIDTH;
        let digit = (grid[point][column] + add) as u16 >> shift;
        points[point] |= digit << ([0, 8, 4, 12][column % 4] + column / 4 * 2);
        n += 1;
    }
    points
}

static IQ1_DIGITS: [u16; 2048] = digits(&IQ1_GRID, 1, 0);
static IQ2_XXS_DIGITS: [u16; 256] = digits(&IQ2_XXS_GRID, 0, 4);
static IQ2_XS_DIGITS: [u16; 512] = digits(&IQ2_XS_GRID, 0, 4);
static IQ2_S_DIGITS: [u16; 1024] = digits(&IQ2_S_GRID, 0, 4);
static IQ3_XXS_DIGITS: [u16; 256] = digits(&IQ3_XXS_GRID, 0, 3);
static IQ3_S_DIGITS: [u16; 512] = digits(&IQ3_S_GRID, 0, 1);
const IQ2_CODES: [u8; 16] = mirrored(&[8, 25, 43], 64);
const IQ3_XXS_CODES: [u8; 16] = mirrored(&[4, 12, 20, 28, 36, 44, 52, 62], 64);
const IQ3_S_CODES: [u8; 16] = mirrored(&[1, 3, 5, 7, 9, 11, 13, 15], 16);
const IQ4_CODES: [u8; 16] = biased(&IQ4_VALUES, 128);
const MXFP4_CODES: [u8; 16] = biased(&MXFP4_VALUES, 16);

/// Something to do with a format that is known only at run time.
pub trait WithFormat {
    type Result;

    fn call<F: Format>(self) -> Self::Result;
}

macro_rules! formats {
    ($($name:ident(zero $zero:literal, top $top:literal, groups $groups:literal)
        |$b:ident, $j:pat_param| $read:expr;)+) => {
        $(
            #[allow(non_camel_case_types)]
            struct $name;

            impl Format for $name {
                const DTYPE: DType = DType::$name;
                const ZERO: u32 = $zero;
                const TOP: u8 = $top;
                const GROUPS: usize = $groups;

                #[inline(always)]
                fn read<S: Simd>($b: Block<S>, $j: usize) -> Piece<S> {
                    $read
                }
            }
        )+

        pub fn with_format<A: WithFormat>(dtype: DType, action: A) -> A::Result {
            match dtype {
                $(DType::$name => action.call::<$name>(),)+
                DType::F32 | DType::F16 | DType::BF16 => unreachable!("{dtype} has no blocks"),
            }
        }
    };
}

formats! {
    Q4_0(zero 8, top 15, groups 1) |b, _| b.piece(b.nibbles(2), [b.half(0)]);
    Q5_0(zero 16, top 31, groups 1) |b, _| b.piece(b.five_bits(2), [b.half(0)]);
    Q4_1(zero 0, top 15, groups 1) |b, _| {
        Piece { codes: b.nibbles(4), scales: [b.half(0); 2], mins: [b.s.splat(0.0) - b.half(2); 2] }
    };
    Q5_1(zero 0, top 31, groups 1) |b, _| {
        Piece { codes: b.five_bits(4), scales: [b.half(0); 2], mins: [b.s.splat(0.0) - b.half(2); 2] }
    };
    Q8_0(zero 128, top 255, groups 1) |b, _| {
        b.piece(eight!(k => b.dword(2 + 4 * k) ^ b.s.int(0x8080_8080)), [b.half(0)])
    };
    IQ4_NL(zero 128, top 255, groups 1) |b, _| b.piece(b.looked_up(IQ4_CODES, b.nibbles(2)), [b.half(0)]);
    MXFP4(zero 16, top 28, groups 1) |b, _| {
        // The least exponent, 2⁻¹²⁷, becomes zero.
        let scale = b.s.with_bits((b.s.load_i8(b.field(0, 1)) & b.s.int(255)) << 23) * b.s.splat(0.5);
        b.piece(b.looked_up(MXFP4_CODES, b.nibbles(1)), [scale])
    };
    NVFP4(zero 16, top 28, groups 2) |b, j| {
        let nibbles = eight!(k => b.plane(4 + 16 * j + k / 4 * 8 + k % 2 * 4, k / 2 % 2 * 4, 4));
        b.piece(b.looked_up(MXFP4_CODES, nibbles), each!(g in [0 1] => b.half_e4m3(b.bits(0, 16 * j + 8 * g, 7))))
    };
    Q1_0(zero 1, top 2, groups 1) |b, j| {
        b.piece(eight!(k => b.s.add_where(b.s.int(0), 2, b.dword(2 + 4 * j), k)), [b.half(0)])
    };
    Q2_0(zero 1, top 3, groups 1) |b, j| {
        let codes = eight!(k => {
            let byte = b.bits(2 + 8 * j, 8 * k, 8);
            let apart = byte | byte << 12;
            (apart | apart << 6) & b.s.int(0x0303_0303)
        });
        b.piece(codes, [b.half(0)])
    };

    Q2_K(zero 0, top 3, groups 2) |b, j| Piece {
        codes: eight!(k => b.plane(16 + j / 4 * 32 + 4 * k, j % 4 * 2, 2)),
        scales: each!(g in [0 1] => b.half(80) * b.s.to_float(b.bits(0, 16 * j + 8 * g, 4))),
        mins: each!(g in [0 1] => b.half(82) * b.s.to_float(b.bits(0, 16 * j + 8 * g + 4, 4))),
    };
    Q3_K(zero 4, top 7, groups 2) |b, j| {
        let codes = eight!(k => b.plane(32 + j / 4 * 32 + 4 * k, j % 4 * 2, 2) | b.plane(4 * k, j, 1) << 2);
        b.piece(codes, each!(g in [0 1] => {
            let g = 2 * j + g;
            let n = b.bits(96, g % 8 * 8 + g / 8 * 4, 4) | b.bits(104, g % 4 * 8 + g / 4 * 2, 2) << 4;
            b.scale(b.half(108), n, 1.0, -32.0)
        }))
    };
    Q4_K(zero 0, top 15, groups 1) |b, j| {
        b.k_piece(eight!(k => b.plane(16 + j / 2 * 32 + 4 * k, j % 2 * 4, 4)), j)
    };
    Q5_K(zero 0, top 31, groups 1) |b, j| {
        b.k_piece(eight!(k => b.plane(48 + j / 2 * 32 + 4 * k, j % 2 * 4, 4) | b.plane(16 + 4 * k, j, 1) << 4), j)
    };
    Q6_K(zero 32, top 63, groups 2) |b, j| {
        let low = j / 4 * 64 + j % 2 * 32;
        let high = 128 + j / 4 * 32;
        let codes = eight!(k => b.plane(low + 4 * k, j % 4 / 2 * 4, 4) | b.plane(high + 4 * k, j % 4 * 2, 2) << 4);
        b.piece(codes, each!(g in [0 1] => {
            let topmost = b.dword(192 + j / 2 * 4) << (24 - j % 2 * 16 - 8 * g);
            b.half(208) * b.s.to_float(b.s.shr_signed(topmost, 24))
        }))
    };
    IQ4_XS(zero 128, top 255, groups 1) |b, j| {
        let n = b.bits(4, 4 * j, 4) | ((b.s.load_u16(b.field(2, 2)) >> (2 * j)) & b.s.int(3)) << 4;
        b.piece(b.looked_up(IQ4_CODES, b.nibbles(8 + 16 * j)), [b.scale(b.half(0), n, 1.0, -32.0)])
    };

    IQ1_S(zero 16, top 25, groups 1) |b, j| {
        let low = b.byte_pairs(2 + 4 * j);
        let indices = each!(i in [0 1] => b.with_high_bits(low[i], b.bits(34, 16 * j + 3 * i, 9), 0, 6, 3));
        let scale = b.scale(b.half(0), b.bits(34, 16 * j + 12, 3), 0.25, 0.125);
        b.piece(b.shifted(indices, [b.bits(34, 16 * j + 15, 1); 4]), [scale])
    };
    IQ1_M(zero 16, top 25, groups 2) |b, j| {
        let low = b.byte_pairs(4 * j);
        let indices = each!(i in [0 1] => b.with_high_bits(low[i], b.bits(32, 16 * j + 4 * i, 11), 0, 8, 3));
        let codes = b.shifted(indices, each!(i in [0 1 2 3] => b.bits(32, 16 * j + 4 * i + 3, 1)));
        // An f16's exponent and mantissa, put in an f32's places, are 2¹¹² too small.
        let [n0, n1, n2, n3] = each!(i in [0 1 2 3] => b.bits(48, 16 * i + 12, 4) << (16 + 4 * i));
        let d = b.s.with_bits(b.s.shr_signed(n0 | n1 | n2 | n3, 3) & b.s.int(0x8fff_ffff));
        let d = d * b.s.splat(f32::from_bits((127 + 112) << 23));
        b.piece(codes, each!(g in [0 1] => b.scale(d, b.bits(48, j / 2 * 16 + j % 2 * 6 + 3 * g, 3), 0.25, 0.125)))
    };
    IQ2_XXS(zero 64, top 107, groups 1) |b, j| {
        let digits = b.octets(&IQ2_XXS_DIGITS, b.byte_pairs(2 + 8 * j));
        let signs = b.even_signs(each!(i in [0 1 2 3] => b.bits(6 + 8 * j, 7 * i, 7)));
        b.piece(b.signed(IQ2_CODES, digits, signs), [b.scale(b.half(0), b.bits(6 + 8 * j, 28, 4), 0.25, 0.125)])
    };
    IQ2_XS(zero 64, top 107, groups 2) |b, j| {
        let [first, second] = each!(i in [0 1] => b.dword(2 + 8 * j + 4 * i) & b.s.int(0x01ff_01ff));
        let indices = [(first & b.s.int(0xffff)) | second << 16, first >> 16 | (second & b.s.int(0xffff_0000))];
        let digits = b.octets(&IQ2_XS_DIGITS, indices);
        let signs = b.even_signs(each!(i in [0 1 2 3] => b.bits(2 + 8 * j, 16 * i + 9, 7)));
        let scales = each!(g in [0 1] => b.scale(b.half(0), b.bits(66, 8 * j + 4 * g, 4), 0.25, 0.125));
        b.piece(b.signed(IQ2_CODES, digits, signs), scales)
    };
    IQ2_S(zero 64, top 107, groups 2) |b, j| {
        let low = b.byte_pairs(2 + 4 * j);
        let indices = each!(i in [0 1] => b.with_high_bits(low[i], b.bits(66, 8 * j, 8), 2 * i, 4, 2));
        let scales = each!(g in [0 1] => b.scale(b.half(0), b.bits(74, 8 * j + 4 * g, 4), 0.25, 0.125));
        b.piece(b.signed(IQ2_CODES, b.octets(&IQ2_S_DIGITS, indices), b.dword(34 + 4 * j)), scales)
    };
    IQ3_XXS(zero 64, top 126, groups 1) |b, j| {
        let digits = b.quartets(&IQ3_XXS_DIGITS, each!(i in [0 1 2 3] => b.byte_pairs(2 + 8 * j + i / 2 * 4)[i % 2]));
        let signs = b.even_signs(each!(i in [0 1 2 3] => b.bits(66 + 4 * j, 7 * i, 7)));
        b.piece(b.signed(IQ3_XXS_CODES, digits, signs), [b.scale(b.half(0), b.bits(66 + 4 * j, 28, 4), 0.5, 0.25)])
    };
    IQ3_S(zero 16, top 31, groups 1) |b, j| {
        let digits = b.quartets(&IQ3_S_DIGITS, each!(i in [0 1 2 3] => {
            let low = b.byte_pairs(2 + 8 * j + i / 2 * 4)[i % 2];
            b.with_high_bits(low, b.bits(66, 8 * j, 8), i / 2 * 4 + i % 2, 2, 1)
        }));
        let scale = b.scale(b.half(0), b.bits(106, 4 * j, 4), 2.0, 1.0);
        b.piece(b.signed(IQ3_S_CODES, digits, b.dword(74 + 4 * j)), [scale])
    };

    TQ1_0(zero 1, top 2, groups 1) |b, j| {
        let codes = eight!(k => {
            let (at, digit) = match 32 * j + 4 * k {
                ..160 => (4 * k, j),
                column @ ..240 => (32 + column % 16, column / 16 - 10),
                _ => (48, k % 4),
            };
            // Even and odd bytes apart, so that products have room.
            let mask = b.s.int(0x00ff_00ff);
            let power = b.s.int([1, 3, 9, 27, 81][digit]);
            let [even, odd] = each!(i in [0 1] => (((b.dword(at) >> (8 * i)) & mask) * power) & mask);
            (((even + (even << 1)) >> 8) & mask) | ((odd + (odd << 1)) & (mask << 8))
        });
        b.piece(codes, [b.half(52)])
    };
    TQ2_0(zero 1, top 3, groups 1) |b, j| {
        b.piece(eight!(k => b.plane(j / 4 * 32 + 4 * k, j % 4 * 2, 2)), [b.half(64)])
    };
}
