// The choice of a row's experts, and for up to 8 rows the F32 product before it in the same launch. Both are bound by
// latency.
#pragma once
#include "activation.cuh"
#include "product.cuh"

enum RouterKind : u32 { SOFTMAX, WHOLE_SOFTMAX, SIGMOID, ROOT_SOFTPLUS };

// A row of `out` is the chosen experts' indices, then their weights. The softmax is over the chosen logits, or over the
// whole row. The other kinds weigh each logit alone, and a score is that weight + bias, among the `kept` groups whose two
// best scores have the largest sum. Experts that are `given` are taken whatever their scores.
struct Router {
    View logits, out, given;
    const float *expert_scale, *bias;
    RouterKind kind;
    u32 groups, kept, normalised;

    // A warp has twice as many words of shared memory.
    INLINE u32 padded() const { return (logits.width + 127) / 128 * 128; }

    INLINE bool is_softmax() const { return kind <= WHOLE_SOFTMAX; }

    INLINE float weigh(float logit) const {
        if (kind == SIGMOID) return sigmoid(logit);
        float square = softplus(logit);
        return square * fast_rsqrt(fmaxf(square, 1e-37f));
    }

    // A bit for each group that is kept. Lane i takes group i.
    INLINE u32 kept_groups(const float* scores, u32 size) const {
        u32 lane = lane_id(), better = 0;
        float first = -infinity(), second = -infinity();
        ROLLED for (u32 i = 0; i < size; i++) {
            float own = scores[min(lane, groups - 1) * size + i];
            second = fmaxf(second, fminf(first, own));
            first = fmaxf(first, own);
        }
        ROLLED for (u32 other = 0; other < groups; other++) {
            float theirs = __shfl_sync(ALL_LANES, first + second, other);
            better += theirs > first + second || (theirs == first + second && other < lane);
        }
        return __ballot_sync(ALL_LANES, better < kept);
    }

    // Gives lane i the expert with the i-th best score. The scores become integers that sort the same way, and the warp
    // takes out the best again and again. A lane looks only at its own, four of every 128.
    INLINE u32 choose(float* scores) const {
        u32 lane = lane_id(), chosen = 0;
        u32* keys = reinterpret_cast<u32*>(scores);
        ROLLED for (u32 first = 4 * lane; first < padded(); first += 128) {
            UNROLL for (u32 expert = first; expert < first + 4; expert++) {
                // Key 0 is kept for what is taken or absent.
                keys[expert] = expert < logits.width ? max(ordered(__uint_as_float(keys[expert])), 1u) : 0;
            }
        }
        ROLLED for (u32 rank = 0; rank < out.width / 2; rank++) {
            u32 best = 0, index = 0;
            ROLLED for (u32 first = 4 * lane; first < padded(); first += 128) {
                UNROLL for (u32 i = 0; i < 4; i++) {
                    u32 key = keys[first + i];
                    if (key > best) index = first + i;
                    best = max(best, key);
                }
            }
            u32 winner = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? index : ~0u);
            if (winner / 4 % 32 == lane) keys[winner] = 0;
            if (lane == rank) chosen = winner;
        }
        return chosen;
    }

    // A warp routes one row.
    INLINE void route(u32 row) const {
        u32 lane = lane_id(), experts = logits.width, top_k = out.width / 2;
        float* own = reinterpret_cast<float*>(dynamic_shared) + warp_id() * 2 * padded();
        float* scores = own + padded();
        ROLLED for (u32 first = lane; first < padded(); first += 128) {
            float values[4], biases[4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                u32 expert = min(first + 32 * i, experts - 1);
                values[i] = read_published(logits.row(row) + expert);
                biases[i] = is_softmax() ? 0.0f : read_constant(bias + expert);
            }
            UNROLL for (u32 i = 0; i < 4; i++) {
                own[first + 32 * i] = values[i];
                scores[first + 32 * i] = is_softmax() ? values[i] : biases[i];
            }
        }
        if (!is_softmax()) {
            ROLLED for (u32 expert = lane; expert < experts; expert += 32) {
                own[expert] = weigh(own[expert]);
                scores[expert] += own[expert];
            }
        }
        __syncwarp();
        if (kept < groups) {
            u32 size = experts / groups, open = kept_groups(scores, size);
            __syncwarp();
            ROLLED for (u32 expert = lane; expert < experts; expert += 32)
                if (!(open >> expert / size & 1)) scores[expert] = -infinity();
            __syncwarp();
        }

        u32 chosen = given.data ? min(u32(fmaxf(given.load(row, min(lane, top_k - 1)), 0.0f)), experts - 1) : choose(scores);
        float logit = own[chosen], most = __shfl_sync(ALL_LANES, logit, 0);
        float share = lane >= top_k ? 0.0f : is_softmax() ? fast_exp(logit - most) : logit, total = share;
        if (kind == WHOLE_SOFTMAX) {
            total = 0.0f;
            ROLLED for (u32 expert = lane; expert < experts; expert += 32) total += fast_exp(own[expert] - most);
        }
        total = warp_sum(total) + (kind == ROOT_SOFTPLUS ? 1e-20f : 0.0f);
        if (lane >= top_k) return;
        float weight = normalised ? share / total : share;
        out.row(row)[lane] = float(chosen);
        out.row(row)[top_k + lane] = weight * (expert_scale ? read_constant(expert_scale + chosen) : 1.0f);
    }
};

// out = scales * (weights . norm(x)) + bias, with F32 weights.
struct Projection {
    const u8* slabs;
    const float *bias, *scales;
    View x, out;
    Rms norm;

    // A block takes a group of 8 weight rows, a warp a slab of it, and a lane four columns of all 8.
    INLINE void run(u32 group, u32 rows) const {
        constexpr u32 SLAB_FOURS = 8 * SLAB_COLUMNS / 4, SQUARES = 8;
        u32 lane = lane_id(), steps = (x.width + SLAB_COLUMNS - 1) / SLAB_COLUMNS;
        const float4* first = reinterpret_cast<const float4*>(slabs) + group * steps * SLAB_FOURS;
        prefetch(first, steps * SLAB_FOURS * 16, threadIdx.x, blockDim.x);
        await_earlier_launches();
        // [row][slab] of the 8 sums and the sum of squares.
        auto sums = reinterpret_cast<float (*)[SQUARES + 1]>(dynamic_shared);
        ROLLED for (u32 step = warp_id(); step < steps; step += blockDim.x / 32) {
            float4 weights[8];
            UNROLL for (u32 g = 0; g < 8; g++) weights[g] = read_constant(first + (step * SLAB_FOURS + lane % 8 * 32 + lane / 8) + 4 * g);
            ROLLED for (u32 row = 0; row < rows; row++) {
                float squares = 0.0f;
                float4 v = Four(x.row(row), x.width, norm, step * SLAB_COLUMNS + 4 * lane).weighted(squares);
                float own = warp_sum(squares);
                UNROLL for (u32 g = 0; g < 8; g++) {
                    const float4& w = weights[g];
                    float sum = warp_sum(fmaf(w.x, v.x, fmaf(w.y, v.y, fmaf(w.z, v.z, __fmul_rn(w.w, v.w)))));
                    if (lane == g) own = sum;
                }
                if (lane <= SQUARES) sums[row * steps + step][lane] = own;
            }
        }
        __syncthreads();
        u32 row = threadIdx.x / 8, column = 8 * group + lane % 8;
        if (row >= rows || column >= out.width) return;
        float sum = 0.0f, squares = 0.0f;
        ROLLED for (u32 step = 0; step < steps; step++) {
            sum += sums[row * steps + step][lane % 8];
            squares += sums[row * steps + step][SQUARES];
        }
        if (norm.weight) sum *= inverse_rms(squares, x.width, norm.eps);
        out.row(row)[column] = fmaf(scales ? read_constant(scales + column) : 1.0f, sum, bias ? read_constant(bias + column) : 0.0f);
    }
};

// The router's product in the first `groups` blocks, of which the last to finish routes the rows, a warp each. One more
// block may make the gate of a shared expert.
struct RouterJob {
    Projection logits, gate;
    Router router;
    u32* arrivals;
    u32 groups, rows;

    INLINE void run() const {
        bool is_gate = blockIdx.x == groups;
        Projection own = logits;
        if (is_gate) own = gate;
        own.run(is_gate ? 0 : blockIdx.x, rows);
        if (!is_gate && arrives_last(arrivals, groups) && warp_id() < rows) router.route(warp_id());
    }
};
