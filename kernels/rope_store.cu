// Normalises and rotates each head of Q into `out`, and writes K and V to the row's cell.
// Block (x, y) takes row x; a warp takes one head of Q, K or V through shared memory. Bound by latency.
#include "common.cuh"

constexpr u32 WARPS = 4, MAX_HEAD_DIM = 512;

struct Heads {
    View from;
    Rms norm;
    u32 count, stride;
};

struct Rope {
    const float* frequencies;
    u32 pairs, adjacent;
    float magnitude;
    u32 unused;
};

// The hardware's sine is good only near zero, so whole turns are taken off first, with 2 pi in two parts.
INLINE float within_a_turn(float angle) {
    float turns = rintf(angle * 0.15915494309189535f);
    return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831854820251465f, angle));
}

INLINE void store(const Cells& cells, u32 place, u32 head, u32 dim, const float* values) {
    u8* start = cells.head(place / PAGE_CELLS, head);
    u32 first = place % PAGE_CELLS * dim;
    ROLLED for (u32 i = lane_id(); i < dim; i += 32) {
        if (!cells.quantised) {
            reinterpret_cast<u16*>(start)[first + i] = to_halves(values[i], 0.0f);
            continue;
        }
        float scale = warp_max(fabsf(values[i])) / 127.0f;
        start[first + i] = __float2int_rn(scale > 0.0f ? values[i] / scale : 0.0f);
        if (lane_id() == 0) reinterpret_cast<u16*>(start + PAGE_CELLS * dim)[(first + i) / 32] = to_halves(scale, 0.0f);
    }
}

// `places` is each row's page * PAGE_CELLS + its cell in the page.
KERNEL(32 * WARPS) rope_store(Heads q, Heads k, Heads v, Rope rope, Cells keys, Cells values, const u32* positions,
                              const u32* places, View out, u32 dim) {
    __shared__ float shared[WARPS][MAX_HEAD_DIM];
    u32 row = blockIdx.x, lane = lane_id(), head = blockIdx.y * WARPS + warp_id();
    bool is_q = head < q.count, is_v = head >= q.count + k.count;
    head -= is_q ? 0 : is_v ? q.count + k.count : q.count;
    Heads own = q;
    if (!is_q) own = k;
    if (is_v) own = v;
    if (head >= own.count) return;

    float position = float(positions[row]), squares = 0.0f, *x = shared[warp_id()];
    u32 place = places[row];
    for (u32 i = lane; i < dim; i += 32) {
        x[i] = own.from.read(row, head * own.stride + i);
        squares += x[i] * x[i];
    }
    if (own.norm.weight) {
        float factor = inverse_rms(warp_sum(squares), dim, own.norm.eps);
        for (u32 i = lane; i < dim; i += 32) x[i] *= factor * __ldg(own.norm.weight + i);
    }
    __syncwarp();
    ROLLED for (u32 pair = lane; pair < (is_v ? 0 : rope.pairs); pair += 32) {
        u32 i = rope.adjacent ? 2 * pair : pair, j = i + (rope.adjacent ? 1 : rope.pairs);
        float angle = within_a_turn(__fmul_rn(position, __ldg(rope.frequencies + pair)));
        float sine = rope.magnitude * fast_sin(angle), cosine = rope.magnitude * fast_cos(angle), a = x[i], b = x[j];
        x[i] = a * cosine - b * sine;
        x[j] = a * sine + b * cosine;
    }
    __syncwarp();
    if (is_q) {
        ROLLED for (u32 i = lane; i < dim; i += 32) out.row(row)[head * dim + i] = x[i];
    } else {
        Cells cells = keys;
        if (is_v) cells = values;
        store(cells, place, head, dim, x);
    }
}
