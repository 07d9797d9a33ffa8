// Many rows of activations times a matrix, on tensor cores. `prepare` in rows.cu has normalised the rows, scaled them
// into f16's range and ordered them so that lane t finds the activations for its unit 16 bytes at a time.
//
// A warp takes 32 weight rows. They go straight from global memory to registers, are turned into f16 there, and are
// the A operand; tokens are the columns of B. Sums are f32.
//
// `skinny` serves up to 16 tokens a block and is bound by reading the weights, so its warps divide the columns among
// them. `gemm` serves 64 and is bound by the tensor cores and by shared memory: its warps take different rows, and
// share activations that arrive through a three-stage cp.async pipeline.
#pragma once
#include "mma.cuh"
#include "product.cuh"

// Tokens that chose the same expert. A bundle that is not needed has a count of 0.
struct Bundle {
    u32 expert, first, count;
};

struct Batch {
    const uint4* x;
    // What each row's sums are to be multiplied by.
    const float* factors;
    // With experts, `order` lists the choices by expert, and choice i reads row i / share.
    const Bundle* bundles;
    const u32* order;
    u32 tokens, share;

    INLINE Bundle bundle(u32 size) const {
        return bundles ? bundles[blockIdx.x] : Bundle{0, blockIdx.x * size, min(size, tokens - blockIdx.x * size)};
    }

    // Beyond the bundle's end, its last token again.
    INLINE u32 token(const Bundle& bundle, u32 index) const {
        u32 at = bundle.first + min(index, bundle.count - 1);
        return order ? __ldg(order + at) : at;
    }
};

// A warp's sums go to shared memory as [token][TILE_STRIDE], a stride at which its writes meet in no bank.
constexpr u32 TILE_STRIDE = 36;

template <class Unit>
struct Gemm {
    // A warp's four groups of rows. Those beyond the matrix repeat its last.
    struct Rows {
        typename Unit::Source source;
        u32 first_slabs[4];

        INLINE Rows(const Matrix& m, u32 expert, u32 first_group) : source(m, lane_id()) {
            UNROLL for (u32 i = 0; i < 4; i++) first_slabs[i] = m.slab(expert, min(first_group + i, m.groups - 1), 0);
        }

        INLINE void load(Unit (&units)[4], u32 step) const {
            UNROLL for (u32 i = 0; i < 4; i++) units[i].load(source, first_slabs[i] + step);
        }
    };

    // One slab's columns, for the first USED tiles of 8 tokens. It has no branch, so that the assembler can lay one
    // piece's decoding and loads under the products of the piece before.
    template <u32 USED, u32 TILES, class Read>
    static INLINE void multiply(float (&sums)[TILES][2][4], const Unit (&units)[4], const Matrix& m, Read read) {
        UNROLL for (u32 piece = 0; piece < 4; piece++) {
            uint2 a[2][4];
            UNROLL for (u32 i = 0; i < 8; i++) a[i / 4][i % 4] = four_halves(units[i % 4], m, 2 * piece + i / 4);
            UNROLL for (u32 tile = 0; tile < USED; tile++) {
                uint4 b = read(tile, piece);
                UNROLL for (u32 i = 0; i < 2; i++) mma_f16(sums[tile][i], a[0][2 * i], a[0][2 * i + 1], {b.x, b.y});
                UNROLL for (u32 i = 0; i < 2; i++) mma_f16(sums[tile][i], a[1][2 * i], a[1][2 * i + 1], {b.z, b.w});
            }
        }
    }

    template <u32 TILES>
    static INLINE void spread(const float (&sums)[TILES][2][4], float* shared) {
        float* own = shared + lane_id() % 4 * 2 * TILE_STRIDE + lane_id() / 4;
        UNROLL for (u32 tile = 0; tile < TILES; tile++)
            UNROLL for (u32 i = 0; i < 8; i++) own[(8 * tile + i % 2) * TILE_STRIDE + i / 2 * 8] = sums[tile][i / 4][i % 4];
    }

    // F32 weights keep full precision, without tensor cores. Their activations are prepared as f32.
    static INLINE void skinny_exact(const Matrix& m, const Batch& batch, const Bundle& bundle, float* shared) {
        u32 lane = lane_id();
        ROLLED for (u32 token = 0; token < bundle.count; token++) shared[token * TILE_STRIDE + lane] = 0.0f;
        __syncwarp();
        u32 own_row = batch.token(bundle, lane) / batch.share, groups = min(4u, m.groups - 4 * blockIdx.y);
        ROLLED for (u32 item = warp_id(); item < groups * m.steps; item += blockDim.x / 32) {
            u32 group = item % groups, step = item / groups;
            Unit unit;
            unit.load({m, lane}, m.slab(bundle.expert, 4 * blockIdx.y + group, step));
            ROLLED for (u32 token = 0; token < bundle.count; token++) {
                u64 row = __shfl_sync(ALL_LANES, own_row, token);
                auto x = reinterpret_cast<const float4*>(batch.x) + (row * m.steps + step) * 32 + lane % 4;
                float sum = 0.0f;
                UNROLL for (u32 j = 0; j < 8; j++) {
                    float4 w = four_floats(unit, m, j), v = __ldg(x + 4 * j);
                    sum += w.x * v.x + w.y * v.y + w.z * v.z + w.w * v.w;
                }
                sum = warp_sum<4>(sum);
                if (lane % 4 == 0) shared[token * TILE_STRIDE + 8 * group + lane / 4] += sum;
            }
        }
    }

    template <u32 USED>
    static INLINE void skinny_steps(float (&sums)[2][2][4], const Rows& rows, const Matrix& m, const uint4* (&x)[2]) {
        ROLLED for (u32 step = warp_id(); step < m.steps; step += blockDim.x / 32) {
            Unit units[4];
            rows.load(units, step);
            // The first tile's activations travel with the weights, not after them.
            uint4 early[4];
            UNROLL for (u32 piece = 0; piece < 4; piece++) early[piece] = __ldg(x[0] + 16 * step + 4 * piece);
            multiply<USED>(sums, units, m, [&](u32 tile, u32 piece) {
                return tile == 0 ? early[piece] : __ldg(x[1] + 16 * step + 4 * piece);
            });
        }
    }

    static INLINE void skinny(const Matrix& m, const Batch& batch, const Output& o, const Ahead& ahead) {
        constexpr u32 TOKENS = 16, WARP_FLOATS = TOKENS * TILE_STRIDE;
        Bundle bundle = batch.bundle(TOKENS);
        if (bundle.count == 0) return;
        u32 lane = lane_id(), warps = blockDim.x / 32;
        float* shared = reinterpret_cast<float*>(dynamic_shared);
        if constexpr (Unit::BYTES == F32::BYTES) {
            skinny_exact(m, batch, bundle, shared + warp_id() * WARP_FLOATS);
        } else {
            const uint4* x[2];
            UNROLL for (u32 tile = 0; tile < 2; tile++)
                x[tile] = batch.x + u64(batch.token(bundle, 8 * tile + lane / 4) / batch.share) * m.steps * 16 + lane % 4;
            Rows rows(m, bundle.expert, 4 * blockIdx.y);
            float sums[2][2][4] = {};
            if (bundle.count > 8) skinny_steps<2>(sums, rows, m, x);
            else skinny_steps<1>(sums, rows, m, x);
            spread(sums, shared + warp_id() * WARP_FLOATS);
        }
        ahead.fetch();
        __syncthreads();

        u32 columns = 32 >> m.paired, index = blockIdx.y * columns + lane;
        if (lane >= columns || index >= m.outputs) return;
        Column column(m, bundle.expert, index);
        ROLLED for (u32 at = warp_id(); at < bundle.count; at += warps) {
            u32 token = batch.token(bundle, at);
            Prior prior = column.prior(m, o, token);
            float factor = __ldg(batch.factors + token / batch.share), sum = 0.0f, up_sum = 0.0f;
            ROLLED for (u32 warp = 0; warp < warps; warp++) {
                const float* part = shared + warp * WARP_FLOATS + at * TILE_STRIDE + column.row % 32;
                sum += part[0];
                up_sum += part[8 * m.paired];
            }
            column.write(m, o, token, prior, factor * sum, factor * up_sum);
        }
    }

    static INLINE void gemm(const Matrix& m, const Batch& batch, const Output& o) {
        constexpr u32 TOKENS = 64, STAGES = 3, STAGE_PIECES = TOKENS * 16;
        __shared__ u32 tokens[TOKENS];
        __shared__ float factors[TOKENS];
        Bundle bundle = batch.bundle(TOKENS);
        if (bundle.count == 0) return;
        u32 lane = lane_id(), first_group = 4 * (blockIdx.y * (blockDim.x / 32) + warp_id());
        bool working = first_group < m.groups;
        Unit units[4];
        Rows rows(m, bundle.expert, first_group);
        rows.load(units, 0);
        if (threadIdx.x < TOKENS) {
            u32 token = tokens[threadIdx.x] = batch.token(bundle, threadIdx.x);
            factors[threadIdx.x] = __ldg(batch.factors + token / batch.share);
        }

        // A thread copies the same piece of up to 8 tokens. Odd tokens swap their pieces 4 apart, so that the two
        // tokens that a quarter of a warp reads are in different banks.
        u32 own_token = threadIdx.x / 16, token_stride = blockDim.x / 16, sources[8];
        u32 own_place = shared_address(dynamic_shared + (threadIdx.x ^ own_token % 2 * 4));
        __syncthreads();
        UNROLL for (u32 i = 0; i < 8; i++)
            sources[i] = tokens[(own_token + i * token_stride) % TOKENS] / batch.share * m.steps * 16 + threadIdx.x % 16;
        auto fetch = [&](u32 step) {
            u32 to = own_place + step % STAGES * STAGE_PIECES * 16, count = step < m.steps ? bundle.count : 0;
            UNROLL for (u32 i = 0; i < 8; i++) {
                if (own_token + i * token_stride >= count) break;
                copy_async(to + i * blockDim.x * 16, batch.x + (sources[i] + 16 * step));
            }
            commit_copies();
        };
        ROLLED for (u32 step = 0; step < STAGES - 1; step++) fetch(step);

        float sums[8][2][4] = {};
        ROLLED for (u32 step = 0; step < m.steps; step++) {
            Unit next[4];
            rows.load(next, min(step + 1, m.steps - 1));
            await_copies<STAGES - 2>();
            __syncthreads();
            fetch(step + STAGES - 1);
            const uint4* x = dynamic_shared + step % STAGES * STAGE_PIECES + lane / 4 * 16 + lane % 4;
            auto read = [&](u32 tile, u32 piece) { return (x + (piece % 2 * 4 ^ (lane & 4)))[128 * tile + piece / 2 * 8]; };
            if (working && bundle.count > TOKENS / 2) multiply<8>(sums, units, m, read);
            else if (working) multiply<4>(sums, units, m, read);
            UNROLL for (u32 i = 0; i < 4; i++) units[i] = next[i];
        }
        __syncthreads();

        float* shared = reinterpret_cast<float*>(dynamic_shared) + warp_id() * TOKENS * TILE_STRIDE;
        spread(sums, shared);
        __syncwarp();
        u32 columns = 32 >> m.paired, index = first_group / 4 * columns + lane;
        if (lane >= columns || index >= m.outputs) return;
        Column column(m, bundle.expert, index);
        ROLLED for (u32 first = 0; first < bundle.count; first += 8) {
            Prior priors[8];
            UNROLL for (u32 i = 0; i < 8; i++) priors[i] = column.prior(m, o, tokens[first + i]);
            UNROLL for (u32 i = 0; i < 8; i++) {
                u32 at = first + i;
                const float* sum = shared + at * TILE_STRIDE + column.row % 32;
                if (at >= bundle.count) break;
                column.write(m, o, tokens[at], priors[i], factors[at] * sum[0], factors[at] * sum[8 * m.paired]);
            }
        }
    }
};
