// What becomes of a product's sums, whichever kernel made them: out = residual + scale * glu(scales * sums + bias).
#pragma once
#include "weights.cuh"

struct Output {
    View out, residual;
    // A GLU whose gate has another type than its up projection finds the finished gate in `out`.
    Glu glu;
    float scale;
};

// What a result needs from memory. It is apart so that many can be loaded before the first is needed.
struct Prior {
    float residual, gate;
};

// One column of the output.
struct Column {
    u32 index;
    // Its packed row. In a paired matrix that is the gate's, and the up projection's is 8 later.
    u32 row;
    float bias = 0.0f, up_bias = 0.0f, scale = 1.0f, up_scale = 1.0f;

    INLINE Column(const Matrix& m, u32 expert, u32 column)
        : index(column), row(m.paired ? column / 8 * 16 + column % 8 : column) {
        auto read = [&](const float* rows, float& own, float& up) {
            if (!rows) return;
            rows += expert * m.groups * 8 + row;
            own = read_constant(rows);
            if (m.paired) up = read_constant(rows + 8);
        };
        read(m.bias, bias, up_bias);
        read(m.scales, scale, up_scale);
    }

    INLINE Prior prior(const Matrix& m, const Output& o, u32 token) const {
        bool gate_is_done = o.glu.linear != 0.0f && !m.paired;
        return {o.residual.load_or_zero(token, index), gate_is_done ? o.out.row(token)[index] : 0.0f};
    }

    INLINE void write(const Matrix& m, const Output& o, u32 token, Prior prior, float sum, float up_sum) const {
        float y = scale * sum + bias;
        if (o.glu.linear != 0.0f) y = o.glu(m.paired ? y : prior.gate, m.paired ? up_scale * up_sum + up_bias : y);
        o.out.row(token)[index] = prior.residual + o.scale * y;
    }
};

// out = residual + shared * sigmoid(gate) + scale * the weighted sum of a row's experts' results. `shared` is a shared
// expert's result, where it has a gate.
struct Mix {
    View out, residual, shared, gate;
    // In `matvec`, a counter for each row and block.
    u32* arrivals;
    float scale;
    u32 unused;

    // `results` has a row for each choice.
    INLINE void write(const View& results, const View& route, u32 row, u32 column) const {
        constexpr u32 BATCH = 8;
        u32 top_k = route.width / 2;
        float base = residual.load_or_zero(row, column), sum = 0.0f;
        if (shared.data) base = fmaf(shared.load(row, column), sigmoid(gate.load(row, 0)), base);
        ROLLED for (u32 first = 0; first < top_k; first += BATCH) {
            float weights[BATCH], values[BATCH];
            UNROLL for (u32 i = 0; i < BATCH; i++) {
                u32 choice = min(first + i, top_k - 1);
                weights[i] = route.load(row, top_k + choice);
                values[i] = read_published(results.row(row * top_k + choice) + column);
            }
            UNROLL for (u32 i = 0; i < BATCH; i++) sum = first + i < top_k ? fmaf(weights[i], values[i], sum) : sum;
        }
        out.row(row)[column] = fmaf(scale, sum, base);
    }
};
