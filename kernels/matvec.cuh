// Up to 8 rows of activations times a matrix, with the norm before it and the GLU or residual after it. Block row y
// serves `rows` of them. With `route`, it serves choice y of all the rows' experts, and reads row y / share of x.
// With `mix` too, the last of a row's choices to finish some columns adds them up.
//
// Speed is bound by reading the weights. Each multiprocessor has 1024 threads, in one block or two, and blocks have an
// equal share of the row groups. Each block rounds its rows to int8 for itself, in shared memory, while its first
// weights are prefetched; that is cheaper than a launch. A warp then takes items of DEPTH slabs, all loaded before
// any is used, and leaves each item's 8 sums for each row in shared memory, where they are added in a fixed order.
//
// Every row passes through the same instructions, and no sum's order depends on the launch's shape, so a row has the
// same bits whatever other rows there are.
#pragma once
#include "product.cuh"

// How the work is divided. The host does the divisions, which would delay every warp's first load.
struct Division {
    // A block takes `each` groups, or pairs of groups, and the first `longer` blocks one more.
    u32 each, longer;
    // Items in a group, and 2^16 / chunks rounded up.
    u32 chunks, inverse_chunks;
    // Blocks before `first_block` serve another matrix.
    u32 share, first_block;
    // The rows of activations that a block takes, and those of the launch. Zeros stand in for those beyond.
    u32 rows, all_rows;
};

// Deals out the pieces of some rows to a block's warps, in turns.
struct Turns {
    u32 rows, pieces, row = 0, piece = 0;

    INLINE Turns(u32 rows, u32 pieces) : rows(rows), pieces(pieces) { skip(warp_id()); }
    INLINE bool remain() const { return row < rows; }
    INLINE void next() { skip(blockDim.x / 32); }

    INLINE void skip(u32 count) {
        ROLLED for (piece += count; piece >= pieces && remain(); row++) piece -= pieces;
    }
};

struct Job {
    Matrix matrix;
    Output output;
    Division division;
};

template <class Unit>
struct Matvec {
    static constexpr u32 DEPTH = Unit::BYTES <= 24 ? 4 : Unit::BYTES <= 34 ? 2 : 1;
    // The activations for one unit, in 16-byte pieces. For a float type: 32 floats and a gap. For the others: 32 codes,
    // then their scale and the sums of their first half, their second half and both. Either way, an odd number keeps
    // four neighbouring units in different banks.
    static constexpr u32 PIECES = Unit::FLOAT ? 9 : 3;

    // Stages this thread's four activations. Eight neighbouring lanes have a unit's.
    static INLINE void stage(float4 v, uint4* unit) {
        if constexpr (Unit::FLOAT) {
            reinterpret_cast<float4*>(unit)[lane_id() % 8] = v;
        } else {
            float scale = larger(warp_max<8>(largest(v)), 1e-30f) * (1.0f / 127), inverse = fast_reciprocal(scale);
            // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
            auto code = [&](float value) { return __float_as_uint(fmaf(value, inverse, 12582912.0f)); };
            u32 low = pick_bytes(code(v.x), code(v.y), 0x40), high = pick_bytes(code(v.z), code(v.w), 0x40);
            u32 codes = pick_bytes(low, high, 0x5410);
            float own = scale * float(warp_sum<4>(dot4<true>(codes, 0x01010101, 0)));
            float other = __shfl_xor_sync(ALL_LANES, own, 4);
            reinterpret_cast<u32*>(unit)[lane_id() % 8] = codes;
            if (lane_id() % 8 == 0) reinterpret_cast<float4*>(unit)[2] = {scale, own, other, own + other};
        }
    }

    template <bool SIGNED>
    static INLINE int dot4(u32 codes, u32 signed_codes, int sum) {
        if (SIGNED) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(signed_codes));
        else asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(signed_codes));
        return sum;
    }

    static INLINE float dot(const Unit& unit, const Matrix& m, const uint4* staged, float sum) {
        if constexpr (Unit::FLOAT) {
            UNROLL for (u32 j = 0; j < 8; j++) {
                float4 w = four_floats(unit, m, j), x = reinterpret_cast<const float4*>(staged)[j];
                sum = fmaf(w.x, x.x, fmaf(w.y, x.y, fmaf(w.z, x.z, fmaf(w.w, x.w, sum))));
            }
        } else {
            float4 about = reinterpret_cast<const float4*>(staged)[2];
            int total = 0;
            UNROLL for (u32 h = 0; h < 2; h++) {
                uint4 piece = staged[h];
                u32 x[4] = {piece.x, piece.y, piece.z, piece.w};
                UNROLL for (u32 i = 0; i < 4; i++) total = dot4<Unit::SIGNED>(unit.codes(m, 4 * h + i), x[i], total);
                if (!Unit::TWO_SCALES && h == 0) continue;
                float x_sum = !Unit::TWO_SCALES ? about.w : h == 0 ? about.y : about.z;
                float product = about.x * float(total);
                sum += unit.scale(h) * (Unit::ZERO ? product - float(Unit::ZERO) * x_sum : product);
                if (Unit::HAS_MIN) sum -= unit.min(h) * x_sum;
                total = 0;
            }
        }
        return sum;
    }

    // Keeps the compiler from decoding a unit once for all rows, for which there are not the registers.
    static INLINE void keep_packed(Unit& unit) {
        UNROLL for (u32& word : unit.words) asm volatile("" : "+r"(word));
        if constexpr (Unit::BYTES & 2) asm volatile("" : "+r"(unit.two));
        if constexpr (Unit::BYTES & 1) asm volatile("" : "+r"(unit.one));
    }

    // The first 32 items of a block's slabs.
    static INLINE void prefetch_start(const Matrix& m, u32 first_slab, u32 groups) {
        constexpr u32 SLAB_BYTES = 32 * Unit::BYTES, HEADERS_BYTES = 8 * Unit::HEADER_BYTES;
        u32 slabs = min(groups * m.steps, 32 * DEPTH);
        prefetch(m.slabs + u64(first_slab) * SLAB_BYTES, slabs * SLAB_BYTES, threadIdx.x, blockDim.x);
        prefetch(m.headers + u64(first_slab / 2) * HEADERS_BYTES, slabs / 2 * HEADERS_BYTES, threadIdx.x, blockDim.x);
    }

    static INLINE void run(const Job& job, const View& x, const Rms& norm, const View& route, const Mix& mix,
                           const Ahead& ahead) {
        const auto& [m, o, d] = job;
        u32 lane = lane_id(), warps = blockDim.x / 32, token = blockIdx.y * d.rows, expert = 0, chunks = d.chunks;
        u32 input = token;
        if (route.data) {
            u32 top_k = route.width / 2;
            await_earlier_launches();
            expert = int(route.load(token / top_k, token % top_k));
            input = token / d.share;
        }
        u32 block = blockIdx.x - d.first_block, first = block * d.each + min(block, d.longer) << m.paired;
        u32 groups = d.each + (block < d.longer) << m.paired;
        // After the activations come their sums of squares, [row][slab], and then the sums, [chunk][group][row][8].
        u32 row_pieces = m.steps * 4 * PIECES;
        float* squares = reinterpret_cast<float*>(dynamic_shared + d.rows * row_pieces);
        float* sums = squares + d.rows * m.steps;

        u32 group = warp_id() * d.inverse_chunks >> 16, chunk = warp_id() - group * chunks;
        u32 group_stride = warps * d.inverse_chunks >> 16, chunk_stride = warps - group_stride * chunks;
        Unit units[DEPTH];
        // The main loop has no registers to spare for the expert and the first group.
        __shared__ u32 kept[2];
        if (threadIdx.x == 0) kept[0] = expert, kept[1] = first;
        u32 first_slab = m.slab(expert, first, 0);
        auto load = [&] {
            // The lane's addresses are made again for each item, since the loop over rows needs their registers.
            u32 own_lane = lane;
            asm volatile("" : "+r"(own_lane));
            typename Unit::Source source(m, own_lane);
            u32 slab = first_slab + m.slab(0, group, chunk * DEPTH);
            UNROLL for (u32 i = 0; i < DEPTH; i++) {
                if (group >= groups || chunk * DEPTH + i >= m.steps) break;
                units[i].load(source, slab, i);
            }
        };

        prefetch_start(m, first_slab, groups);
        await_earlier_launches();
        Turns slabs(d.rows, m.steps);
        auto read = [&] {
            bool real = slabs.remain() && token + slabs.row < d.all_rows;
            return Four(x.row(input + slabs.row), real ? x.width : 0, norm, slabs.piece * SLAB_COLUMNS + 4 * lane);
        };
        Four four = read();
        while (slabs.remain()) {
            float own_squares = 0.0f;
            float4 values = four.weighted(own_squares);
            u32 slab = slabs.row * m.steps + slabs.piece;
            slabs.next();
            if (slabs.remain()) four = read();
            stage(values, dynamic_shared + (slab * 4 + lane / 8) * PIECES);
            if (!norm.weight) continue;
            own_squares = warp_sum(own_squares);
            if (lane == 0) squares[slab] = own_squares;
        }
        load();
        __syncthreads();

        while (group < groups) {
            const uint4* staged = dynamic_shared + (chunk * DEPTH * 4 + lane % 4) * PIECES;
            float *place = sums + (chunk * groups + group) * d.rows * 8 + lane / 4, sum;
            auto leave = [&] {
                sum = warp_sum<4>(sum);
                if (lane % 4 == 0) *place = sum;
            };
            ROLLED for (u32 left = d.rows;; staged += row_pieces, place += 8) {
                sum = 0.0f;
                UNROLL for (u32 i = 0; i < DEPTH; i++) {
                    if (chunk * DEPTH + i >= m.steps) break;
                    Unit unit = units[i];
                    unit.header = units[i & ~1].header;
                    keep_packed(unit);
                    sum = dot(unit, m, staged + i * 4 * PIECES, sum);
                }
                if (--left == 0) break;
                leave();
            }
            group += group_stride, chunk += chunk_stride;
            if (chunk >= chunks) group++, chunk -= chunks;
            load();
            leave();
        }
        ahead.fetch();
        __syncthreads();

        expert = kept[0], first = kept[1];
        u32 begin = first * 8 >> m.paired, end = min((first + groups) * 8 >> m.paired, m.outputs);
        u32 rows = min(d.rows, d.all_rows - token);
        ROLLED for (Turns runs(rows, (max(end, begin) - begin + 31) / 32); runs.remain(); runs.next()) {
            float factor = 1.0f;
            if (norm.weight) {
                float all_squares = 0.0f;
                ROLLED for (u32 slab = lane; slab < m.steps; slab += 32) all_squares += squares[runs.row * m.steps + slab];
                factor = inverse_rms(warp_sum(all_squares), x.width, norm.eps);
            }
            u32 index = begin + 32 * runs.piece + lane;
            if (index >= end) continue;
            Column column(m, expert, index);
            Prior prior = column.prior(m, o, token + runs.row);
            u32 group_sums = d.rows * 8;
            const float* own = sums + (column.row / 8 - first) * group_sums + runs.row * 8 + column.row % 8;
            float sum = 0.0f, up_sum = 0.0f;
            ROLLED for (u32 left = chunks; left > 0; left--, own += groups * group_sums) {
                sum += own[0];
                up_sum += own[group_sums * m.paired];
            }
            column.write(m, o, token + runs.row, prior, factor * sum, factor * up_sum);
        }
        if (!mix.arrivals) return;
        u32 top_k = route.width / 2, row = token / top_k;
        if (!arrives_last(mix.arrivals + row * gridDim.x + blockIdx.x, top_k)) return;
        ROLLED for (u32 index = begin + threadIdx.x; index < end; index += blockDim.x) mix.write(o.out, route, row, index);
    }
};
