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
        return fast_reciprocal(total + (sinks ? fast_exp2(__ldg(sinks + head) * LOG2_E - most) : 0.0f));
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

// Eight Q8_0 codes and their f16 scale, as f16.
INLINE uint4 expand(uint2 codes, u32 scale) {
    uint2 low = bytes_to_halves(codes.x ^ 0x80808080, 128, scale * 0x10001, 0);
    uint2 high = bytes_to_halves(codes.y ^ 0x80808080, 128, scale * 0x10001, 0);
    return {low.x, low.y, high.x, high.y};
}
