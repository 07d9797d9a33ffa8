// Routing, which never leaves the device. The experts' products are those of matmul.cu.
#include "activation.cuh"
#include "gemm.cuh"

constexpr u32 MAX_EXPERTS = 1024;

// Gives lane i the expert with the i-th best score. The warp holds all the scores as integers that sort the same way,
// and takes out the best again and again.
template <class Score>
INLINE u32 choose(u32 experts, u32 top_k, Score score) {
    u32 lane = lane_id(), keys[MAX_EXPERTS / 32];
    UNROLL for (u32 i = 0; i < MAX_EXPERTS / 32; i++) {
        bool real = 32 * i + lane < experts;
        // Key 0 is kept for what is taken or absent.
        u32 key = ordered(real ? score(32 * i + lane) : 0.0f);
        keys[i] = real ? max(key, 1u) : 0;
    }
    u32 chosen = 0, winner = ~0u;
    ROLLED for (u32 rank = 0; rank < top_k; rank++) {
        u32 best = 0, index = 0;
        UNROLL for (u32 i = 0; i < MAX_EXPERTS / 32; i++) {
            if (i % 4 == 0 && 32 * i >= experts) break;
            if (32 * i + lane == winner) keys[i] = 0;
            if (keys[i] > best) best = keys[i], index = 32 * i + lane;
        }
        winner = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? index : ~0u);
        if (lane == rank) chosen = winner;
    }
    return chosen;
}

// A row of `out` is the chosen experts' indices, then their weights. Block x takes row x.
INLINE void write_choice(const View& out, const float* expert_scale, u32 chosen, float weight) {
    u32 top_k = out.width / 2;
    if (lane_id() >= top_k) return;
    out.row(blockIdx.x)[lane_id()] = float(chosen);
    out.row(blockIdx.x)[top_k + lane_id()] = weight * (expert_scale ? expert_scale[chosen] : 1.0f);
}

// The softmax is over the chosen logits, or over the WHOLE row.
template <bool WHOLE>
INLINE void route_softmax(const View& logits, const float* expert_scale, const View& out) {
    auto logit = [&](u32 expert) { return logits.read(blockIdx.x, expert); };
    u32 top_k = out.width / 2, chosen = choose(logits.width, top_k, logit);
    float own = logit(chosen), most = __shfl_sync(ALL_LANES, own, 0);
    float share = lane_id() < top_k ? fast_exp(own - most) : 0.0f, total = WHOLE ? 0.0f : share;
    if (WHOLE) {
        ROLLED for (u32 expert = lane_id(); expert < logits.width; expert += 32) total += fast_exp(logit(expert) - most);
    }
    write_choice(out, expert_scale, chosen, share / warp_sum(total));
}

KERNEL(32) route(View logits, const float* expert_scale, View out) { route_softmax<false>(logits, expert_scale, out); }

KERNEL(32) route_whole(View logits, const float* expert_scale, View out) { route_softmax<true>(logits, expert_scale, out); }

// A score is sigmoid(logit) + bias, among the `kept` groups whose two best scores have the largest sum. Lane i first
// takes group i.
KERNEL(32) route_sigmoid(View logits, const float* expert_scale, View out, const float* bias, u32 groups, u32 kept,
                         u32 normalised) {
    auto weight = [&](u32 expert) { return sigmoid(logits.read(blockIdx.x, expert)); };
    auto score = [&](u32 expert) { return weight(expert) + __ldg(bias + expert); };
    u32 lane = lane_id(), top_k = out.width / 2, size = logits.width / groups, better = 0;
    if (kept < groups) {
        float first = -infinity(), second = -infinity();
        ROLLED for (u32 i = 0; i < size; i++) {
            float own = score(min(lane, groups - 1) * size + i);
            second = fmaxf(second, fminf(first, own));
            first = fmaxf(first, own);
        }
        ROLLED for (u32 other = 0; other < groups; other++) {
            float theirs = __shfl_sync(ALL_LANES, first + second, other);
            better += theirs > first + second || (theirs == first + second && other < lane);
        }
    }
    u32 open = __ballot_sync(ALL_LANES, better < kept);
    u32 chosen = choose(logits.width, top_k, [&](u32 expert) { return open >> expert / size & 1 ? score(expert) : -infinity(); });
    float share = lane < top_k ? weight(chosen) : 0.0f, total = warp_sum(share);
    write_choice(out, expert_scale, chosen, normalised ? share / total : share);
}

// A score is sqrt(softplus(logit)) + bias, unless the experts are `given`.
KERNEL(32) route_root_softplus(View logits, const float* expert_scale, View out, const float* bias, View given) {
    __shared__ float weights[MAX_EXPERTS];
    u32 lane = lane_id(), top_k = out.width / 2, chosen;
    ROLLED for (u32 expert = lane; expert < logits.width; expert += 32) {
        float square = softplus(logits.read(blockIdx.x, expert));
        weights[expert] = square * fast_rsqrt(fmaxf(square, 1e-37f));
    }
    __syncwarp();
    if (given.data) chosen = min(u32(fmaxf(given.read(blockIdx.x, min(lane, top_k - 1)), 0.0f)), logits.width - 1);
    else chosen = choose(logits.width, top_k, [&](u32 expert) { return weights[expert] + __ldg(bias + expert); });
    float share = lane < top_k ? weights[chosen] : 0.0f;
    write_choice(out, expert_scale, chosen, share / (warp_sum(share) + 1e-20f));
}

// Sorts all rows' choices by expert into `order`, and cuts each expert's into bundles of at most `size`. One block, with
// a thread for each expert. The order within an expert varies, but no result depends on it.
KERNEL(MAX_EXPERTS) bundle_choices(View route, u32* order, Bundle* bundles, u32 choices, u32 size, u32 capacity) {
    __shared__ u32 counts[MAX_EXPERTS], by_warp[2][32];
    u32 expert = threadIdx.x, top_k = route.width / 2;
    auto count_in = [&](u32 choice) { return atomicAdd(&counts[int(route.read(choice / top_k, choice % top_k))], 1); };
    counts[expert] = 0;
    for (u32 at = threadIdx.x; at < capacity; at += blockDim.x) bundles[at] = {};
    __syncthreads();
    ROLLED for (u32 choice = threadIdx.x; choice < choices; choice += blockDim.x) count_in(choice);
    __syncthreads();
    u32 count = counts[expert], first = sum_before(count, by_warp[0]);
    Bundle* own = bundles + sum_before((count + size - 1) / size, by_warp[1]);
    ROLLED for (u32 done = 0; done < count; done += size) *own++ = {expert, first + done, min(size, count - done)};
    counts[expert] = first;
    __syncthreads();
    ROLLED for (u32 choice = threadIdx.x; choice < choices; choice += blockDim.x) order[count_in(choice)] = choice;
}

// The same where every row has chosen every expert, as it has its heads. Block x takes head x.
KERNEL(1024) bundle_heads(u32* order, Bundle* bundles, u32 rows, u32 size) {
    u32 head = blockIdx.x, each = (rows + size - 1) / size;
    ROLLED for (u32 row = threadIdx.x; row < rows; row += blockDim.x) {
        order[head * rows + row] = row * gridDim.x + head;
        if (row % size == 0) bundles[head * each + row / size] = {head, head * rows + row, min(size, rows - row)};
    }
}
