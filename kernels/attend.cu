// Causal attention over paged keys and values, with an online softmax, on tensor cores.
//
// A query is one head of one row. The queries of a tile that share a KV head are numbered by row, then head, and a warp
// takes 16 of them, so K and V are read once for all of them. A block has one warp for a short span and four for a long
// one, and walks the pages that its queries see, one at a time through a two-stage cp.async pipeline. With several splits,
// each takes a run of those pages, and `merge` joins their partial results in order. How many splits a tile uses
// follows from its own cells. Tiles of one row go to attend_decode.cu instead, where it has their head size.
//
// Long spans are bound by shared memory. Heads are padded with zeros to DIM. A block produces
// COLUMNS of the output; where that is less than DIM, several blocks share a head, for want of registers.
//
// module attend_64: DIM=64 COLUMNS=64
// module attend_128: DIM=128 COLUMNS=128
// module attend_256: DIM=256 COLUMNS=128
// module attend_512: DIM=512 COLUMNS=128
// module attend_576: DIM=576 COLUMNS=64
#include "attend.cuh"

// Partial results are [tile][row][head][split].
INLINE float* partial_of(const Attention& a, u32 tile, u32 row, u32 head, u32 split) {
    return a.partials + u64(((tile * a.tile_rows + row) * a.heads + head) * a.splits + split) * (a.dim + 2);
}

// A split has at least `least_pages`.
INLINE u32 splits_of(const Attention& a, const Tile& tile, u32 least_pages) {
    u32 pages = (tile.first_cell + tile.rows - 1) / PAGE_CELLS + 1 - a.first_visible(tile.first_cell) / PAGE_CELLS;
    return max(min(pages / least_pages, a.splits), 1);
}

// Rows of K and V in shared memory, in 16-byte pieces. An odd length keeps ldmatrix's eight rows in different banks.
constexpr u32 K_STRIDE = DIM / 8 + 1, V_STRIDE = COLUMNS / 8 + 1, STAGE_PIECES = PAGE_CELLS * (K_STRIDE + V_STRIDE);

// Brings WIDTH columns from `first` of one head's page into shared memory as f16. Cells outside `seen` may hold NaN,
// which even a weight of zero would spread, so they become zeros.
template <u32 WIDTH>
INLINE void fetch(uint4* to, const u8* page, u32 kind, u32 dim, u32 first, int2 seen) {
    constexpr u32 PIECES = WIDTH / 8;
    auto is_real = [&](u32 cell, u32 column) { return int(cell) >= seen.x && int(cell) <= seen.y && column < dim; };
    if (kind == CELL_F16) {
        _Pragma("unroll 4") for (u32 at = threadIdx.x; at < PAGE_CELLS * PIECES; at += blockDim.x) {
            u32 cell = at / PIECES, column = first + at % PIECES * 8;
            bool real = is_real(cell, column);
            copy_async(shared_address(to) + 16 * (at + cell), page + (real ? 2 * (cell * dim + column) : 0), real);
        }
        return;
    }
    if (kind == CELL_BF16) {
        _Pragma("unroll 2") for (u32 at = threadIdx.x; at < PAGE_CELLS * PIECES; at += blockDim.x) {
            u32 cell = at / PIECES, column = first + at % PIECES * 8;
            const uint4* from = reinterpret_cast<const uint4*>(page + 2 * (cell * dim + column));
            to[at + cell] = from_bf16(is_real(cell, column) ? __ldg(from) : uint4{});
        }
        return;
    }
    constexpr u32 AHEAD = WIDTH == 64 || DIM > 256 ? 4 : 8;
    ROLLED for (u32 base = threadIdx.x; base < PAGE_CELLS * PIECES; base += AHEAD * blockDim.x) {
        uint2 codes[AHEAD] = {};
        u32 scales[AHEAD] = {};
        UNROLL for (u32 i = 0; i < AHEAD; i++) {
            u32 at = base + i * blockDim.x, cell = at / PIECES, column = first + at % PIECES * 8;
            if (!is_real(cell, column)) continue;
            codes[i] = __ldg(reinterpret_cast<const uint2*>(page + code_place(kind, cell * dim + column)));
            scales[i] = __ldg(reinterpret_cast<const u16*>(page + code_bytes(kind, PAGE_CELLS * dim)) + (cell * dim + column) / 32);
        }
        UNROLL for (u32 i = 0; i < AHEAD; i++) {
            u32 at = base + i * blockDim.x;
            if (at < PAGE_CELLS * PIECES) to[at + at / PIECES] = expand(kind, codes[i], scales[i], 8 * at);
        }
    }
}

// Block x is (tile, run of queries), y is (KV head, run of columns) and z is the split. In a bidirectional span, a row
// sees at most `reach` cells after its own.
KERNEL(128) attend(Attention a, Cells keys, Cells values, u32 reach, u32 least_pages) {
    u32 lane = lane_id(), g = lane / 4, t = lane % 4;
    // Later rows see more cells, so they start first.
    u32 queries = blockDim.x / 2, runs = (a.tile_rows * a.ratio + queries - 1) / queries, x = gridDim.x - 1 - blockIdx.x;
    u32 tile_index = x / runs, first_query = x % runs * queries;
    u32 kv_head = blockIdx.y / (DIM / COLUMNS), first_column = blockIdx.y % (DIM / COLUMNS) * COLUMNS;
    Tile tile = a.tiles[tile_index];
    u32 end_query = min(first_query + queries, tile.rows * a.ratio), splits = splits_of(a, tile, least_pages);
    if (first_query >= end_query || first_column >= a.dim || blockIdx.z >= splits) return;

    auto last_visible = [&](u32 cell) { return max(cell, min(tile.common_cell, cell + reach)); };
    u32 low_cell = a.first_visible(tile.first_cell + first_query / a.ratio);
    u32 high_cell = last_visible(tile.first_cell + (end_query - 1) / a.ratio);
    u32 common_first = a.first_visible(tile.first_cell + (end_query - 1) / a.ratio);
    u32 common_end = last_visible(tile.first_cell + first_query / a.ratio) + 1;
    u32 pages = high_cell / PAGE_CELLS + 1 - low_cell / PAGE_CELLS;
    auto start_of = [&](u32 split) { return low_cell / PAGE_CELLS + split * pages / splits; };
    u32 begin = start_of(blockIdx.z), end = start_of(blockIdx.z + 1), table = __ldg(a.words + tile.tables + a.group);
    auto page_id = [&](u32 page) { return page < end ? __ldg(a.words + (table + page)) : 0; };
    auto fetch_page = [&](u32 page, u32 id) {
        uint4* stage = dynamic_shared + page % 2 * STAGE_PIECES;
        int2 seen = {int(low_cell - page * PAGE_CELLS), min(int(high_cell - page * PAGE_CELLS), int(PAGE_CELLS) - 1)};
        if (page < end) {
            fetch<DIM>(stage, keys.head(id, kv_head), keys.kind, a.dim, 0, seen);
            fetch<COLUMNS>(stage + PAGE_CELLS * K_STRIDE, values.head(id, kv_head), values.kind, a.dim, first_column, seen);
        }
        commit_copies();
    };
    u32 next_id = page_id(begin);

    // This lane has part of two queries, g and g + 8 of its warp's. Those beyond the end repeat the last.
    u32 warp_query = first_query + 16 * warp_id(), cells[2];
    uint2 q[DIM / 16][2];
    UNROLL for (u32 h = 0; h < 2; h++) {
        u32 query = min(warp_query + g + 8 * h, end_query - 1), row = query / a.ratio;
        const float* from = a.q.row(tile.first_row + row) + (kv_head * a.ratio + query % a.ratio) * a.dim + 2 * t;
        auto pair = [&](u32 column) { return to_halves(__ldg(from + column), __ldg(from + column + 1)); };
        cells[h] = tile.first_cell + row;
        UNROLL for (u32 k = 0; k < DIM / 16; k++) q[k][h] = 16 * k < a.dim ? uint2{pair(16 * k), pair(16 * k + 8)} : uint2{};
    }

    float sums[COLUMNS / 8][4] = {}, most[2] = {LOWEST, LOWEST}, total[2] = {};
    // Each turn starts the copy of one page and works on the one before.
    ROLLED for (u32 coming = begin; coming <= end; coming++) {
        fetch_page(coming, next_id);
        next_id = page_id(coming + 1);
        if (coming == begin) continue;
        await_copies<1>();
        __syncthreads();
        u32 page = coming - 1, stage = shared_address(dynamic_shared + page % 2 * STAGE_PIECES);
        if (warp_query < end_query) {
            float scores[4][4] = {};
            u32 k_row = stage + 16 * ((lane % 8 + lane / 16 * 8) * K_STRIDE + lane / 8 % 2);
            UNROLL for (u32 k = 0; k < DIM / 16; k++) {
                UNROLL for (u32 n = 0; n < 2; n++) {
                    uint4 b = load_matrices(k_row + 16 * (16 * n * K_STRIDE + 2 * k));
                    mma_f16(scores[2 * n], q[k][0], q[k][1], {b.x, b.y});
                    mma_f16(scores[2 * n + 1], q[k][0], q[k][1], {b.z, b.w});
                }
            }
            if (a.cap != 0.0f) {
                UNROLL for (u32 i = 0; i < 16; i++) scores[i / 4][i % 4] = soft_cap(a.scale * scores[i / 4][i % 4], a.cap);
            }
            float to_base_2 = a.cap != 0.0f ? LOG2_E : a.scale * LOG2_E;
            UNROLL for (u32 i = 0; i < 16; i++) scores[i / 4][i % 4] *= to_base_2;
            // Most pages lie wholly in every query's sight. The widest heads have no registers to spare for knowing which.
            if (DIM > 256 || page * PAGE_CELLS < common_first || (page + 1) * PAGE_CELLS > common_end) {
                UNROLL for (u32 i = 0; i < 16; i++) {
                    // Unsigned, so that a later cell is as far away as one behind the window.
                    u32 own = cells[i / 2 % 2], last = last_visible(own);
                    u32 distance = last - (page * PAGE_CELLS + i / 4 * 8 + 2 * t + i % 2);
                    if (distance >= a.window + last - own) scores[i / 4][i % 4] = -infinity();
                }
            }

            float highest[2] = {most[0], most[1]};
            UNROLL for (u32 i = 0; i < 16; i++) highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], scores[i / 4][i % 4]);
            // The sums are rescaled only when a weight would pass 2^HEADROOM, which after the first pages is seldom.
            if (__ballot_sync(ALL_LANES, highest[0] > most[0] + HEADROOM || highest[1] > most[1] + HEADROOM)) {
                UNROLL for (u32 h = 0; h < 2; h++) {
                    float before = most[h], fade = fast_exp2(before - (most[h] = warp_max<4>(highest[h])));
                    total[h] *= fade;
                    UNROLL for (u32 n = 0; n < COLUMNS / 8; n++) sums[n][2 * h] *= fade, sums[n][2 * h + 1] *= fade;
                }
            }
            uint2 weights[2][2];
            UNROLL for (u32 h = 0; h < 2; h++) {
                float s[8];
                UNROLL for (u32 i = 0; i < 8; i++) total[h] += s[i] = fast_exp2(scores[i / 2][2 * h + i % 2] - most[h]);
                UNROLL for (u32 k = 0; k < 2; k++)
                    weights[k][h] = {to_halves(s[4 * k], s[4 * k + 1]), to_halves(s[4 * k + 2], s[4 * k + 3])};
            }

            u32 v_row = stage + 16 * (PAGE_CELLS * K_STRIDE + lane % 16 * V_STRIDE + lane / 16);
            UNROLL for (u32 k = 0; k < 2; k++) {
                UNROLL for (u32 n = 0; n < COLUMNS / 16; n++) {
                    uint4 b = load_matrices_transposed(v_row + 16 * (16 * k * V_STRIDE + 2 * n));
                    mma_f16(sums[2 * n], weights[k][0], weights[k][1], {b.x, b.y});
                    mma_f16(sums[2 * n + 1], weights[k][0], weights[k][1], {b.z, b.w});
                }
            }
        }
        __syncthreads();
    }

    // The results pass through shared memory, so that each query's are written by one loop in whole sectors.
    constexpr u32 STRIDE = COLUMNS + 8;
    float* results = reinterpret_cast<float*>(dynamic_shared) + 16 * warp_id() * STRIDE;
    UNROLL for (u32 h = 0; h < 2; h++) {
        float2* own = reinterpret_cast<float2*>(results + (g + 8 * h) * STRIDE) + t;
        UNROLL for (u32 n = 0; n < COLUMNS / 8; n++) own[4 * n] = {sums[n][2 * h], sums[n][2 * h + 1]};
        own[COLUMNS / 2] = {most[h], warp_sum<4>(total[h])};
    }
    __syncwarp();
    ROLLED for (u32 query = warp_query; query < min(warp_query + 16, end_query); query++, results += STRIDE) {
        u32 row = query / a.ratio, head = kv_head * a.ratio + query % a.ratio;
        float* partial = partial_of(a, tile_index, row, head, blockIdx.z);
        float factor = a.normaliser(head, results[COLUMNS], results[COLUMNS + 1]);
        UNROLL for (u32 i = 0; i < COLUMNS; i += 32) {
            u32 column = first_column + i + lane;
            if (column >= a.dim) break;
            if (a.splits > 1) partial[column] = results[i + lane];
            else a.write(tile.first_row + row, head, column, factor * results[i + lane]);
        }
        if (a.splits > 1 && first_column == 0 && lane < 2) partial[a.dim + lane] = results[COLUMNS + lane];
    }
}

// Block x is (tile, row), y is the head and z is a run of 32 columns. Its warps take the splits in turns.
KERNEL(256) merge(Attention a, u32 least_pages) {
    __shared__ float by_warp[8][32];
    u32 tile_index = blockIdx.x / a.tile_rows, row = blockIdx.x % a.tile_rows, head = blockIdx.y;
    u32 lane = lane_id(), warps = blockDim.x / 32, column = min(32 * blockIdx.z + lane, a.dim - 1), stride = a.dim + 2;
    if (row >= a.tiles[tile_index].rows) return;
    const float* partials = partial_of(a, tile_index, row, head, 0);
    u32 splits = splits_of(a, a.tiles[tile_index], least_pages);

    float most = LOWEST, total = 0.0f, sum = 0.0f;
    for (u32 split = lane; split < splits; split += 32) most = fmaxf(most, __ldg(partials + split * stride + a.dim));
    most = warp_max(most);
    auto weighted = [&](u32 split, u32 at) {
        return fast_exp2(__ldg(partials + split * stride + a.dim) - most) * __ldg(partials + split * stride + at);
    };
    for (u32 split = lane; split < splits; split += 32) total += weighted(split, a.dim + 1);
    for (u32 split = warp_id(); split < splits; split += warps) sum += weighted(split, column);
    by_warp[warp_id()][lane] = sum;
    total = warp_sum(total);
    __syncthreads();
    if (warp_id() > 0 || 32 * blockIdx.z + lane >= a.dim) return;
    ROLLED for (u32 warp = 1; warp < warps; warp++) sum += by_warp[warp][lane];
    a.write(a.tiles[tile_index].first_row + row, head, column, a.normaliser(head, most, total) * sum);
}
