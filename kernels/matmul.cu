// The kernels that read a weight: the look-up of rows, and the products of matvec.cuh and gemm.cuh. There is a module
// for each type, so that the driver compiles only those that a model has.
//
// module matmul_F32: TYPE=F32 NO_GEMM SHARED_EXPERT
// module matmul_F16: TYPE=F16 SHARED_EXPERT
// module matmul_BF16: TYPE=BF16
// module matmul_Q4_0: TYPE=Q4_0 SHARED_EXPERT
// module matmul_Q4_1: TYPE=Q4_1
// module matmul_Q5_0: TYPE=Q5_0
// module matmul_Q5_1: TYPE=Q5_1
// module matmul_Q8_0: TYPE=Q8_0 SHARED_EXPERT
// module matmul_Q2_K: TYPE=Q2_K
// module matmul_Q3_K: TYPE=Q3_K
// module matmul_Q4_K: TYPE=Q4_K PARTNER=Q6_K SHARED_EXPERT
// module matmul_Q5_K: TYPE=Q5_K SHARED_EXPERT
// module matmul_Q6_K: TYPE=Q6_K SHARED_EXPERT
// module matmul_IQ1_S: TYPE=IQ1_S
// module matmul_IQ1_M: TYPE=IQ1_M
// module matmul_IQ2_XXS: TYPE=IQ2_XXS
// module matmul_IQ2_XS: TYPE=IQ2_XS
// module matmul_IQ2_S: TYPE=IQ2_S
// module matmul_IQ3_XXS: TYPE=IQ3_XXS
// module matmul_IQ3_S: TYPE=IQ3_S
// module matmul_IQ4_NL: TYPE=IQ4_NL
// module matmul_IQ4_XS: TYPE=IQ4_XS
// module matmul_TQ1_0: TYPE=TQ1_0
// module matmul_TQ2_0: TYPE=TQ2_0
// module matmul_MXFP4: TYPE=MXFP4
// module matmul_NVFP4: TYPE=NVFP4
// module matmul_Q1_0: TYPE=Q1_0
// module matmul_Q2_0: TYPE=Q2_0
#include "gemm.cuh"
#include "matvec.cuh"
#include "route.cuh"

// out = scale * table[token]. Block (x, y) takes row x; a thread takes a unit.
KERNEL(128) embed(Matrix table, const u32* tokens, View out, float scale) {
    u32 token = tokens[blockIdx.x], index = blockIdx.y * blockDim.x + threadIdx.x;
    if (32 * index >= out.width) return;
    TYPE unit;
    unit.load({table, token % 8 * 4 + index % 4}, table.slab(0, token / 8, index / 4));
    float* to = out.row(blockIdx.x) + 32 * index;
    UNROLL for (u32 j = 0; j < 8; j++) {
        float4 four = four_floats(unit, table, j);
        float values[4] = {four.x, four.y, four.z, four.w};
        UNROLL for (u32 i = 0; i < 4; i++)
            if (!TYPE::FLOAT || 32 * index + 4 * j + i < out.width) to[4 * j + i] = scale * values[i];
    }
}

KERNEL(1024) matvec(Job job, View x, Rms norm, View route, Mix mix, Ahead ahead) {
    Matvec<TYPE>::run(job, x, norm, route, mix, ahead);
}

#ifdef SHARED_EXPERT
// A shared expert's gate and up projections, beside the router of the other experts.
KERNEL(1024) matvec_route(Job job, View x, Rms norm, RouterJob router, Ahead ahead) {
    if (blockIdx.x >= job.division.first_block) Matvec<TYPE>::run(job, x, norm, {}, {}, ahead);
    else if (blockIdx.y == 0) router.run();
    else await_earlier_launches();
}
#endif

#ifdef PARTNER
// The commonest files have V in a wider type than Q and K, and a launch of its own would cost as much as reading it.
KERNEL(1024) matvec_pair(Job job, Job partner, View x, Rms norm, Ahead ahead) {
    if (blockIdx.x < partner.division.first_block) Matvec<TYPE>::run(job, x, norm, {}, {}, ahead);
    else Matvec<PARTNER>::run(partner, x, norm, {}, {}, ahead);
}
#endif

// 16-bit weights fill too many registers for 16 warps.
KERNEL(TYPE::BYTES == F16::BYTES ? 256 : 512) skinny(Matrix m, Batch batch, Output o, Ahead ahead) {
    Gemm<TYPE>::skinny(m, batch, o, ahead);
}

#ifndef NO_GEMM
KERNEL(256) gemm(Matrix m, Batch batch, Output o) { Gemm<TYPE>::gemm(m, batch, o); }
#endif
