// The product of gemm.cuh for dense matrices, with tiles of 128 tokens, so that a weight is decoded half as often.
// Block x keeps one tile of tokens, and takes every gridDim.y-th tile of rows, 32 for each warp. The next tile's
// activations and weights arrive while the last one's sums are written. Speed is bound by the tensor cores.
//
// `prepare` has ordered a slab's activations so that 32 bytes are the B of one product. A stage of shared memory holds
// them as [half of the slab][token][128 bytes], swizzled as wgmma.cuh describes, which also suits `ldmatrix`.
//
// `gemm_wide` is for GeForce cards, which halve their tensor rate for f32 sums. It sums 64 columns in f16, and adds that
// to f32. Activations are scaled to at most 16, so no weights up to 63 can overflow. `gemm_wgmma` is for Hopper.
//
// module gemm_wide_F16: TYPE=F16
// module gemm_wide_BF16: TYPE=BF16
// module gemm_wide_Q4_0: TYPE=Q4_0
// module gemm_wide_Q5_0: TYPE=Q5_0
// module gemm_wide_Q8_0: TYPE=Q8_0
// module gemm_wide_Q3_K: TYPE=Q3_K
// module gemm_wide_Q4_K: TYPE=Q4_K
// module gemm_wide_Q5_K: TYPE=Q5_K
// module gemm_wide_Q6_K: TYPE=Q6_K
// module gemm_wide_IQ4_XS: TYPE=IQ4_XS
// module gemm_wgmma_F16: TYPE=F16 WGMMA ARCH=90a
// module gemm_wgmma_BF16: TYPE=BF16 WGMMA ARCH=90a
// module gemm_wgmma_Q4_0: TYPE=Q4_0 WGMMA ARCH=90a
// module gemm_wgmma_Q5_0: TYPE=Q5_0 WGMMA ARCH=90a
// module gemm_wgmma_Q8_0: TYPE=Q8_0 WGMMA ARCH=90a
// module gemm_wgmma_Q3_K: TYPE=Q3_K WGMMA ARCH=90a
// module gemm_wgmma_Q4_K: TYPE=Q4_K WGMMA ARCH=90a
// module gemm_wgmma_Q5_K: TYPE=Q5_K WGMMA ARCH=90a
// module gemm_wgmma_Q6_K: TYPE=Q6_K WGMMA ARCH=90a
// module gemm_wgmma_IQ4_XS: TYPE=IQ4_XS WGMMA ARCH=90a
#include "gemm.cuh"
#include "wgmma.cuh"

constexpr u32 TOKENS = 128, TILES = TOKENS / 8, HALF_BYTES = TOKENS * 128, STAGE_BYTES = 2 * HALF_BYTES;

// Whether there are the registers to load a slab's weights while the one before is multiplied.
constexpr bool LOADS_AHEAD = !TYPE::FLOAT;

using Sums = float[TILES][2][4];
using Units = TYPE[4];

#ifdef WGMMA
#define NAME gemm_wgmma
// Products still read the stage before the current one, so it is not refilled.
constexpr u32 STAGES = 4, AHEAD = 2;

INLINE void publish_copies() { fence_shared(); }

// A quarter of the slab is decoded while the tensor cores work on the one before. `load` gives a later slab's units.
template <class Load>
INLINE void multiply(Sums& sums, Units& units, const Matrix& m, u32 stage, Load load) {
    Units next;
    if (LOADS_AHEAD) {
        load(next, 1);
    } else {
        // F16 needs no decoding, so it is loaded into the very registers that the last products are reading.
        await_products<0>();
        load(units, 0);
    }
    UNROLL for (u32 quarter = 0; quarter < 4; quarter++) {
        await_products<1>();
        uint2 a[2][4];
        UNROLL for (u32 i = 0; i < 8; i++) a[i / 4][i % 4] = four_halves(units[i % 4], m, 2 * quarter + i / 4);
        UNROLL for (u32 i = 0; i < 8; i++) pin(a[i / 4][i % 4]);
        fence_registers();
        UNROLL for (u32 j = 0; j < 2; j++) {
            u64 b = describe(stage) + (quarter / 2 * HALF_BYTES + quarter % 2 * 64 + 32 * j) / 16;
            UNROLL for (u32 i = 0; i < 2; i++) start_product(sums, i, a[j][2 * i], a[j][2 * i + 1], b);
        }
        commit_products();
    }
    UNROLL for (u32 i = 0; i < 4 && LOADS_AHEAD; i++) units[i] = next[i];
}

INLINE void settle(Sums& sums) {
    await_products<0>();
    UNROLL for (u32 i = 0; i < 8 * TILES; i++) pin(sums[i / 8][i / 4 % 2][i % 4]);
}
#else
#define NAME gemm_wide
constexpr u32 STAGES = 2, AHEAD = 1;

INLINE void publish_copies() {}

template <class Load>
INLINE void multiply(Sums& sums, Units& units, const Matrix& m, u32 stage, Load load) {
    u32 lane = lane_id(), own = stage + lane % 8 * 128 + (lane / 8 ^ lane % 8) * 16;
    // Unrolled, the assembler would overlap the halves further than there are registers for.
    ROLLED for (u32 half = 0; half < 2; half++) {
        uint2 a[4][4];
        auto decode = [&](u32 first) {
            UNROLL for (u32 i = 0; i < 16; i++) a[i / 4][i % 4] = four_halves(units[i / 4], m, first + i % 4);
        };
        // The assembler does not know its value in each branch, and so keeps no addresses in registers throughout.
        u32 ahead = half;
        asm volatile("" : "+r"(ahead));
        if (half == 0) {
            if (!LOADS_AHEAD) load(units, ahead);
            decode(0);
        } else {
            decode(4);
            if (LOADS_AHEAD) load(units, ahead);
        }
        UNROLL for (u32 tile = 0; tile < TILES; tile++) {
            u32 offset = half * HALF_BYTES + tile * 1024;
            uint4 b[2] = {load_matrices(own + offset), load_matrices((own ^ 64) + offset)};
            UNROLL for (u32 i = 0; i < 2; i++) mma_through_f16(sums[tile][i], a[2 * i], a[2 * i + 1], b);
        }
    }
}

INLINE void settle(Sums&) {}
#endif

// A warp's sums pass through its own part of `shared`, 16 tokens at a time, so that a lane writes one column.
INLINE void write_out(const Sums& sums, float* shared, const Matrix& m, const Batch& batch, const Output& o, u32 first_group) {
    u32 lane = lane_id(), columns = 32 >> m.paired, index = first_group / 4 * columns + lane;
    bool real = lane < columns && index < m.outputs;
    Column column(m, 0, real ? index : 0);
    u32 first = blockIdx.x * TOKENS, count = min(TOKENS, batch.tokens - first);
    ROLLED for (u32 done = 0; done < count; done += 8) {
        if (done % 16 == 0) __syncwarp();
        UNROLL for (u32 tile = 0; tile < TILES; tile += 2)
            if (done == 8 * tile) Gemm<TYPE>::spread(reinterpret_cast<const float (&)[2][2][4]>(sums[tile]), shared);
        __syncwarp();
        if (!real) continue;
        Prior priors[8];
        float factors[8];
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32 token = first + min(done + i, count - 1);
            priors[i] = column.prior(m, o, token);
            factors[i] = __ldg(batch.factors + token);
        }
        UNROLL for (u32 i = 0; i < 8; i++) {
            const float* sum = shared + (done % 16 + i) * TILE_STRIDE + column.row % 32;
            if (done + i >= count) break;
            column.write(m, o, first + done + i, priors[i], factors[i] * sum[0], factors[i] * sum[8 * m.paired]);
        }
    }
}

KERNEL(256) NAME(Matrix m, Batch batch, Output o) {
    u32 base = shared_address(dynamic_shared), stages = (base + 1023) & ~1023;
    u32 block_groups = blockDim.x / 8, first_group = blockIdx.y * block_groups + 4 * warp_id(), stride = gridDim.y * block_groups;

    // A thread copies the same piece of several tokens. Tokens beyond the end keep what was there, and are not written.
    u32 fetched = 0, fetched_step = 0;
    auto fetch = [&] {
        u32 piece = threadIdx.x % 16, own = threadIdx.x / 16, first = blockIdx.x * TOKENS;
        u32 stage = stages + fetched++ % STAGES * STAGE_BYTES, end = stage + min(TOKENS, batch.tokens - first) * 128;
        u32 within = piece / 8 * HALF_BYTES + (piece ^ own) % 8 * 16;
        const uint4* from = batch.x + (((first + own) * m.steps + fetched_step) * 16 + piece);
        _Pragma("unroll 4") for (u32 to = stage + own * 128; to < end; to += blockDim.x * 8, from += blockDim.x * m.steps)
            copy_async(to + within, from);
        commit_copies();
        if (++fetched_step == m.steps) fetched_step = 0;
    };
    // Groups beyond the matrix repeat its last.
    auto load = [&](Units& units, u32 group, u32 step) {
        TYPE::Source source(m, lane_anew());
        UNROLL for (u32 i = 0; i < 4; i++) units[i].load(source, m.slab(0, min(group + i, m.groups - 1), step));
    };
    Units units;
    if (LOADS_AHEAD) load(units, first_group, 0);
    ROLLED for (u32 i = 0; i < AHEAD; i++) fetch();

    ROLLED for (; first_group - 4 * warp_id() < m.groups; first_group += stride) {
        Sums sums = {};
        settle(sums);
        ROLLED for (u32 step = 0; step < m.steps; step++) {
            await_copies<AHEAD - 1>();
            publish_copies();
            __syncthreads();
            u32 stage = stages + (fetched - AHEAD) % STAGES * STAGE_BYTES;
            fetch();
            // The assembler puts loads off for want of registers, so they should find their weights in the L2 cache.
            u32 later = m.slab(0, min(first_group + lane_anew() / 8, m.groups - 1), min(step + 2, m.steps - 1));
            prefetch(m.slabs + u64(later) * (32 * TYPE::BYTES), 32 * TYPE::BYTES, lane_id() % 8, 8);
            multiply(sums, units, m, stage, [&](Units& next, u32 ahead) {
                bool is_last = step + ahead == m.steps;
                load(next, is_last ? first_group + stride : first_group, is_last ? 0 : step + ahead);
            });
        }
        settle(sums);
        float* spare = reinterpret_cast<float*>(dynamic_shared) + (stages - base + STAGES * STAGE_BYTES) / 4;
        write_out(sums, spare + warp_id() * 16 * TILE_STRIDE, m, batch, o, first_group);
    }
    await_copies<0>();
}
