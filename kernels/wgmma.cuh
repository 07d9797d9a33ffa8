// Hopper's asynchronous products. Four warps issue each together. A warp's 16 rows of A and of the sums are in its
// registers as they are for `mma`, and B is in shared memory.
#pragma once
#include "common.cuh"

// B as rows of 64 f16, one for each column of the sums, of which 16 from `address` on are used. Piece p of 16 bytes of
// row n is at place p ^ n % 8, and row 0 starts on a multiple of 1024 bytes.
INLINE u64 describe(u32 address) {
    constexpr u64 SWIZZLE_128 = 1, EIGHT_ROWS = 1024;
    return SWIZZLE_128 << 62 | EIGHT_ROWS / 16 << 32 | 1 << 16 | address / 16;
}

// Starts sums[16][128] += A[16][16] B[16][128], on part `i` of each tile of 8 columns.
INLINE void start_product(float (&sums)[16][2][4], u32 i, uint2 upper, uint2 lower, u64 b) {
#define TILE(n) "+f"(sums[n][i][0]), "+f"(sums[n][i][1]), "+f"(sums[n][i][2]), "+f"(sums[n][i][3])
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
                 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"
                 "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,"
                 "%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "
                 "{%64,%65,%66,%67}, %68, 1, 1, 1, 0;"
                 : TILE(0), TILE(1), TILE(2), TILE(3), TILE(4), TILE(5), TILE(6), TILE(7),
                   TILE(8), TILE(9), TILE(10), TILE(11), TILE(12), TILE(13), TILE(14), TILE(15)
                 : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "l"(b));
#undef TILE
}

// Between any other write of a register and a product that uses it.
INLINE void fence_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// Between this thread's writes of shared memory and a product that reads them.
INLINE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all committed groups but the latest PENDING.
template <u32 PENDING>
INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving a register's reads and writes past a fence or a wait.
INLINE void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
INLINE void pin(uint2& value) { asm volatile("" : "+r"(value.x), "+r"(value.y) :: "memory"); }
