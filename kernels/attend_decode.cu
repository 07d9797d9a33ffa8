// RoPE, the cache write, attention and the merge of its splits in one launch, for tiles of one row each. Heads are
// exactly DIM wide; attend.cu serves the other sizes.
//
// Block x is (KV head, run of 8 of its queries), y is the row and z a split of the cells. How many splits are used
// follows from the row's own length, so the launch is the same at any depth. The last split to finish merges them all,
// in a fixed order. Each block fills those of the step's cells that it reads, so it waits for no other. Several may so
// store the same bits to one cell.
//
// Speed is bound by reading the cache. A warp takes items of 16 cells, straight from global memory into tensor-core
// fragments. It prefetches its first while it rotates, and each next one while it works. Scores are Q K^T, with a
// query in each of 8 rows; the sums are V^T P^T, so they need no registers for rows that do not exist.
//
// module attend_decode_64: DIM=64 SLICE=64 WARPS=8 RESIDENT=2
// module attend_decode_128: DIM=128 SLICE=128 WARPS=8 RESIDENT=2
// module attend_decode_256: DIM=256 SLICE=128 WARPS=4 RESIDENT=2
// module attend_decode_512: DIM=512 SLICE=128 WARPS=4 RESIDENT=2
#include "attend.cuh"
#include "rope_store.cuh"

constexpr u32 ITEM_CELLS = 16, QUERIES = 8;
// Registers hold SLICE columns of an item's K and of its V.
constexpr u32 SLICES = DIM / SLICE;
// Rows of Q in 16-byte pieces, and of partial results in floats. The gaps keep a quarter of a warp in different banks.
constexpr u32 Q_STRIDE = DIM / 8 + 4, PARTIAL_STRIDE = DIM + 4;

// A lane's part of an item: for each of CELLS cells, 8 of every STRIDE columns.
template <u32 CELLS, u32 STRIDE>
struct Pieces {
    static constexpr u32 EACH = SLICE / STRIDE;
    uint4 pieces[CELLS][EACH];

    // This launch writes a cell, so the loads must be coherent.
    template <class Cell>
    INLINE void load(const u8* page, u32 kind, u32 column, Cell cell) {
        if (!has_scales(kind)) {
            UNROLL for (u32 i = 0; i < CELLS * EACH; i++) {
                uint4& to = pieces[i / EACH][i % EACH];
                const u8* from = page + 2 * (cell(i / EACH) * DIM + column);
                asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                             : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(from + 2 * (i % EACH * STRIDE)) : "memory");
            }
            return;
        }
        UNROLL for (u32 i = 0; i < CELLS * EACH; i++) {
            uint4& to = pieces[i / EACH][i % EACH];
            u32 at = cell(i / EACH) * DIM + column;
            const u8 *codes = page + code_place(kind, at), *scales = page + (code_bytes(kind, PAGE_CELLS * DIM) + at / 32 * 2);
            asm volatile("ld.global.L1::no_allocate.v2.u32 {%0,%1}, [%2];"
                         : "=r"(to.x), "=r"(to.y) : "l"(codes + code_bytes(kind, i % EACH * STRIDE)) : "memory");
            asm volatile("ld.global.u16 %0, [%1];" : "=r"(to.z) : "l"(scales + i % EACH * STRIDE / 16) : "memory");
            to.w = 0;
        }
    }

    // `column` is as for `load`.
    INLINE void to_f16(u32 kind, u32 column) {
        if (kind == CELL_F16) return;
        if (kind == CELL_BF16) {
            UNROLL for (u32 i = 0; i < CELLS * EACH; i++) pieces[i / EACH][i % EACH] = from_bf16(pieces[i / EACH][i % EACH]);
            return;
        }
        UNROLL for (u32 i = 0; i < CELLS * EACH; i++) {
            uint4& piece = pieces[i / EACH][i % EACH];
            piece = expand(kind, {piece.x, piece.y}, piece.z, column);
        }
    }
};

// A warp asks for an item's codes, and for their scales.
INLINE void prefetch_cells(const Cells& cells, u32 page, u32 head, u32 item) {
    constexpr u32 VALUES = ITEM_CELLS * DIM;
    u32 half = item % (PAGE_CELLS / ITEM_CELLS), bytes = has_scales(cells.kind) ? code_bytes(cells.kind, VALUES) : 2 * VALUES;
    const u8* first = cells.head(page, head);
    prefetch(first + half * bytes, bytes, lane_anew(), 32);
    if (has_scales(cells.kind)) prefetch(first + 2 * bytes + half * VALUES / 16, VALUES / 16, lane_anew(), 32);
}

// Four columns of one query's result over some of the cells.
struct Partial {
    float4 sums = {};
    float most = LOWEST, total = 0.0f;

    // Joins `count` results, BATCH at a time so that their loads overlap.
    template <u32 BATCH, class Read>
    static INLINE Partial join(u32 count, Read read) {
        Partial all;
        ROLLED for (u32 first = 0; first < count; first += BATCH) {
            Partial parts[BATCH];
            UNROLL for (u32 i = 0; i < BATCH; i++) parts[i] = read(min(first + i, count - 1));
            float before = all.most;
            UNROLL for (u32 i = 0; i < BATCH; i++) all.most = fmaxf(all.most, parts[i].most);
            float fade = fast_exp2(before - all.most);
            all.sums.x *= fade, all.sums.y *= fade, all.sums.z *= fade, all.sums.w *= fade, all.total *= fade;
            UNROLL for (u32 i = 0; i < BATCH; i++) {
                const auto& [sums, most, total] = parts[i];
                float share = first + i < count ? fast_exp2(most - all.most) : 0.0f;
                all.sums.x += share * sums.x, all.sums.y += share * sums.y;
                all.sums.z += share * sums.z, all.sums.w += share * sums.w, all.total += share * total;
            }
        }
        return all;
    }
};

// What other blocks of this launch have written.
INLINE Partial read_published(const float* row, u32 at) {
    Partial p;
    asm volatile("ld.global.cg.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(p.sums.x), "=f"(p.sums.y), "=f"(p.sums.z), "=f"(p.sums.w) : "l"(row + at) : "memory");
    asm volatile("ld.global.cg.v2.f32 {%0,%1}, [%2];" : "=f"(p.most), "=f"(p.total) : "l"(row + DIM) : "memory");
    return p;
}

// A split has at least `least_items`. `arrivals` counts each (x, y)'s finished splits, and is back at zero afterwards.
// In a bidirectional span, a row sees at most `reach` cells after its own.
extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT)
attend_decode(Attention a, Rotation r, u32* arrivals, u32 least_items, u32 runs, u32 reach, Ahead ahead) {
    __shared__ uint4 queries[QUERIES * Q_STRIDE];
    __shared__ u32 kept[3];
    u32 lane = lane_id(), g = lane / 4, t = lane % 4, row = blockIdx.y, split = blockIdx.z;
    u32 kv_head = blockIdx.x / runs, skipped = (blockIdx.x - kv_head * runs) * QUERIES;
    u32 first_head = kv_head * a.ratio + skipped, count = min(QUERIES, a.ratio - skipped);
    u32 own_cell = read_constant(&a.tiles[row].first_cell), table = read_constant(a.words + read_constant(&a.tiles[row].tables) + a.group);
    u32 high_cell = max(own_cell, min(read_constant(&a.tiles[row].common_cell), own_cell + reach));
    u32 low_cell = a.first_visible(own_cell), newest = high_cell / ITEM_CELLS, items = newest + 1 - low_cell / ITEM_CELLS;
    u32 splits = min(a.splits, (items + least_items - 1) / least_items);
    if (split >= splits) {
        await_earlier_launches();
        return ahead.fetch();
    }
    auto start_of = [&](u32 split) { return low_cell / ITEM_CELLS + split * items / splits; };
    u32 item = start_of(split) + warp_id(), end = start_of(split + 1);

    // Cells out of sight may hold NaN, which even a weight of zero would spread, so the nearest in sight stands in.
    auto cell_in_page = [&](u32 item, u32 i) { return min(max(item * ITEM_CELLS + i, low_cell), high_cell) % PAGE_CELLS; };
    auto page_of = [&](u32 item) { return item < end ? read_constant(a.words + (table + item * ITEM_CELLS / PAGE_CELLS)) : 0; };
    Pieces<2, 32> k;
    Pieces<4, 64> v;
    auto load_keys = [&](u32 item, u32 page, u32 slice) {
        k.load(r.keys.head(page, kv_head), r.keys.kind, slice * SLICE + 8 * t,
               [&](u32 i) { return cell_in_page(item, 8 * i + g); });
    };
    auto load_values = [&](u32 item, u32 page, u32 slice) {
        v.load(r.values.head(page, kv_head), r.values.kind, slice * SLICE + 8 * g,
               [&](u32 i) { return cell_in_page(item, i / 2 * 8 + 2 * t + i % 2); });
    };
    auto prefetch_item = [&](u32 item, u32 page) {
        prefetch_cells(r.keys, page, kv_head, item);
        prefetch_cells(r.values, page, kv_head, item);
    };
    u32 page = page_of(item);
    if (item < end) prefetch_item(item, page);
    u32 first_new = max(own_cell - read_constant(&a.tiles[row].rows_before), max(low_cell, start_of(split) * ITEM_CELLS));
    u32 new_cells = r.k.count ? max(min(high_cell + 1, end * ITEM_CELLS), first_new) - first_new : 0;
    await_earlier_launches();

    // The warps rotate the queries, and fill the new cells.
    float* own = reinterpret_cast<float*>(dynamic_shared) + warp_id() * QUERIES * PARTIAL_STRIDE;
    ROLLED for (u32 job = warp_id(); job < count + 2 * new_cells; job += WARPS) {
        auto of = job < count ? Rotation::Q : (job - count) % 2 ? Rotation::V : Rotation::K;
        u32 from = job < count ? row : row + first_new + (job - count) / 2 - own_cell;
        r.apply<true>(of, from, gridDim.y, job < count ? first_head + job : kv_head, DIM, own);
        UNROLL for (u32 i = 2 * lane; i < DIM && job < count; i += 64) {
            float2 pair = *reinterpret_cast<float2*>(own + i);
            reinterpret_cast<u32*>(queries + job * Q_STRIDE)[i / 2] = to_halves(pair.x, pair.y);
        }
        __syncwarp();
    }
    // The main loop has no registers to spare for these.
    if (threadIdx.x == 0) kept[0] = splits, kept[1] = first_head, kept[2] = count;
    __syncthreads();

    // `most` and `total` are query g's. sums[4j + w] has columns 64j + 8g + 2w and the next, of queries 2t and 2t + 1.
    float sums[DIM / 16][4] = {}, most = LOWEST, total = 0.0f;
    const uint4* q = queries + min(g, count - 1) * Q_STRIDE + t;
    ROLLED for (; item < end; item += WARPS) {
        // These share a scoreboard, so each would be waited for with the other wherever it stood.
        u32 next = item + WARPS, next_page = page_of(next);
        load_keys(item, page, 0);
        load_values(item, page, 0);
        if (next < end) prefetch_item(next, next_page);
        float scores[2][4] = {};
        UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
            k.to_f16(r.keys.kind, lane_anew() % 4 * 8);
            UNROLL for (u32 i = 0; i < SLICE / 32; i++) {
                uint4 eight = q[slice * SLICE / 8 + 4 * i];
                UNROLL for (u32 n = 0; n < 2; n++) mma_f16(scores[n], {eight.x, eight.y}, {}, {k.pieces[n][i].x, k.pieces[n][i].y});
                UNROLL for (u32 n = 0; n < 2; n++) mma_f16(scores[n], {eight.z, eight.w}, {}, {k.pieces[n][i].z, k.pieces[n][i].w});
            }
            if (slice + 1 < SLICES) load_keys(item, page, slice + 1);
        }

        float s[4], highest = most;
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 cell = item * ITEM_CELLS + i / 2 * 8 + 2 * t + i % 2;
            float score = a.scale * scores[i / 2][i % 2];
            if (a.cap != 0.0f) score = soft_cap(score, a.cap);
            s[i] = cell >= low_cell && cell <= high_cell ? score * LOG2_E : -infinity();
            highest = fmaxf(highest, s[i]);
        }
        if (__ballot_sync(ALL_LANES, highest > most + HEADROOM)) {
            float before = most, fade = fast_exp2(before - (most = warp_max<4>(highest)));
            float fades[2] = {__shfl_sync(ALL_LANES, fade, 8 * t), __shfl_sync(ALL_LANES, fade, 8 * t + 4)};
            total *= fade;
            UNROLL for (u32 i = 0; i < DIM / 4; i++) sums[i / 4][i % 4] *= fades[i % 2];
        }
        UNROLL for (u32 i = 0; i < 4; i++) total += s[i] = fast_exp2(s[i] - most);
        uint2 weights = {to_halves(s[0], s[1]), to_halves(s[2], s[3])};

        UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
            v.to_f16(r.values.kind, lane_anew() / 4 * 8);
            UNROLL for (u32 n = 0; n < SLICE / 16; n++) {
                auto word = [&](u32 cell) {
                    const uint4& piece = v.pieces[cell][n / 4];
                    return n % 4 == 0 ? piece.x : n % 4 == 1 ? piece.y : n % 4 == 2 ? piece.z : piece.w;
                };
                auto column = [&](u32 halves) { return uint2{pick_bytes(word(0), word(1), halves), pick_bytes(word(2), word(3), halves)}; };
                mma_f16(sums[slice * SLICE / 16 + n], column(0x5410), column(0x7632), weights);
            }
            if (slice + 1 < SLICES) load_values(item, page, slice + 1);
        }
        page = next_page;
    }

    // In a partial result, place 64j + 32h + 4g has the four columns from 64j + 8g + 4h.
    UNROLL for (u32 i = 0; i < DIM / 16; i++) {
        const auto &first = sums[i / 2 * 2], &second = sums[i / 2 * 2 + 1];
        float4 four = {first[i % 2], first[2 + i % 2], second[i % 2], second[2 + i % 2]};
        reinterpret_cast<float4*>(own + (2 * t + i % 2) * PARTIAL_STRIDE + i / 2 * 32)[g] = four;
    }
    total = warp_sum<4>(total);
    if (t == 0) *reinterpret_cast<float2*>(own + g * PARTIAL_STRIDE + DIM) = {most, total};
    __syncthreads();

    splits = kept[0], first_head = kept[1], count = kept[2];
    auto finish = [&](u32 query, u32 at, const Partial& p) {
        u32 head = first_head + query, column = at / 64 * 64 + at % 32 * 2 + at / 32 % 2 * 4;
        float factor = a.normaliser(head, p.most, p.total), four[4] = {p.sums.x, p.sums.y, p.sums.z, p.sums.w};
        UNROLL for (u32 i = 0; i < 4; i++) {
            four[i] *= factor;
            if (a.gate.data) four[i] *= sigmoid(a.gate.load(row, head * a.gate_stride + column + i));
        }
        UNROLL for (u32 i = 0; i < 4; i++) a.out.row(row)[head * DIM + column + i] = four[i];
    };
    u32 team = row * gridDim.x + blockIdx.x;
    auto published = [&](u32 split, u32 query) { return a.partials + ((team * a.splits + split) * QUERIES + query) * PARTIAL_STRIDE; };
    ROLLED for (u32 i = 4 * threadIdx.x; i < count * DIM; i += 4 * 32 * WARPS) {
        u32 query = i / DIM, at = i % DIM;
        Partial p = Partial::join<WARPS>(WARPS, [&](u32 warp) {
            const float* from = reinterpret_cast<float*>(dynamic_shared) + (warp * QUERIES + query) * PARTIAL_STRIDE;
            return Partial{*reinterpret_cast<const float4*>(from + at), from[DIM], from[DIM + 1]};
        });
        if (splits == 1) {
            finish(query, at, p);
            continue;
        }
        *reinterpret_cast<float4*>(published(split, query) + at) = p.sums;
        if (at == 0) *reinterpret_cast<float2*>(published(split, query) + DIM) = {p.most, p.total};
    }
    if (splits > 1 && arrives_last(arrivals + team, splits)) {
        ROLLED for (u32 i = 4 * threadIdx.x; i < count * DIM; i += 4 * 32 * WARPS)
            finish(i / DIM, i % DIM, Partial::join<8>(splits, [&](u32 split) { return read_published(published(split, i / DIM), i % DIM); }));
    }
    ahead.fetch();
}
