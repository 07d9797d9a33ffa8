// softmax(scale * q K^T) V over the cells that a row lists, as `Sparse` in src/program says. It reads no others, and is
// bound by the latency of gathering them.
//
// Rows list different cells, so only heads share a read: block x takes a row, y up to 16 heads of one KV head, and z a
// split of the list. It brings 32 cells at a time to shared memory as f16. A warp scores 8 of them, and then adds up
// every fourth run of 8 columns of V. With several splits, `merge_sparse` joins their results.
#include "attend.cuh"
#include "sparse.cuh"

constexpr u32 WARPS = 4, QUERIES = 16, CELLS = 32, MAX_DIM = 576;

struct Listing {
    StepRows step;
    View chosen;
    // Without cells, a block's own are read. Its `block` holds either way.
    Entries entries;
};

// Eight values of a cell as f16, from `column`. `head` is its head's part of its page.
INLINE uint4 eight_of(const u8* head, u32 kind, u32 cell, u32 dim, u32 column) {
    u32 at = cell * dim + column;
    if (!has_scales(kind)) {
        uint4 eight = __ldg(reinterpret_cast<const uint4*>(head + 2 * at));
        return kind == CELL_F16 ? eight : from_bf16(eight);
    }
    auto scales = reinterpret_cast<const u16*>(head + code_bytes(kind, PAGE_CELLS * dim));
    return expand(kind, __ldg(reinterpret_cast<const uint2*>(head + code_place(kind, at))), __ldg(scales + at / 32), column);
}

INLINE float* partial_of(const Attention& a, u32 row, u32 head, u32 split) {
    return a.partials + u64((row * a.heads + head) * a.splits + split) * (a.dim + 2);
}

KERNEL(32 * WARPS) attend_sparse(Attention a, Cells keys, Cells values, Listing list) {
    __shared__ __align__(8) float scores[QUERIES][CELLS + 8];
    u32 row = blockIdx.x, lane = lane_id(), warp = warp_id(), g = lane / 4, t = lane % 4;
    u32 runs = (a.ratio + QUERIES - 1) / QUERIES, kv_head = blockIdx.y / runs, skipped = blockIdx.y % runs * QUERIES;
    u32 first_head = kv_head * a.ratio + skipped, queries = min(QUERIES, a.ratio - skipped);
    // Rows of 16 bytes more than the values keep ldmatrix free of bank conflicts.
    u32 eights = a.dim / 8, stride = eights + 1;
    bool latent = keys.first == values.first;
    uint4 *q = dynamic_shared, *k = q + QUERIES * stride, *v = latent ? k : k + CELLS * stride;
    ROLLED for (u32 at = threadIdx.x; at < QUERIES * a.dim / 2; at += blockDim.x) {
        u32 query = 2 * at / a.dim, column = 2 * at % a.dim, from = (first_head + min(query, queries - 1)) * a.dim + column;
        reinterpret_cast<u32*>(q + query * stride)[column / 2] = to_halves(a.q.read(row, from), a.q.read(row, from + 1));
    }

    bool compressed = list.entries.cells.first;
    u32 own = list.step.cell(row), block = list.entries.block, complete = (own + 1) / block, per_block = compressed ? 1 : block;
    u32 far = (list.chosen.data ? min(complete, list.chosen.width) : complete) * per_block;
    u32 nearest = compressed ? a.first_visible(own) : complete * block, count = far + own + 1 - nearest;
    u32 share = (count + a.splits * CELLS - 1) / (a.splits * CELLS) * CELLS, end = min(count, (blockIdx.z + 1) * share);

    // Each is for queries g and g + 8. Element e of `sums[n]` is column 8 (4 n + warp) + 2 t + e % 2.
    float most[2] = {LOWEST, LOWEST}, total[2] = {}, sums[MAX_DIM / 8 / WARPS][4] = {};
    ROLLED for (u32 first = blockIdx.z * share; first < end; first += CELLS) {
        // Four threads take a cell. Places beyond the end repeat the last, and get no weight.
        u32 slot = threadIdx.x / 4, place = min(first + slot, end - 1), cell = nearest + place - far;
        if (place < far) {
            u32 index = place / per_block;
            if (list.chosen.data) index = min(u32(fmaxf(list.chosen.read(row, index), 0.0f)), complete - 1);
            cell = compressed ? index : index * block + place % block;
        }
        auto fetch = [&](uint4* to, const Cells& cells) {
            bool is_entry = compressed && place < far;
            const u8* head = is_entry ? reinterpret_cast<const u8*>(list.entries.of_block(list.step, row, cell, a.dim))
                                      : cells.head(list.step.page(row, a.group, cell), kv_head);
            u32 kind = is_entry ? CELL_F16 : cells.kind, within = is_entry ? 0 : cell % PAGE_CELLS;
            if (kind == CELL_F16) {
                _Pragma("unroll 4") for (u32 i = t; i < eights; i += 4)
                    copy_async(shared_address(to + slot * stride + i), head + 2 * within * a.dim + 16 * i);
                return;
            }
            ROLLED for (u32 i = t; i < eights; i += 4) to[slot * stride + i] = eight_of(head, kind, within, a.dim, 8 * i);
        };
        fetch(k, keys);
        if (!latent) fetch(v, values);
        commit_copies();
        await_copies<0>();
        __syncthreads();

        float products[4] = {};
        _Pragma("unroll 4") for (u32 i = 0; i < eights; i += 2) {
            uint4 some = load_matrices(shared_address(q + lane % 16 * stride + i + lane / 16));
            auto key = reinterpret_cast<const u32*>(k + (8 * warp + g) * stride + i);
            mma_f16(products, {some.x, some.z}, {some.y, some.w}, {key[t], key[4 + t]});
        }
        UNROLL for (u32 e = 0; e < 4; e++) {
            u32 scored = 8 * warp + 2 * t + e % 2;
            scores[g + e / 2 * 8][scored] = first + scored < end ? products[e] * a.scale * LOG2_E : LOWEST;
        }
        __syncthreads();

        // Every warp finds all the weights, as fragments.
        u32 weights[2][4];
        float fade[2];
        UNROLL for (u32 h = 0; h < 2; h++) {
            float2 pairs[4];
            float best = most[h];
            UNROLL for (u32 i = 0; i < 4; i++) {
                pairs[i] = *reinterpret_cast<float2*>(&scores[g + 8 * h][8 * i + 2 * t]);
                best = larger(best, larger(pairs[i].x, pairs[i].y));
            }
            best = warp_max<4>(best);
            fade[h] = fast_exp2(most[h] - best);
            most[h] = best;
            total[h] *= fade[h];
            UNROLL for (u32 i = 0; i < 4; i++) {
                weights[h][i] = to_halves(fast_exp2(pairs[i].x - best), fast_exp2(pairs[i].y - best));
                total[h] += from_half(weights[h][i]) + from_half(weights[h][i] >> 16);
            }
        }
        UNROLL for (u32 n = 0; n < MAX_DIM / 8 / WARPS; n++) {
            if (WARPS * n + warp >= eights) break;
            uint4 some = load_matrices_transposed(shared_address(v + lane * stride + WARPS * n + warp));
            UNROLL for (u32 e = 0; e < 4; e++) sums[n][e] *= fade[e / 2];
            mma_f16(sums[n], {weights[0][0], weights[0][1]}, {weights[1][0], weights[1][1]}, {some.x, some.y});
            mma_f16(sums[n], {weights[0][2], weights[0][3]}, {weights[1][2], weights[1][3]}, {some.z, some.w});
        }
        __syncthreads();
    }

    // The sums leave through shared memory, so that the code which writes them is there once and its stores are whole lines.
    __syncthreads();
    auto results = reinterpret_cast<float2*>(dynamic_shared);
    UNROLL for (u32 h = 0; h < 2; h++) {
        UNROLL for (u32 n = 0; n < MAX_DIM / 8 / WARPS; n++) {
            if (WARPS * n + warp < eights) results[(g + 8 * h) * 4 * stride + 4 * (WARPS * n + warp) + t] = {sums[n][2 * h], sums[n][2 * h + 1]};
        }
        float all = warp_sum<4>(total[h]);
        if (warp == 0 && t == 0) results[(g + 8 * h) * 4 * stride + a.dim / 2] = {most[h], all};
    }
    __syncthreads();
    ROLLED for (u32 query = warp; query < queries; query += WARPS) {
        auto result = reinterpret_cast<const float*>(results + query * 4 * stride);
        u32 head = first_head + query;
        if (a.splits > 1) {
            ROLLED for (u32 i = lane; i < a.dim + 2; i += 32) partial_of(a, row, head, blockIdx.z)[i] = result[i];
            continue;
        }
        float factor = a.normaliser(head, result[a.dim], result[a.dim + 1]);
        ROLLED for (u32 i = lane; i < a.dim; i += 32) a.write(row, head, i, factor * result[i]);
    }
}

// Block x takes a row and y a head, and a thread one column.
KERNEL(MAX_DIM) merge_sparse(Attention a) {
    u32 row = blockIdx.x, head = blockIdx.y, column = threadIdx.x;
    if (column >= a.dim) return;
    float most = LOWEST, total = 0.0f, sum = 0.0f;
    _Pragma("unroll 4") for (u32 split = 0; split < a.splits; split++) most = larger(most, partial_of(a, row, head, split)[a.dim]);
    _Pragma("unroll 4") for (u32 split = 0; split < a.splits; split++) {
        const float* partial = partial_of(a, row, head, split);
        float weight = fast_exp2(partial[a.dim] - most);
        total += weight * partial[a.dim + 1];
        sum += weight * partial[column];
    }
    a.write(row, head, column, sum * a.normaliser(head, most, total));
}
