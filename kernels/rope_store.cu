// Normalises and rotates each head of Q into `out`, and writes K and V to the row's cell.
// Block (x, y) takes row x, and a warp one head of Q, K or V. Bound by latency.
#include "rope_store.cuh"

constexpr u32 WARPS = 4, MAX_HEAD_DIM = 576;

KERNEL(32 * WARPS) rope_store(Rotation r, View out, u32 dim) {
    __shared__ float shared[WARPS][MAX_HEAD_DIM];
    u32 row = blockIdx.x, head = blockIdx.y * WARPS + warp_id();
    if (head >= r.q.count + r.k.count + r.v.count) return;
    auto of = head < r.q.count ? Rotation::Q : head < r.q.count + r.k.count ? Rotation::K : Rotation::V;
    head -= of == Rotation::Q ? 0 : of == Rotation::K ? r.q.count : r.q.count + r.k.count;
    float* x = shared[warp_id()];
    r.apply<false>(of, row, gridDim.x, head, dim, x);
    if (of != Rotation::Q) return;
    ROLLED for (u32 i = lane_id(); i < dim; i += 32) out.row(row)[head * dim + i] = x[i];
}
