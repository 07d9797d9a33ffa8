// The ops on several residual streams, which a row holds side by side. `Streams` in src/program has their formulas.
// Block x takes a row. All are small, and bound by the latency of a launch.
#include "common.cuh"

// A thread takes one column of every stream. Each `run` of values has one gate.
KERNEL(256) read_streams(View out, View x, View gates, u32 run, float floor, float scale) {
    u32 row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= out.width) return;
    float sum = 0.0f;
    _Pragma("unroll 4") for (u32 at = column; at < x.width; at += out.width)
        sum += (gates.data ? sigmoid(gates.read(row, at / run)) + floor : 1.0f) * x.read(row, at);
    out.row(row)[column] = scale * sum;
}

// A thread takes one value of stream z.
KERNEL(256) write_streams(View out, View x, View y, View gates, View mixing) {
    u32 row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x, stream = blockIdx.z;
    if (column >= y.width) return;
    float kept = mixing.data ? 0.0f : x.read(row, stream * y.width + column);
    if (mixing.data) {
        _Pragma("unroll 4") for (u32 from = 0; from < gates.width; from++)
            kept += mixing.read(row, from * gates.width + stream) * x.read(row, from * y.width + column);
    }
    out.row(row)[stream * y.width + column] = 2.0f * sigmoid(gates.read(row, stream)) * y.read(row, column) + kept;
}

// Lane 4i + j holds line i and column j, or zero outside the matrix.
KERNEL(32) balance_streams(View out, View logits, u32 count, u32 rounds, float eps) {
    u32 line = lane_id() / 4, column = lane_id() % 4;
    bool real = line < count && column < count;
    float logit = real ? logits.read(blockIdx.x, line * count + column) : -1e30f;
    float value = fast_exp(logit - warp_max<4>(logit));
    value = value * fast_reciprocal(warp_sum<4>(value)) + eps;
    ROLLED for (u32 pass = 0; pass < 2 * rounds - 1; pass++) {
        u32 distance = pass % 2 ? 1 : 4;
        value = real ? value : 0.0f;
        float sum = value + __shfl_xor_sync(ALL_LANES, value, distance);
        value *= fast_reciprocal(sum + __shfl_xor_sync(ALL_LANES, sum, 2 * distance) + eps);
    }
    if (real) out.row(blockIdx.x)[line * count + column] = value;
}

// Block y takes a stream.
KERNEL(1024) offer_streams(View out, View keys, View queries, View value) {
    __shared__ float by_warp[32];
    u32 row = blockIdx.x, first = blockIdx.y * value.width;
    float product = 0.0f;
    ROLLED for (u32 i = threadIdx.x; i < value.width; i += blockDim.x)
        product += keys.read(row, first + i) * queries.read(row, first + i);
    product = warp_sum(across_warps(warp_sum(product), by_warp)) * fast_rsqrt(float(value.width));
    float share = sigmoid(product * fast_rsqrt(fmaxf(fabsf(product), 1e-30f)));
    ROLLED for (u32 i = threadIdx.x; i < value.width; i += blockDim.x) out.row(row)[first + i] = share * value.read(row, i);
}
