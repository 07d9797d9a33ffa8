// Tensor cores and asynchronous copies.
//
// In every fragment lane 4g + t holds row g and g + 8 of A and of the sums, column g of B, and columns 2t and 2t + 1
// of the sums. The order of k is free as long as A and B agree, which the kernels use to avoid shuffles.
#pragma once
#include "common.cuh"

// sums[16][8] += A[16][16] B[16][8] in f16. `upper` and `lower` are rows g and g + 8; .x is k = 2t, 2t + 1 and .y is
// k = 2t + 8, 2t + 9.
INLINE void mma_f16(float (&sums)[4], uint2 upper, uint2 lower, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}

// Four such products, summed in f16, which a GeForce card does twice as fast, and then added to `sums`.
INLINE void mma_through_f16(float (&sums)[4], const uint2 (&upper)[4], const uint2 (&lower)[4], const uint4 (&b)[2]) {
#define MMA "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {p,q}, "
#define A(j) "r"(upper[j].x), "r"(lower[j].x), "r"(upper[j].y), "r"(lower[j].y)
    asm("{.reg .b32 p, q; .reg .b16 low, high; .reg .f32 part; mov.b32 p, 0;"
        MMA "{%4,%5,%6,%7}, {%20,%21}, {p,p};"
        MMA "{%8,%9,%10,%11}, {%22,%23}, {p,q};"
        MMA "{%12,%13,%14,%15}, {%24,%25}, {p,q};"
        MMA "{%16,%17,%18,%19}, {%26,%27}, {p,q};"
        "mov.b32 {low,high}, p; cvt.f32.f16 part, low; add.f32 %0, %0, part; cvt.f32.f16 part, high; add.f32 %1, %1, part;"
        "mov.b32 {low,high}, q; cvt.f32.f16 part, low; add.f32 %2, %2, part; cvt.f32.f16 part, high; add.f32 %3, %3, part;}"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : A(0), A(1), A(2), A(3),
          "r"(b[0].x), "r"(b[0].y), "r"(b[0].z), "r"(b[0].w), "r"(b[1].x), "r"(b[1].y), "r"(b[1].z), "r"(b[1].w));
#undef A
#undef MMA
}

// The tensor core would cut the low bits off, which biases long sums.
INLINE float round_tf32(float value) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
}

// sums[16][8] += A[16][8] B[8][8] in tf32, where A is laid out like the sums and `b` is k = 2t, 2t + 1.
INLINE void mma_tf32(float (&sums)[4], const float (&a)[4], float2 b) {
    auto bits = [](float value) { return __float_as_uint(value); };
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(bits(a[0])), "r"(bits(a[2])), "r"(bits(a[1])), "r"(bits(a[3])), "r"(bits(b.x)), "r"(bits(b.y)));
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four 8 x 8 matrices of f16. Lanes 8m to 8m + 7 point at the rows of matrix m.
INLINE uint4 load_matrices(u32 row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
    return m;
}

INLINE uint4 load_matrices_transposed(u32 row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
    return m;
}

// Starts a copy of 16 bytes from global to shared memory, or of zeros if not `real`.
INLINE void copy_async(u32 to, const void* from, bool real = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the latest PENDING.
template <u32 PENDING>
INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
