// What attend.cu and attend_decode.cu share.
#pragma once
#include "mma.cuh"

struct Attention {
    View q, gate, out;
    const float* sinks;
    const Tile* tiles;
    // The step's words. Word `tile.tables + group` says where among them the span's page 0 would be listed.
    const u32* words;
    // For each query and split: unnormalised sums, then the score that weights are relative to, and the sum of the weights.
    float* partials;
    u32 group, window;
    u32 dim, heads, ratio, gate_stride;
    // The most rows that a tile has.
    u32 tile_rows, splits;
    float scale, cap;

    INLINE u32 first_visible(u32 cell) const { return cell + 1 - min(window, cell + 1); }

    // What turns sums into results, given that score, in base 2, and the sum of the weights.
    INLINE float normaliser(u32 head, float most, float total) const {
        return fast_reciprocal(total + (sinks ? fast_exp2(read_constant(sinks + head) * LOG2_E - most) : 0.0f));
    }

    INLINE void write(u32 row, u32 head, u32 column, float value) const {
        if (gate.data) value *= sigmoid(gate.read(row, head * gate_stride + column));
        out.row(row)[head * dim + column] = value;
    }
};

// Stands for minus infinity where a difference of two must not be NaN.
constexpr float LOWEST = -1e30f;
// How far, in base 2, a score may pass the one that weights are relative to. They stay well within f16.
constexpr float HEADROOM = 6.0f;

// Eight values as f16, from the bytes that hold their codes, their f16 scale, and the first one's column.
INLINE uint4 expand(u32 kind, uint2 codes, u32 scale, u32 column) {
    auto four = [&](u32 bytes) {
        bool narrow = kind == CELL_Q4_0;
        return bytes_to_halves(narrow ? bytes >> (column & 16) / 4 & 0x0F0F0F0F : bytes ^ 0x80808080, narrow ? 8 : 128, scale * 0x10001, 0);
    };
    uint2 low = four(codes.x), high = four(codes.y);
    return {low.x, low.y, high.x, high.y};
}

// Eight bf16 as f16, which the tensor cores take.
INLINE uint4 from_bf16(uint4 eight) {
    auto pair = [](u32 bits) { return to_halves(__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)); };
    return {pair(eight.x), pair(eight.y), pair(eight.z), pair(eight.w)};
}
