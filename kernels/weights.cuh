// Weights as src/backend/cuda/repack.rs lays them out, and one decoder for each type.
//
// A unit is 32 consecutive weights of a row, and belongs to one lane. A slab is what a warp takes at once: 8 rows by
// 128 columns, lane 4g + t having row g's unit t. A unit's record is cut into pieces of 16, 8, 4, 2 and 1 bytes, and a
// slab holds all lanes' first pieces, then all their second pieces, so every load is aligned and fills its sectors.
// The slabs of a group of 8 rows follow each other. Types with 256-weight blocks keep each block's f16 scales, its
// header, in a second array.
#pragma once
#include "common.cuh"

constexpr u32 SLAB_COLUMNS = 128;

struct Matrix {
    const u8* slabs;
    const u8* headers;
    // The lattice of the IQ1, IQ2 and IQ3 types.
    const u32* grid;
    // For each packed row, or absent.
    const float *bias, *scales;
    // What the nibbles of IQ4, MXFP4 and NVFP4 stand for.
    u32 values[4];
    // Groups of 8 rows in one expert's matrix, and slabs in one group.
    u32 groups, steps;
    u32 outputs;
    // Groups are by turns a GLU's gate and its up projection.
    u32 paired;

    INLINE u32 slab(u32 expert, u32 group, u32 step) const { return (expert * groups + group) * steps + step; }
};

// Weights are read once, so they pass the L1 cache by. Volatile keeps a load ahead of the work that hides it.
template <u32 BYTES>
INLINE void stream(const u8* from, u32* to) {
    if constexpr (BYTES == 16)
        asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
    if constexpr (BYTES == 8)
        asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
    if constexpr (BYTES == 4) asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(*to) : "l"(from));
    if constexpr (BYTES == 2) asm volatile("ld.global.nc.L1::no_allocate.u16 %0, [%1];" : "=r"(*to) : "l"(from));
    if constexpr (BYTES == 1) asm volatile("ld.global.nc.L1::no_allocate.u8 %0, [%1];" : "=r"(*to) : "l"(from));
}

// A unit's record: its whole words, then its pieces of two bytes and of one.
//
// A quantised type adds `codes(j)`, the bytes for weights 4j to 4j + 3, and `scale(h)` and `min(h)` for each half of
// the unit. A weight is scale * (code - ZERO) - min.
template <u32 SIZE, u32 HEADER = 0>
struct Record {
    static constexpr u32 BYTES = SIZE, HEADER_BYTES = HEADER, ZERO = 0;
    static constexpr bool FLOAT = SIZE >= 64, SIGNED = false, HAS_MIN = false, TWO_SCALES = false;

    u32 words[SIZE / 4], two, one, header;

    // Where one lane's pieces of slab 0 are. Hiding how they were made keeps the compiler from making them again for
    // every load, which then takes one instruction for its address.
    struct Source {
        const u8 *sixteen, *eight, *four, *two, *one, *header;

        INLINE Source(const Matrix& m, u32 lane) {
            auto opaque = [](const u8* pointer) {
                asm("" : "+l"(pointer));
                return pointer;
            };
            auto piece = [&](u32 size) { return opaque(m.slabs + (32 * (SIZE & ~(2 * size - 1)) + size * lane)); };
            sixteen = opaque(m.slabs + 16 * lane), eight = piece(8), four = piece(4), two = piece(2), one = piece(1);
            header = opaque(m.headers + lane / 4 * HEADER);
        }
    };

    // Slab `slab + ahead`. Slabs 2i and 2i + 1 have the same headers, so where `ahead` is not 0, `slab` must be even in
    // a type that has them, and an odd `ahead` leaves the header to be copied from the slab before.
    INLINE void load(const Source& from, u32 slab, u32 ahead = 0) {
        auto of = [&](const u8* piece) { return piece + u64(slab) * (32 * SIZE) + ahead * (32 * SIZE); };
        UNROLL for (u32 at = 0; at + 16 <= SIZE; at += 16) stream<16>(of(from.sixteen) + 32 * at, words + at / 4);
        stream<SIZE & 8>(of(from.eight), words + (SIZE & ~15) / 4);
        stream<SIZE & 4>(of(from.four), words + (SIZE & ~7) / 4);
        stream<SIZE & 2>(of(from.two), &two);
        stream<SIZE & 1>(of(from.one), &one);
        header = 0;
        if (ahead % 2 == 0) stream<HEADER>(from.header + u64(slab / 2) * (8 * HEADER) + ahead * (4 * HEADER), &header);
    }

    INLINE float min(u32) const { return 0.0f; }

    // Word j of codes from a plane of BITS-wide fields that starts at `words[first]`, moved up by SHIFT bits.
    template <u32 BITS, u32 SHIFT = 0>
    INLINE u32 plane(u32 first, u32 j) const {
        u32 word = words[first + j * BITS / 8], at = j * BITS % 8;
        return (at > SHIFT ? word >> (at - SHIFT) : word << (SHIFT - at)) & (((1 << BITS) - 1) * 0x01010101 << SHIFT);
    }

    // Word j of codes from nibbles that index the matrix's 16 values.
    INLINE u32 looked_up(const Matrix& m, u32 j) const {
        u32 word = words[j / 2], shift = j % 2 * 16;
        u32 low = (word & 0x77777777) >> shift, high = ((word >> 1 & 0x44444444) | 0x32103210) >> shift;
        return pick_bytes(pick_bytes(m.values[0], m.values[1], low), pick_bytes(m.values[2], m.values[3], low), high);
    }

    // The block's scale times a small integer.
    INLINE float times_d(int factor) const { return from_half(header) * float(factor); }
    INLINE float times_dmin(int factor) const { return from_half(header >> 16) * float(factor); }
};

INLINE u32 bits(u32 word, u32 at, u32 count) { return word >> at & ((1 << count) - 1); }
INLINE int signed_byte(u32 word, u32 index) { return (signed char)(word >> 8 * index); }

// Negates those of four magnitudes, none of them zero, whose bit in `signs` is set.
INLINE u32 with_signs(u32 magnitudes, u32 signs) {
    u32 negative = (signs & 15) * 0x00204081 & 0x01010101;
    return (magnitudes ^ negative * 0xFF) + negative;
}

// The eighth sign makes the parity even.
INLINE u32 eight_signs(u32 seven) { return seven | __popc(seven) << 7; }

#define CODES INLINE u32 codes(const Matrix& m, u32 j) const
#define SCALE INLINE float scale(u32 h) const
#define MIN INLINE float min(u32 h) const

struct F32 : Record<128> {
    INLINE float value(u32 i) const { return __uint_as_float(words[i]); }
};

struct F16 : Record<64> {
    INLINE float value(u32 i) const { return from_half(words[i / 2] >> i % 2 * 16); }
    INLINE u32 pair(u32 i) const { return words[i]; }
};

struct BF16 : Record<64> {
    INLINE float value(u32 i) const { return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16); }
    INLINE u32 pair(u32 i) const { return to_halves(value(2 * i), value(2 * i + 1)); }
};

struct Q4_0 : Record<18> {
    static constexpr u32 ZERO = 8;
    CODES { return plane<4>(0, j); }
    SCALE { return from_half(two); }
};

struct Q4_1 : Record<20> {
    static constexpr bool HAS_MIN = true;
    CODES { return plane<4>(0, j); }
    SCALE { return from_half(words[4]); }
    MIN { return -from_half(words[4] >> 16); }
};

struct Q5_0 : Record<22> {
    static constexpr u32 ZERO = 16;
    CODES { return plane<4>(0, j) | plane<1, 4>(4, j); }
    SCALE { return from_half(two); }
};

struct Q5_1 : Record<24> {
    static constexpr bool HAS_MIN = true;
    CODES { return plane<4>(0, j) | plane<1, 4>(4, j); }
    SCALE { return from_half(words[5]); }
    MIN { return -from_half(words[5] >> 16); }
};

struct Q8_0 : Record<34> {
    static constexpr u32 ZERO = 128;
    CODES { return words[j]; }
    SCALE { return from_half(two); }
};

struct Q2_K : Record<10, 4> {
    static constexpr bool HAS_MIN = true, TWO_SCALES = true;
    CODES { return plane<2>(0, j); }
    SCALE { return times_d(bits(two, 8 * h, 4)); }
    MIN { return times_dmin(bits(two, 8 * h + 4, 4)); }
};

struct Q3_K : Record<14, 2> {
    static constexpr u32 ZERO = 4;
    static constexpr bool TWO_SCALES = true;
    CODES { return plane<2>(0, j) | plane<1, 2>(2, j); }
    SCALE { return times_d(signed_byte(two, h)); }
};

struct Q4_K : Record<18, 4> {
    static constexpr bool HAS_MIN = true;
    CODES { return plane<4>(0, j); }
    SCALE { return times_d(two & 0xFF); }
    MIN { return times_dmin(two >> 8); }
};

struct Q5_K : Record<22, 4> {
    static constexpr bool HAS_MIN = true;
    CODES { return plane<4>(0, j) | plane<1, 4>(4, j); }
    SCALE { return times_d(two & 0xFF); }
    MIN { return times_dmin(two >> 8); }
};

struct Q6_K : Record<26, 2> {
    static constexpr u32 ZERO = 32;
    static constexpr bool TWO_SCALES = true;
    CODES { return plane<4>(0, j) | plane<2, 4>(4, j); }
    SCALE { return times_d(signed_byte(two, h)); }
};

struct IQ4_NL : Record<18> {
    static constexpr bool SIGNED = true;
    CODES { return looked_up(m, j); }
    SCALE { return from_half(two); }
};

struct IQ4_XS : Record<17, 2> {
    static constexpr bool SIGNED = true;
    CODES { return looked_up(m, j); }
    SCALE { return times_d(signed_byte(one, 0)); }
};

// The values are doubled, so the scale is half of 2^(one - 127).
struct MXFP4 : Record<17> {
    static constexpr bool SIGNED = true;
    CODES { return looked_up(m, j); }
    SCALE { return __uint_as_float(one < 2 ? 0x200000 << one : (one - 1) << 23); }
};

// Each half has a float of four exponent bits and three more, which in these places are an f16 that is 2^8 times smaller.
// The values are doubled here too.
struct NVFP4 : Record<18> {
    static constexpr bool SIGNED = true, TWO_SCALES = true;
    CODES { return looked_up(m, j); }
    SCALE { return 128.0f * from_half(bits(two, 8 * h, 7) << 7); }
};

struct Q1_0 : Record<6> {
    static constexpr u32 ZERO = 1;
    CODES { return plane<1, 1>(0, j); }
    SCALE { return from_half(two); }
};

struct Q2_0 : Record<10> {
    static constexpr u32 ZERO = 1;
    CODES { return plane<2>(0, j); }
    SCALE { return from_half(two); }
};

// A lattice point of -1, 0 and 1, shifted by an eighth, in eighths and plus 9.
INLINE u32 shifted_point(const Matrix& m, u32 index, u32 j, bool negative) {
    u32 point = ((read_constant(m.grid + 2 * index + j % 2) & 0x03030303) + 0x01010101) & 0x03030303;
    return 8 * point + (negative ? 0 : 0x02020202);
}

struct IQ1_S : Record<6, 2> {
    static constexpr u32 ZERO = 9;
    CODES { return shifted_point(m, bits(words[0], j / 2 * 8, 8) | bits(two, j / 2 * 3, 3) << 8, j, two >> 15); }
    SCALE { return 0.125f * times_d(2 * bits(two, 12, 3) + 1); }
};

struct IQ1_M : Record<7, 2> {
    static constexpr u32 ZERO = 9;
    static constexpr bool TWO_SCALES = true;
    CODES {
        u32 high = two >> j / 2 * 4;
        return shifted_point(m, bits(words[0], j / 2 * 8, 8) | (high & 7) << 8, j, high & 8);
    }
    SCALE { return 0.125f * times_d(2 * bits(one, 3 * h, 3) + 1); }
};

// Word j from a lattice of eight magnitudes a point.
INLINE u32 signed_point(const Matrix& m, u32 index, u32 j, u32 signs) {
    return with_signs(read_constant(m.grid + 2 * index + j % 2), signs >> j % 2 * 4);
}

struct IQ2_XXS : Record<8, 2> {
    static constexpr bool SIGNED = true;
    CODES { return signed_point(m, bits(words[0], j / 2 * 8, 8), j, eight_signs(bits(words[1], j / 2 * 7, 7))); }
    SCALE { return 0.125f * times_d(2 * (words[1] >> 28) + 1); }
};

struct IQ2_XS : Record<9, 2> {
    static constexpr bool SIGNED = true, TWO_SCALES = true;
    CODES {
        u32 entry = words[j / 4] >> j / 2 % 2 * 16;
        return signed_point(m, entry & 511, j, eight_signs(bits(entry, 9, 7)));
    }
    SCALE { return 0.125f * times_d(2 * bits(one, 4 * h, 4) + 1); }
};

struct IQ2_S : Record<10, 2> {
    static constexpr bool SIGNED = true, TWO_SCALES = true;
    CODES { return signed_point(m, bits(words[0], j / 2 * 8, 8) | bits(two, j / 2 * 2, 2) << 8, j, words[1] >> j / 2 * 8); }
    SCALE { return 0.125f * times_d(2 * bits(two, 8 + 4 * h, 4) + 1); }
};

struct IQ3_XXS : Record<12, 2> {
    static constexpr bool SIGNED = true;
    CODES {
        u32 signs = eight_signs(bits(words[2], j / 2 * 7, 7));
        return with_signs(read_constant(m.grid + bits(words[j / 4], j % 4 * 8, 8)), signs >> j % 2 * 4);
    }
    SCALE { return 0.25f * times_d(2 * (words[2] >> 28) + 1); }
};

struct IQ3_S : Record<14, 2> {
    static constexpr bool SIGNED = true;
    CODES {
        return with_signs(read_constant(m.grid + (bits(words[j / 4], j % 4 * 8, 8) | bits(two, j, 1) << 8)), words[2] >> 4 * j);
    }
    SCALE { return times_d(two >> 8); }
};

// Each byte of the word is a base-3 fraction, whose five digits go to words 0 to 4. The other three words have a byte
// of 2-bit fields each.
struct TQ1_0 : Record<7, 2> {
    static constexpr u32 ZERO = 1;
    CODES {
        if (j >= 5) {
            u32 fields = j == 7 ? one : bits(two, 8 * (j - 5), 8);
            return (fields | fields << 6 | fields << 12 | fields << 18) & 0x03030303;
        }
        u32 power = j == 0 ? 1 : j == 1 ? 3 : j == 2 ? 9 : j == 3 ? 27 : 81;
        auto digits = [&](u32 bytes) { return ((bytes & 0x00FF00FF) * power & 0x00FF00FF) * 3 & 0x03000300; };
        return digits(words[0]) >> 8 | digits(words[0] >> 8);
    }
    SCALE { return times_d(1); }
};

struct TQ2_0 : Record<8, 2> {
    static constexpr u32 ZERO = 1;
    CODES { return plane<2>(0, j); }
    SCALE { return times_d(1); }
};

// Weights 4j to 4j + 3 of a unit, exactly.
template <class Unit>
INLINE float4 four_floats(const Unit& unit, const Matrix& m, u32 j) {
    if constexpr (Unit::FLOAT) {
        return {unit.value(4 * j), unit.value(4 * j + 1), unit.value(4 * j + 2), unit.value(4 * j + 3)};
    } else {
        u32 codes = unit.codes(m, j);
        auto one = [&](u32 i) {
            int code = Unit::SIGNED ? signed_byte(codes, i) : int(bits(codes, 8 * i, 8) - Unit::ZERO);
            return unit.scale(j / 4) * float(code) - unit.min(j / 4);
        };
        return {one(0), one(1), one(2), one(3)};
    }
}

// The same, rounded to f16.
template <class Unit>
INLINE uint2 four_halves(const Unit& unit, const Matrix& m, u32 j) {
    if constexpr (Unit::FLOAT) {
        return {unit.pair(2 * j), unit.pair(2 * j + 1)};
    } else {
        float scale = unit.scale(j / 4), offset = -unit.min(j / 4);
        u32 codes = unit.codes(m, j) ^ (Unit::SIGNED ? 0x80808080 : 0), zero = Unit::SIGNED ? 128 : Unit::ZERO;
        return bytes_to_halves(codes, zero, to_halves(scale, scale), Unit::HAS_MIN ? to_halves(offset, offset) : 0);
    }
}
