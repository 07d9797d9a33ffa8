// Causal depthwise convolution: out[t][c] = f(bias[c] + sum over j of weight[c][j] * x[t + j - (taps - 1)][c]).
// A thread takes one channel, with a sliding window in registers.
#pragma once
#include "activation.cuh"

struct Convolution {
    View x;
    const float *weight, *bias;
    States states;
    u32 taps, activation;

    // Row `at` of the span, where the rows before 0 are the state.
    INLINE float input(const Tile& tile, int at, u32 channel) const {
        if (at >= 0) return x.load(tile.first_row - tile.rows_before + at, channel);
        return tile.state_from == NO_STATE ? 0.0f : states.in(tile.state_from)[(at + taps - 1) * x.width + channel];
    }

    // Writes the state after the span, oldest row first: the two slots may be one.
    INLINE void save(const Tile& tile, u32 channel) const {
        ROLLED for (u32 i = 0; i + 1 < taps; i++)
            states.in(tile.state_to)[i * x.width + channel] = input(tile, int(tile.span_rows + i + 1 - taps), channel);
    }
};

// One channel's inputs and their weights. Entry i is i rows back.
template <u32 MAX_TAPS>
struct Window {
    static constexpr u32 HISTORY = MAX_TAPS - 1;
    float weights[MAX_TAPS], inputs[MAX_TAPS] = {}, bias;

    // Before the tile's first row.
    INLINE Window(const Convolution& c, const Tile& tile, u32 channel) : bias(read_constant(c.bias + channel)) {
        UNROLL for (u32 i = 0; i < MAX_TAPS; i++)
            weights[i] = i < c.taps ? read_constant(c.weight + channel * c.taps + c.taps - 1 - i) : 0.0f;
        UNROLL for (u32 i = 0; i < HISTORY; i++)
            if (i + 1 < c.taps) inputs[i] = c.input(tile, int(tile.rows_before - 1 - i), channel);
    }

    // Takes the next row's input, and gives its output.
    INLINE float slide(float input, u32 activation) {
        UNROLL for (u32 i = HISTORY; i > 0; i--) inputs[i] = inputs[i - 1];
        inputs[0] = input;
        float sum = bias;
        UNROLL for (u32 i = 0; i < MAX_TAPS; i++) sum += weights[i] * inputs[i];
        return activation == 1 ? silu(sum) : activated(activation, sum);
    }
};
