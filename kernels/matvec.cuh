// One row of activations times a matrix, with the norm before it and the GLU or residual after it. With `route`,
// block row y serves choice y of all the rows' experts, and reads row y / share of x.
//
// Speed is bound by reading the weights. Each multiprocessor has 1024 threads, in one block or two, and blocks have an
// equal share of the row groups. Each block rounds the whole row to int8 for itself, in shared memory, while its first
// weights are on their way; that is cheaper than a launch. A warp then takes items of DEPTH slabs, all loaded before
// any is used, and leaves each item's 8 sums in shared memory, where they are added in a fixed order.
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

    static INLINE void run(const Job& job, const View& x, const Rms& norm, const View& route, const Ahead& ahead) {
        const auto& [m, o, d] = job;
        __shared__ float squares_by_warp[32];
        u32 lane = lane_id(), warps = blockDim.x / 32, token = blockIdx.y, expert = 0, chunks = d.chunks;
        const float* row = x.row(token);
        if (route.data) {
            u32 top_k = route.width / 2;
            expert = int(route.read(token / top_k, token % top_k));
            row = x.row(token / d.share);
        }
        u32 block = blockIdx.x - d.first_block, first = block * d.each + min(block, d.longer) << m.paired;
        u32 groups = d.each + (block < d.longer) << m.paired;
        // The sums are [chunk][group][8].
        float* sums = reinterpret_cast<float*>(dynamic_shared + m.steps * 4 * PIECES);

        u32 group = warp_id() * d.inverse_chunks >> 16, chunk = warp_id() - group * chunks;
        u32 group_stride = warps * d.inverse_chunks >> 16, chunk_stride = warps - group_stride * chunks;
        typename Unit::Source source(m, lane);
        Unit units[DEPTH];
        auto load = [&] {
            u32 slab = m.slab(expert, first + group, chunk * DEPTH);
            UNROLL for (u32 i = 0; i < DEPTH; i++) {
                if (group >= groups || chunk * DEPTH + i >= m.steps) break;
                units[i].load(source, slab, i);
            }
        };

        // The first activations are asked for ahead of the weights, so that they do not queue behind them.
        float squares = 0.0f;
        u32 at = 4 * threadIdx.x;
        Four four(row, x.width, norm, at);
        load();
        while (at < m.steps * SLAB_COLUMNS) {
            float4 values = four.weighted(squares);
            uint4* unit = dynamic_shared + at / 32 * PIECES;
            at += 4 * blockDim.x;
            if (at < m.steps * SLAB_COLUMNS) four = Four(row, x.width, norm, at);
            stage(values, unit);
        }
        if (norm.weight) squares = warp_sum(squares);
        squares = across_warps(squares, squares_by_warp);

        while (group < groups) {
            const uint4* staged = dynamic_shared + (chunk * DEPTH * 4 + lane % 4) * PIECES;
            float sum = 0.0f;
            UNROLL for (u32 i = 0; i < DEPTH; i++) {
                if (chunk * DEPTH + i >= m.steps) break;
                units[i].header = units[i & ~1].header;
                sum = dot(units[i], m, staged + i * 4 * PIECES, sum);
            }
            float* place = sums + (chunk * groups + group) * 8 + lane / 4;
            group += group_stride, chunk += chunk_stride;
            if (chunk >= chunks) group++, chunk -= chunks;
            load();
            sum = warp_sum<4>(sum);
            if (lane % 4 == 0) *place = sum;
        }
        ahead.fetch();
        __syncthreads();

        u32 begin = first * 8 >> m.paired, end = min((first + groups) * 8 >> m.paired, m.outputs);
        if (begin + 32 * warp_id() >= end) return;
        float factor = norm.weight ? inverse_rms(warp_sum(squares), x.width, norm.eps) : 1.0f;
        ROLLED for (u32 index = begin + threadIdx.x; index < end; index += blockDim.x) {
            Column column(m, expert, index);
            Prior prior = column.prior(m, o, token);
            float sum = 0.0f, up_sum = 0.0f;
            ROLLED for (u32 at = column.row - first * 8; at < chunks * groups * 8; at += groups * 8) {
                sum += sums[at];
                up_sum += sums[at + 8 * m.paired];
            }
            column.write(m, o, token, prior, factor * sum, factor * up_sum);
        }
    }
};
