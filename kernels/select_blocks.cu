// The indexer. `score_blocks` gives each complete block of a row the sum over heads of weight * max(q . entry, 0), and
// `pick_blocks` lists the best in ascending order. The first is bound by reading the entries, or with many heads by the
// tensor cores, and the second by latency. A launch takes the rows from `first_row`, and `scores` has one for each.
#include "mma.cuh"
#include "sparse.cuh"

constexpr u32 MAX_HEADS = 64, MAX_DIM = 128, WARPS = 8, THREADS = 32 * WARPS;

// Block y takes a row, and a warp 16 entries at a time by 8 heads. Q is the sum of two f16, since rounding it would
// change which blocks are chosen.
KERNEL(THREADS) score_blocks(View scores, View q, View weights, StepRows step, Entries entries, u32 first_row, u32 heads,
                             u32 count) {
    // The gap keeps a fragment's loads free of bank conflicts.
    __shared__ __align__(8) u16 halves[2][MAX_HEADS][MAX_DIM + 16];
    __shared__ float factors[MAX_HEADS];
    u32 row = first_row + blockIdx.y, complete = (step.cell(row) + 1) / entries.block, dim = q.width / heads;
    if (complete <= count || 16 * WARPS * blockIdx.x >= complete) return;
    ROLLED for (u32 head = warp_id(); head < (heads + 7) / 8 * 8; head += WARPS) {
        ROLLED for (u32 i = lane_id(); i < dim; i += 32) {
            float value = head < heads ? q.read(row, head * dim + i) : 0.0f;
            u32 high = to_halves(value, 0.0f);
            halves[0][head][i] = high;
            halves[1][head][i] = to_halves(value - from_half(high), 0.0f);
        }
        if (lane_id() == 0) factors[head] = head < heads && weights.data ? weights.read(row, head) : 1.0f;
    }
    __syncthreads();

    u32 g = lane_id() / 4, t = lane_id() % 4;
    ROLLED for (u32 first = 16 * (WARPS * blockIdx.x + warp_id()); first < complete; first += 16 * WARPS * gridDim.x) {
        uint2 keys[2][MAX_DIM / 16];
        UNROLL for (u32 h = 0; h < 2; h++) {
            auto entry = reinterpret_cast<const uint2*>(entries.of_block(step, row, min(first + 8 * h + g, complete - 1), dim));
            UNROLL for (u32 k = 0; k < MAX_DIM / 16; k++) keys[h][k] = 16 * k < dim ? __ldg(entry + 4 * k + t) : uint2{};
        }
        float totals[2] = {};
        ROLLED for (u32 head = 0; head < heads; head += 8) {
            float products[4] = {};
            UNROLL for (u32 k = 0; k < MAX_DIM / 16; k++) {
                if (16 * k >= dim) break;
                UNROLL for (u32 part = 0; part < 2; part++)
                    mma_f16(products, keys[0][k], keys[1][k], *reinterpret_cast<uint2*>(&halves[part][head + g][16 * k + 4 * t]));
            }
            UNROLL for (u32 e = 0; e < 4; e++) totals[e / 2] += factors[head + 2 * t + e % 2] * fmaxf(products[e], 0.0f);
        }
        UNROLL for (u32 h = 0; h < 2; h++) {
            float total = warp_sum<4>(totals[h]);
            if (t == 0 && first + 8 * h + g < complete) scores.row(blockIdx.y)[first + 8 * h + g] = total;
        }
    }
}

// Block x takes a row. It finds the last score that is chosen a byte at a time, from counts of each byte's values, and
// then each thread lists the chosen blocks of one run.
KERNEL(THREADS) pick_blocks(View out, View scores, StepRows step, u32 block, u32 first_row) {
    __shared__ u32 counts[THREADS], by_warp[2][32], found[2];
    u32 row = first_row + blockIdx.x, complete = (step.cell(row) + 1) / block, own = threadIdx.x;
    if (complete <= out.width) {
        ROLLED for (u32 i = own; i < out.width; i += THREADS) out.row(row)[i] = i < complete ? float(i) : -1.0f;
        return;
    }
    // The better the score, the lower its rank.
    auto rank = [&](u32 index) { return ~ordered(scores.read(blockIdx.x, index)); };
    u32 last = 0, wanted = out.width;
    ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
        counts[own] = 0;
        __syncthreads();
        _Pragma("unroll 4") for (u32 i = own; i < complete; i += THREADS) {
            u32 leading = rank(i) >> shift;
            if (leading >> 8 == last) atomicAdd(&counts[leading & 255], 1);
        }
        __syncthreads();
        u32 better = sum_before(counts[own], by_warp[0]);
        if (better < wanted && better + counts[own] >= wanted) {
            found[0] = last << 8 | own;
            found[1] = wanted - better;
        }
        __syncthreads();
        last = found[0];
        wanted = found[1];
    }
    // Of the blocks that tie with the last, the first `wanted` are chosen.
    u32 each = (complete + THREADS - 1) / THREADS, begin = own * each, end = min(begin + each, complete), better = 0, ties = 0;
    ROLLED for (u32 i = begin; i < end; i++) {
        better += rank(i) < last;
        ties += rank(i) == last;
    }
    better = sum_before(better, by_warp[0]);
    ties = sum_before(ties, by_warp[1]);
    ROLLED for (u32 i = begin; i < end; i++) {
        if (rank(i) < last || (rank(i) == last && ties < wanted)) out.row(row)[better + min(ties, wanted)] = float(i);
        better += rank(i) < last;
        ties += rank(i) == last;
    }
}
