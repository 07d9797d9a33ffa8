// Routing, which never leaves the device. The experts' products are those of matmul.cu.
#include "gemm.cuh"
#include "route.cuh"

constexpr u32 MAX_EXPERTS = 1024;

// Block x takes row x.
KERNEL(32) route(Router router) {
    await_earlier_launches();
    router.route(blockIdx.x);
}

KERNEL(1024) project_and_route(RouterJob router) { router.run(); }

// Block (x, y) takes row x, and a thread one column.
KERNEL(256) mix_experts(Mix mix, View results, View route) {
    await_earlier_launches();
    u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < mix.out.width) mix.write(results, route, blockIdx.x, column);
}

// Sorts all rows' choices by expert into `order`, and cuts each expert's into bundles of at most `size`. One block, with
// a thread for each expert. The order within an expert varies, but no result depends on it.
KERNEL(MAX_EXPERTS) bundle_choices(View route, u32* order, Bundle* bundles, u32 choices, u32 size, u32 capacity) {
    __shared__ u32 counts[MAX_EXPERTS], by_warp[2][32];
    u32 expert = threadIdx.x, top_k = route.width / 2;
    auto count_in = [&](u32 choice) { return atomicAdd(&counts[int(route.read(choice / top_k, choice % top_k))], 1); };
    counts[expert] = 0;
    for (u32 at = threadIdx.x; at < capacity; at += blockDim.x) bundles[at] = {};
    __syncthreads();
    ROLLED for (u32 choice = threadIdx.x; choice < choices; choice += blockDim.x) count_in(choice);
    __syncthreads();
    u32 count = counts[expert], first = sum_before(count, by_warp[0]);
    Bundle* own = bundles + sum_before((count + size - 1) / size, by_warp[1]);
    ROLLED for (u32 done = 0; done < count; done += size) *own++ = {expert, first + done, min(size, count - done)};
    counts[expert] = first;
    __syncthreads();
    ROLLED for (u32 choice = threadIdx.x; choice < choices; choice += blockDim.x) order[count_in(choice)] = choice;
}

// The same where every row has chosen every expert, as it has its heads. Block x takes head x.
KERNEL(1024) bundle_heads(u32* order, Bundle* bundles, u32 rows, u32 size) {
    u32 head = blockIdx.x, each = (rows + size - 1) / size;
    ROLLED for (u32 row = threadIdx.x; row < rows; row += blockDim.x) {
        order[head * rows + row] = row * gridDim.x + head;
        if (row % size == 0) bundles[head * each + row / size] = {head, head * rows + row, min(size, rows - row)};
    }
}
