// Causal depthwise convolution: out[t][c] = f(bias[c] + sum over j of weight[c][j] * x[t + j - (taps - 1)][c]).
// Block x takes a tile, and a thread one channel, with a sliding window in registers. Bound by memory.
//
// module conv: MAX_TAPS=8
// module conv_long: MAX_TAPS=12
#include "activation.cuh"

KERNEL(128) conv(View x, const float* weight, const float* bias, const Tile* tiles, States states, View out, u32 taps,
                 u32 activation) {
    constexpr u32 HISTORY = MAX_TAPS - 1;
    u32 channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (channel >= x.width) return;
    Tile tile = tiles[blockIdx.x];
    // Row `at` of the span, where the rows before 0 are the state.
    auto input = [&](int at) {
        if (at >= 0) return x.read(tile.first_row - tile.rows_before + at, channel);
        return tile.state_from == NO_STATE ? 0.0f : states.in(tile.state_from)[(at + taps - 1) * x.width + channel];
    };

    // Entry i is i rows back.
    float weights[MAX_TAPS], window[MAX_TAPS] = {}, own_bias = bias[channel];
    UNROLL for (u32 i = 0; i < MAX_TAPS; i++) weights[i] = i < taps ? __ldg(weight + channel * taps + taps - 1 - i) : 0.0f;
    UNROLL for (u32 i = 0; i < HISTORY; i++) if (i + 1 < taps) window[i] = input(int(tile.rows_before - 1 - i));

    // Only a span's first tile reads the old state, so it also writes the new one, oldest row first: the slots may be one.
    if (tile.rows_before == 0) {
        ROLLED for (u32 i = 0; i + 1 < taps; i++)
            states.in(tile.state_to)[i * x.width + channel] = input(int(tile.span_rows + i + 1 - taps));
    }

    _Pragma("unroll 8") for (u32 row = tile.first_row; row < tile.first_row + tile.rows; row++) {
        UNROLL for (u32 i = HISTORY; i > 0; i--) window[i] = window[i - 1];
        window[0] = x.read(row, channel);
        float sum = own_bias;
        UNROLL for (u32 i = 0; i < MAX_TAPS; i++) sum += weights[i] * window[i];
        out.row(row)[channel] = activation == 1 ? silu(sum) : activated(activation, sum);
    }
}
