// The most that the card can do, for `segno bench kernels` to measure the other kernels against.
#include "mma.cuh"

// A thread copies 16 bytes.
KERNEL(256) copy(uint4* to, const uint4* from) {
    u32 at = blockIdx.x * blockDim.x + threadIdx.x;
    to[at] = __ldg(from + at);
}

// A thread reads 4 pieces of 16 bytes. They hold no zero, so nothing is written, but the compiler cannot know that.
KERNEL(256) read_only(u32* to, const uint4* from) {
    uint4 pieces[4];
    u32 bits = 0;
    UNROLL for (u32 i = 0; i < 4; i++) pieces[i] = __ldg(from + (4 * blockIdx.x + i) * blockDim.x + threadIdx.x);
    UNROLL for (u32 i = 0; i < 4; i++) bits |= pieces[i].x | pieces[i].y | pieces[i].z | pieces[i].w;
    if (bits == 0) to[blockIdx.x] = threadIdx.x;
}

// Each warp does 8 independent f16 products of 16 x 8 x 16 a turn, from registers.
KERNEL(256) multiply(float* out, u32 turns) {
    u32 operand = to_halves(lane_id() / 64.0f, lane_id() / -128.0f);
    float sums[8][4], total = 0.0f;
    UNROLL for (u32 i = 0; i < 32; i++) sums[i / 4][i % 4] = i;
    for (u32 turn = 0; turn < turns; turn++)
        UNROLL for (u32 i = 0; i < 8; i++) mma_f16(sums[i], {operand, operand}, {operand, operand}, {operand, operand});
    UNROLL for (u32 i = 0; i < 32; i++) total += sums[i / 4][i % 4];
    out[blockIdx.x * blockDim.x + threadIdx.x] = total;
}
