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
            own = __ldg(rows);
            if (m.paired) up = __ldg(rows + 8);
        };
        read(m.bias, bias, up_bias);
        read(m.scales, scale, up_scale);
    }

    INLINE Prior prior(const Matrix& m, const Output& o, u32 token) const {
        bool gate_is_done = o.glu.linear != 0.0f && !m.paired;
        return {o.residual.read_or_zero(token, index), gate_is_done ? o.out.row(token)[index] : 0.0f};
    }

    INLINE void write(const Matrix& m, const Output& o, u32 token, Prior prior, float sum, float up_sum) const {
        float y = scale * sum + bias;
        if (o.glu.linear != 0.0f) y = o.glu(m.paired ? y : prior.gate, m.paired ? up_scale * up_sum + up_bias : y);
        o.out.row(token)[index] = prior.residual + o.scale * y;
    }
};
