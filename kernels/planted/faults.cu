// Kernels that each break one rule of `tools/build-ptx check`, which fails unless it finds the words after `refused`.
#include "weights.cuh"

// refused matvec_stalled: waits for its weights while it stages
KERNEL(256) matvec_stalled(const u8* weights, View x, View out) {
    u32 word;
    stream<4>(weights + 4 * threadIdx.x, &word);
    float* staged = reinterpret_cast<float*>(dynamic_shared);
    staged[threadIdx.x] = x.load(0, threadIdx.x) * float(word);
    __syncthreads();
    out.row(0)[threadIdx.x] = staged[threadIdx.x ^ 32];
}

// refused matvec_idle: asks for no weights before it has staged
KERNEL(256) matvec_idle(View x, View out) {
    float* staged = reinterpret_cast<float*>(dynamic_shared);
    staged[threadIdx.x] = x.load(0, threadIdx.x);
    __syncthreads();
    out.row(0)[threadIdx.x] = staged[threadIdx.x ^ 32];
}

// refused reads_early: touches an activation before the dependency wait
KERNEL(256) reads_early(View x, View out) {
    float value = x.load(0, threadIdx.x);
    await_earlier_launches();
    out.row(0)[threadIdx.x] = value;
}

// refused writes_early: touches an activation before the dependency wait
KERNEL(256) writes_early(View out) {
    out.row(0)[threadIdx.x] = 0.0f;
    await_earlier_launches();
}

// refused reads_as_constant: reads an activation as if it were constant
KERNEL(256) reads_as_constant(View x, View out) {
    await_earlier_launches();
    out.row(0)[threadIdx.x] = x.read(0, threadIdx.x);
}

// refused ends_early: can end without the dependency wait
KERNEL(256) ends_early(View out) {
    if (blockIdx.x >= out.width) return;
    await_earlier_launches();
    out.row(0)[blockIdx.x] = 0.0f;
}
