// Ops that take each row by itself and read no matrix. All are small, and bound by the latency of a launch.
#include "activation.cuh"

// out = scale * (residual + rms(x) + bias), with silu(gate) before or after the norm. Block (x, y) takes row x's group y.
INLINE void norm(const View& x, const Rms& rms, const View& gate, const View& residual, const View& out, u32 group,
                 u32 gate_first, float scale, const float* bias, bool centred) {
    __shared__ float by_warp[2][32];
    u32 row = blockIdx.x, begin = blockIdx.y * group + threadIdx.x, end = (blockIdx.y + 1) * group;
    auto gating = [&](u32 column) { return gate.data ? silu(gate.load(row, column)) : 1.0f; };
    auto input = [&](u32 column) { return x.load(row, column) * (gate_first ? gating(column) : 1.0f); };
    float mean = 0.0f, squares = 0.0f;
    prefetch(rms.weight + blockIdx.y * group, 4 * group, threadIdx.x, blockDim.x);
    await_earlier_launches();
    if (centred) {
        for (u32 column = begin; column < end; column += blockDim.x) mean += input(column);
        mean = warp_sum(across_warps(warp_sum(mean), by_warp[1])) / float(group);
    }
    for (u32 column = begin; column < end; column += blockDim.x) {
        float value = input(column) - mean;
        squares += value * value;
    }
    float factor = inverse_rms(warp_sum(across_warps(warp_sum(squares), by_warp[0])), group, rms.eps);
    // Four results are made before any is stored, so that their loads overlap.
    ROLLED for (u32 first = begin; first < end; first += 4 * blockDim.x) {
        float results[4];
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 column = min(first + i * blockDim.x, end - 1);
            float gated = gating(column);
            float value = (x.load(row, column) * (gate_first ? gated : 1.0f) - mean) * factor * read_constant(rms.weight + column);
            if (bias) value += read_constant(bias + column);
            results[i] = scale * (residual.load_or_zero(row, column) + value * (gate_first ? 1.0f : gated));
        }
        UNROLL for (u32 i = 0; i < 4; i++)
            if (first + i * blockDim.x < end) out.row(row)[first + i * blockDim.x] = results[i];
    }
}

KERNEL(1024) norm_groups(View x, Rms rms, View gate, View residual, View out, u32 group, u32 gate_first, float scale) {
    norm(x, rms, gate, residual, out, group, gate_first, scale, nullptr, false);
}

KERNEL(1024) layer_norm_groups(View x, Rms rms, View gate, View residual, View out, u32 group, u32 gate_first, float scale,
                               const float* bias, u32 centred) {
    norm(x, rms, gate, residual, out, group, gate_first, scale, bias, centred);
}

// How a slab's four units take turns: by 16 bytes of f32 or of f16 for gemm.cuh, or by 4 bytes of f16 for gemm_wide.cu.
enum Order : u32 { F32_PIECES, F16_PIECES, F16_PAIRS };

// Readies row x for the tensor cores: weighted by the norm, and padded with zeros to `steps` slabs. In f16 the row is
// scaled so that its largest value is `peak`.
KERNEL(1024) prepare(View x, Rms norm, uint4* prepared, float* factors, u32 steps, Order order, float peak) {
    __shared__ float squares_by_warp[32], most_by_warp[32];
    u32 row = blockIdx.x;
    float squares = 0.0f, most = 1e-30f;
    for (u32 at = 4 * threadIdx.x; at < x.width; at += 4 * blockDim.x)
        most = fmaxf(most, largest(Four(x.row(row), x.width, norm, at).weighted(squares)));
    squares = warp_sum(across_warps(warp_sum(squares), squares_by_warp));
    most = warp_max(across_warps(warp_max(most), most_by_warp));
    float shrink = order == F32_PIECES ? 1.0f : most / peak, grow = 1.0f / shrink;
    if (threadIdx.x == 0) factors[row] = shrink * (norm.weight ? inverse_rms(squares, x.width, norm.eps) : 1.0f);
    ROLLED for (u32 at = 4 * threadIdx.x; at < 128 * steps; at += 4 * blockDim.x) {
        float4 v = Four(x.row(row), x.width, norm, at).weighted(squares);
        u64 slab = u64(row) * steps + at / 128;
        u32 unit = at / 32 % 4, four = at / 4 % 8;
        uint2 halves = {to_halves(grow * v.x, grow * v.y), to_halves(grow * v.z, grow * v.w)};
        if (order == F32_PIECES) {
            reinterpret_cast<float4*>(prepared)[32 * slab + 4 * four + unit] = v;
        } else if (order == F16_PIECES) {
            reinterpret_cast<uint2*>(prepared + 16 * slab + four / 2 * 4 + unit)[four % 2] = halves;
        } else {
            u32* pairs = reinterpret_cast<u32*>(prepared + 16 * slab + 2 * four) + unit;
            pairs[0] = halves.x;
            pairs[4] = halves.y;
        }
    }
}

// Block (x, y) takes row x, and a thread one column.
template <class Value>
INLINE void fill(const View& out, Value value) {
    u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_launches();
    if (column < out.width) out.row(blockIdx.x)[column] = value(blockIdx.x, column);
}

KERNEL(256) gather_rows(View out, View x, const u32* rows) {
    fill(out, [&](u32 row, u32 column) { return x.load(rows[row], column); });
}

KERNEL(256) gated_unit(View out, View gate, View up, Glu glu) {
    fill(out, [&](u32 row, u32 column) { return glu(gate.load(row, column), up.load(row, column)); });
}

KERNEL(256) gated_add(View out, View base, View x, View gate) {
    fill(out, [&](u32 row, u32 column) { return base.load(row, column) + x.load(row, column) * sigmoid(gate.load(row, 0)); });
}

KERNEL(256) concatenate(View out, View left, View right) {
    fill(out, [&](u32 row, u32 column) {
        return column < left.width ? left.load(row, column) : right.load(row, column - left.width);
    });
}

KERNEL(256) cap_softly(View out, View x, float cap) {
    fill(out, [&](u32 row, u32 column) { return soft_cap(x.load(row, column), cap); });
}

// `x` may be `out`.
KERNEL(256) activate(View out, View x, u32 activation) {
    fill(out, [&](u32 row, u32 column) { return activated(activation, x.load(row, column)); });
}

KERNEL(256) add_rows(View out, View left, View right) {
    fill(out, [&](u32 row, u32 column) { return left.load(row, column) + right.load(row, column); });
}

// Each `run` of columns has one factor.
KERNEL(256) multiply_runs(View out, View x, View factors, u32 run) {
    fill(out, [&](u32 row, u32 column) { return x.load(row, column) * factors.load(row, column / run); });
}

// Comparisons, unlike fminf, keep a NaN.
KERNEL(256) clamp_values(View out, View x, float low, float high) {
    fill(out, [&](u32 row, u32 column) {
        float value = x.load(row, column);
        return value < low ? low : value > high ? high : value;
    });
}

KERNEL(256) pick_columns(View out, View left, View right, const float* columns) {
    fill(out, [&](u32 row, u32 column) {
        int from = int(read_constant(columns + column));
        return from < 0 ? 0.0f : from < int(left.width) ? left.load(row, from) : right.load(row, from - left.width);
    });
}

// Replaces the rows of media tokens.
KERNEL(256) take_media(View out, View media, const u32* is_media) {
    await_earlier_launches();
    if (is_media[blockIdx.x]) fill(out, [&](u32 row, u32 column) { return media.load(row, column); });
}
