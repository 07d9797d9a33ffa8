// Picks the runs of 128 logits that have the largest maxima. The k largest logits all lie in the best k runs, so the
// host needs only those: tens of kilobytes in place of up to a megabyte. Block row y takes output y, and a warp a run.
#include "common.cuh"

constexpr u32 RUN = 128, WARPS = 8;

// Beyond the row's end, minus infinity.
INLINE float logit(const View& logits, u32 run, u32 i) {
    u32 column = run * RUN + 32 * i + lane_id();
    return column < logits.width ? logits.read(blockIdx.y, column) : -infinity();
}

KERNEL(32 * WARPS) find_maxima(View logits, View maxima) {
    u32 run = blockIdx.x * WARPS + warp_id();
    if (run >= maxima.width) return;
    // fmaxf drops NaNs, which a sampler never picks.
    float most = -infinity();
    UNROLL for (u32 i = 0; i < RUN / 32; i++) most = fmaxf(most, logit(logits, run, i));
    most = warp_max(most);
    if (lane_id() == 0) maxima.row(blockIdx.y)[run] = most;
}

// `picked` is [output][rank] of the run's number and its logits. A tie goes to the earlier run.
KERNEL(32 * WARPS) pick_runs(View logits, View maxima, float* picked, u32 keep) {
    u32 run = blockIdx.x * WARPS + warp_id(), better = 0;
    if (run >= maxima.width) return;
    float own = maxima.read(blockIdx.y, run);
    _Pragma("unroll 8") for (u32 other = lane_id(); other < maxima.width; other += 32) {
        float most = maxima.read(blockIdx.y, other);
        better += most > own || (most == own && other < run);
    }
    u32 rank = __reduce_add_sync(ALL_LANES, better);
    if (rank >= keep) return;
    float* to = picked + (blockIdx.y * keep + rank) * (1 + RUN);
    if (lane_id() == 0) to[0] = float(run);
    UNROLL for (u32 i = 0; i < RUN / 32; i++) to[1 + 32 * i + lane_id()] = logit(logits, run, i);
}

// Its twin is in src/backend/results.rs.
struct Summary {
    u32 best;
    float log_total, score;
};

// Block x takes output x, and reads its logits twice.
KERNEL(1024) summarise(View logits, const u32* scored, Summary* summaries) {
    __shared__ float most_by_warp[32], total_by_warp[32];
    __shared__ u32 best_by_warp[32];
    u32 row = blockIdx.x, warps = blockDim.x / 32, best = ~0u;
    float most = -infinity(), total = 0.0f;
    for (u32 column = threadIdx.x; column < logits.width; column += blockDim.x) most = fmaxf(most, logits.read(row, column));
    most = across_warps(warp_max(most), most_by_warp);
    most = warp_max(lane_id() < warps ? most : -infinity());
    for (u32 column = threadIdx.x; column < logits.width; column += blockDim.x) {
        float own = logits.read(row, column);
        total += fast_exp(own - most);
        if (own == most) best = min(best, column);
    }
    best = __reduce_min_sync(ALL_LANES, best);
    if (lane_id() == 0) best_by_warp[warp_id()] = best;
    total = warp_sum(across_warps(warp_sum(total), total_by_warp));
    best = __reduce_min_sync(ALL_LANES, lane_id() < warps ? best_by_warp[lane_id()] : ~0u);
    if (threadIdx.x > 0) return;
    float log_total = most + fast_log2(total) * (1.0f / LOG2_E);
    // A row of NaNs has no best, and the next step may look this token up.
    summaries[row] = {best < logits.width ? best : 0, log_total, logits.read(row, scored[row]) - log_total};
}
