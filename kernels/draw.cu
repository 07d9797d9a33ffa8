// Draws a token as `Sampling` in src/program/sampling.rs does. Block x takes output x, and reads the runs that were picked
// of its logits, or all of them if none were.
//
// Each thread finds the best of its share. The top_k-th of those is a floor that the top_k largest logits all reach, and
// only top_k threads have any that do. Those are listed and ranked by counting. A thread lists at most LISTED, so logits
// that crowd into one thread's share can give another token than the host's, which the engine then sets aside.
#include "common.cuh"

constexpr u32 RUN = 128, THREADS = 256, MOST_TOP_K = 128, MOST_BANNED = 10, LISTED = 8;

struct Sampling {
    u32 top_k;
    float top_p, min_p, temperature, uniform;
    u32 vocabulary, banned[MOST_BANNED];
};

struct __align__(8) Candidate {
    float logit;
    u32 token;

    INLINE bool exists() const { return logit > -infinity(); }
    INLINE bool beats(Candidate other) const { return logit > other.logit || (logit == other.logit && token < other.token); }
};

// One output's logits, whole or as `runs` of a run's number and its logits.
struct Logits {
    const float* values;
    u32 runs, width;

    INLINE u32 count() const { return runs ? runs * RUN : width; }

    INLINE Candidate at(u32 index) const {
        if (!runs) return {values[index], index};
        const float* run = values + index / RUN * (1 + RUN);
        return {run[1 + index % RUN], u32(run[0]) * RUN + index % RUN};
    }
};

INLINE bool allows(const Sampling& sampling, Candidate candidate) {
    bool is_allowed = candidate.exists() && candidate.token < sampling.vocabulary;
    UNROLL for (u32 i = 0; i < MOST_BANNED; i++) is_allowed &= candidate.token != sampling.banned[i];
    return is_allowed;
}

INLINE u32 rank_among(Candidate own, const Candidate* others, u32 count) {
    u32 better = 0;
    _Pragma("unroll 8") for (u32 i = 0; i < count; i++) better += others[i].beats(own);
    return better;
}

// `sorted` has top_k candidates, of which the last may not exist.
INLINE u32 choose(const Sampling& sampling, const Candidate* sorted) {
    if (!sorted[0].exists()) return 0;
    float most = sorted[0].logit, total = 0.0f;
    ROLLED for (u32 i = 0; i < sampling.top_k; i++) total += fast_exp(sorted[i].logit - most);

    float head = sampling.top_p < 1.0f ? sampling.top_p * total : infinity();
    float sharpness = fast_reciprocal(sampling.temperature), before = 1.0f, kept_total = 1.0f;
    u32 kept = 1;
    ROLLED for (; kept < sampling.top_k; kept++) {
        float below = sorted[kept].logit - most, weight = fast_exp(below);
        if (!sorted[kept].exists() || before >= head || weight < sampling.min_p) break;
        before += weight;
        kept_total += fast_exp(below * sharpness);
    }

    float sum = 1.0f;
    u32 chosen = 0;
    while (chosen + 1 < kept && sum <= sampling.uniform * kept_total) sum += fast_exp((sorted[++chosen].logit - most) * sharpness);
    return sorted[chosen].token;
}

// `sampling_at` says where in the step's `words` each output's sampling is. The token takes a summary's three words.
KERNEL(THREADS) draw(View whole, const float* picked, u32 runs, const u32* words, const u32* sampling_at, u32* summaries) {
    __shared__ Candidate bests[THREADS], listed[MOST_TOP_K * LISTED], sorted[MOST_TOP_K], floor;
    u32 output = blockIdx.x, thread = threadIdx.x;
    Sampling sampling = *reinterpret_cast<const Sampling*>(words + sampling_at[output]);
    Logits logits = {runs ? picked + output * runs * (1 + RUN) : whole.row(output), runs, whole.width};

    // No two threads' are equal, so their ranks all differ.
    const Candidate none = {-infinity(), ~thread};
    Candidate best = none;
    _Pragma("unroll 4") for (u32 index = thread; index < logits.count(); index += THREADS) {
        Candidate candidate = logits.at(index);
        if (candidate.beats(best) && allows(sampling, candidate)) best = candidate;
    }
    bests[thread] = best;
    if (thread < MOST_TOP_K) sorted[thread] = none;
    __syncthreads();
    u32 rank = rank_among(best, bests, THREADS);
    if (rank == sampling.top_k - 1) floor = best;
    __syncthreads();

    Candidate* own = listed + rank * LISTED;
    u32 count = 0;
    if (rank < sampling.top_k) {
        _Pragma("unroll 4") for (u32 index = thread; index < logits.count(); index += THREADS) {
            Candidate candidate = logits.at(index);
            if (count < LISTED && !floor.beats(candidate) && allows(sampling, candidate)) own[count++] = candidate;
        }
        ROLLED for (u32 i = count; i < LISTED; i++) own[i] = none;
    }
    __syncthreads();
    ROLLED for (u32 i = 0; i < count; i++) {
        u32 place = rank_among(own[i], listed, sampling.top_k * LISTED);
        if (place < sampling.top_k) sorted[place] = own[i];
    }
    __syncthreads();
    if (thread < 3) summaries[3 * output + thread] = thread == 0 ? choose(sampling, sorted) : 0;
}
