// Ops that take each row by itself and read no matrix. All are small, and bound by the latency of a launch.
#include "activation.cuh"

// out = scale * (residual + rms(x) + bias), with silu(gate) before or after the norm. Block (x, y) takes row x's group y.
INLINE void norm(const View& x, const Rms& rms, const View& gate, const View& residual, const View& out, u32 group,
                 u32 gate_first, float scale, const float* bias, bool centred) {
    __shared__ float by_warp[2][32];
    u32 row = blockIdx.x, begin = blockIdx.y * group + threadIdx.x, end = (blockIdx.y + 1) * group;
    auto gating = [&](u32 column) { return gate.data ? silu(gate.read(row, column)) : 1.0f; };
    auto input = [&](u32 column) { return x.read(row, column) * (gate_first ? gating(column) : 1.0f); };
    float mean = 0.0f, squares = 0.0f;
    if (centred) {
        for (u32 column = begin; column < end; column += blockDim.x) mean += input(column);
        mean = warp_sum(across_warps(warp_sum(mean), by_warp[1])) / float(group);
    }
    for (u32 column = begin; column < end; column += blockDim.x) {
        float value = input(column) - mean;
        squares += value * value;
    }
    float factor = inverse_rms(warp_sum(across_warps(warp_sum(squares), by_warp[0])), group, rms.eps);
    for (u32 column = begin; column < end; column += blockDim.x) {
        float gated = gating(column);
        float value = (x.read(row, column) * (gate_first ? gated : 1.0f) - mean) * factor * __ldg(rms.weight + column);
        if (bias) value += __ldg(bias + column);
        out.row(row)[column] = scale * (residual.read_or_zero(row, column) + value * (gate_first ? 1.0f : gated));
    }
}

KERNEL(1024) norm_groups(View x, Rms rms, View gate, View residual, View out, u32 group, u32 gate_first, float scale) {
    norm(x, rms, gate, residual, out, group, gate_first, scale, nullptr, false);
}

KERNEL(1024) layer_norm_groups(View x, Rms rms, View gate, View residual, View out, u32 group, u32 gate_first, float scale,
                               const float* bias, u32 centred) {
    norm(x, rms, gate, residual, out, group, gate_first, scale, bias, centred);
}

// Readies row x for gemm.cuh: weighted by the norm, padded with zeros to `steps` slabs, and within each slab the four
// units' 16-byte pieces taken in turns. In f16 the row is scaled to a largest value of 2^14, so nothing overflows.
KERNEL(1024) prepare(View x, Rms norm, uint4* prepared, float* factors, u32 steps, u32 keep_f32) {
    __shared__ float squares_by_warp[32], most_by_warp[32];
    u32 row = blockIdx.x;
    float squares = 0.0f, most = 1e-30f;
    for (u32 at = 4 * threadIdx.x; at < x.width; at += 4 * blockDim.x)
        most = fmaxf(most, largest(Four(x.row(row), x.width, norm, at).weighted(squares)));
    squares = warp_sum(across_warps(warp_sum(squares), squares_by_warp));
    most = warp_max(across_warps(warp_max(most), most_by_warp));
    float shrink = keep_f32 ? 1.0f : most * (1.0f / 16384), grow = 1.0f / shrink;
    if (threadIdx.x == 0) factors[row] = shrink * (norm.weight ? inverse_rms(squares, x.width, norm.eps) : 1.0f);
    ROLLED for (u32 at = 4 * threadIdx.x; at < 128 * steps; at += 4 * blockDim.x) {
        float4 v = Four(x.row(row), x.width, norm, at).weighted(squares);
        u64 slab = u64(row) * steps + at / 128;
        u32 unit = at / 32 % 4, four = at / 4 % 8;
        if (keep_f32) {
            reinterpret_cast<float4*>(prepared)[32 * slab + 4 * four + unit] = v;
        } else {
            uint2 halves = {to_halves(grow * v.x, grow * v.y), to_halves(grow * v.z, grow * v.w)};
            reinterpret_cast<uint2*>(prepared + 16 * slab + four / 2 * 4 + unit)[four % 2] = halves;
        }
    }
}

// Block (x, y) takes row x, and a thread one column.
template <class Value>
INLINE void fill(const View& out, Value value) {
    u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < out.width) out.row(blockIdx.x)[column] = value(blockIdx.x, column);
}

KERNEL(256) gather_rows(View out, View x, const u32* rows) {
    fill(out, [&](u32 row, u32 column) { return x.read(rows[row], column); });
}

KERNEL(256) gated_unit(View out, View gate, View up, Glu glu) {
    fill(out, [&](u32 row, u32 column) { return glu(gate.read(row, column), up.read(row, column)); });
}

KERNEL(256) gated_add(View out, View base, View x, View gate) {
    fill(out, [&](u32 row, u32 column) { return base.read(row, column) + x.read(row, column) * sigmoid(gate.read(row, 0)); });
}

KERNEL(256) concatenate(View out, View left, View right) {
    fill(out, [&](u32 row, u32 column) {
        return column < left.width ? left.read(row, column) : right.read(row, column - left.width);
    });
}

KERNEL(256) cap_softly(View out, View x, float cap) {
    fill(out, [&](u32 row, u32 column) { return soft_cap(x.read(row, column), cap); });
}

// `x` may be `out`.
KERNEL(256) activate(View out, View x, u32 activation) {
    fill(out, [&](u32 row, u32 column) { return activated(activation, x.row(row)[column]); });
}

KERNEL(256) add_rows(View out, View left, View right) {
    fill(out, [&](u32 row, u32 column) { return left.read(row, column) + right.read(row, column); });
}

// Each `run` of columns has one factor.
KERNEL(256) multiply_runs(View out, View x, View factors, u32 run) {
    fill(out, [&](u32 row, u32 column) { return x.read(row, column) * factors.read(row, column / run); });
}

// Comparisons, unlike fminf, keep a NaN.
KERNEL(256) clamp_values(View out, View x, float low, float high) {
    fill(out, [&](u32 row, u32 column) {
        float value = x.read(row, column);
        return value < low ? low : value > high ? high : value;
    });
}

KERNEL(256) pick_columns(View out, View left, View right, const float* columns) {
    fill(out, [&](u32 row, u32 column) {
        int from = int(__ldg(columns + column));
        return from < 0 ? 0.0f : from < int(left.width) ? left.read(row, from) : right.read(row, from - left.width);
    });
}

// Replaces the rows of media tokens.
KERNEL(256) take_media(View out, View media, const u32* is_media) {
    if (is_media[blockIdx.x]) fill(out, [&](u32 row, u32 column) { return media.read(row, column); });
}

// out = residual + scale * the weighted sum of the row's experts' results, which are one row each of `results`.
KERNEL(256) mix_experts(View out, View results, View route, View residual, float scale) {
    fill(out, [&](u32 row, u32 column) {
        u32 top_k = route.width / 2;
        float sum = 0.0f;
        for (u32 i = 0; i < top_k; i++) sum += route.read(row, top_k + i) * results.read(row * top_k + i, column);
        return residual.read_or_zero(row, column) + scale * sum;
    });
}
