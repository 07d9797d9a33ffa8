// What rope_store.cu and attend_decode.cu do to one head of Q, K or V. A warp takes it through shared memory.
#pragma once
#include "common.cuh"

struct Heads {
    View from;
    Rms norm;
    u32 count, stride;
};

struct Rope {
    const float* frequencies;
    u32 pairs, adjacent;
    float magnitude;
    // Q's temperature, if the period is not 0.
    float slope;
    u32 period, unused;
};

// The hardware's sine is good only near zero, so whole turns are taken off first, with 2 pi in two parts.
INLINE float within_a_turn(float angle) {
    float turns = rintf(angle * 0.15915494309189535f);
    return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831854820251465f, angle));
}

INLINE u32 to_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// With COMMON, other blocks of the launch may store the same value there.
template <bool COMMON, class T>
INLINE void put(T* at, u32 value) {
    if constexpr (!COMMON) *at = value;
    else if constexpr (sizeof(T) == 1) asm volatile("st.relaxed.gpu.global.u8 [%0], %1;" :: "l"(at), "r"(value) : "memory");
    else asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" :: "l"(at), "r"(value) : "memory");
}

template <bool COMMON>
INLINE void store(const Cells& cells, u32 place, u32 head, u32 dim, const float* values) {
    u8* start = cells.head(place / PAGE_CELLS, head);
    u32 first = place % PAGE_CELLS * dim, kind = cells.kind;
    u16* scales = reinterpret_cast<u16*>(start + code_bytes(kind, PAGE_CELLS * dim));
    if (kind == CELL_Q4_0) {
        // A lane makes one byte. The first value of its block that has the greatest magnitude maps to -8.
        ROLLED for (u32 byte = lane_id(); byte < dim / 2; byte += 32) {
            const float* block = values + byte / 16 * 32;
            float extreme = 0.0f;
            ROLLED for (u32 i = 0; i < 32; i++) extreme = fabsf(block[i]) > fabsf(extreme) ? block[i] : extreme;
            float scale = -0.125f * extreme, inverse = scale != 0.0f ? 1.0f / scale : 0.0f;
            auto code = [&](u32 i) { return min(int(__fmul_rn(block[i], inverse) + 8.5f), 15); };
            put<COMMON>(start + first / 2 + byte, code(byte % 16) | code(byte % 16 + 16) << 4);
            if (byte % 16 == 0) put<COMMON>(scales + first / 32 + byte / 16, to_halves(scale, 0.0f));
        }
        return;
    }
    ROLLED for (u32 i = lane_id(); i < dim; i += 32) {
        float value = values[i];
        if (!has_scales(kind)) {
            put<COMMON>(reinterpret_cast<u16*>(start) + first + i, kind == CELL_F16 ? to_halves(value, 0.0f) : to_bf16(value));
            continue;
        }
        float scale = warp_max(fabsf(value)) / 127.0f;
        put<COMMON>(start + first + i, __float2int_rn(scale > 0.0f ? value / scale : 0.0f));
        if (lane_id() == 0) put<COMMON>(scales + (first + i) / 32, to_halves(scale, 0.0f));
    }
}

// A whole RopeStore op but for its output. Without a store, K and V have no heads.
struct Rotation {
    Heads q, k, v;
    Rope rope;
    // A row's place is its page * PAGE_CELLS + its cell in the page.
    const u32 *positions, *places;
    // If present, it says for each pair which of several lists of positions turns it.
    const float* axes;
    Cells keys, values;

    enum Of { Q, K, V };

    // Leaves the head in `x`, normalised and rotated. One of K or V also goes to the row's cell.
    template <bool COMMON>
    INLINE void apply(Of of, u32 row, u32 rows, u32 head, u32 dim, float* x) const {
        Heads own = q;
        if (of == K) own = k;
        if (of == V) own = v;
        u32 lane = lane_id(), place = read_constant(places + row), pairs = of == V ? 0 : rope.pairs;
        float position = float(read_constant(positions + row)), squares = 0.0f;
        for (u32 i = lane; i < dim; i += 32) {
            x[i] = own.from.load(row, head * own.stride + i);
            squares += x[i] * x[i];
        }
        if (own.norm.weight) {
            float factor = inverse_rms(warp_sum(squares), dim, own.norm.eps);
            for (u32 i = lane; i < dim; i += 32) x[i] *= factor * read_constant(own.norm.weight + i);
        }
        if (of == Q && rope.period) {
            float factor = 1.0f + rope.slope / LOG2_E * fast_log2(float(1 + read_constant(positions + row) / rope.period));
            ROLLED for (u32 i = lane; i < dim; i += 32) x[i] *= factor;
        }
        __syncwarp();
        _Pragma("unroll 2") for (u32 pair = lane; pair < pairs; pair += 32) {
            u32 i = rope.adjacent ? 2 * pair : pair, j = i + (rope.adjacent ? 1 : pairs);
            if (axes) position = float(read_constant(positions + int(read_constant(axes + pair)) * rows + row));
            float angle = within_a_turn(__fmul_rn(position, read_constant(rope.frequencies + pair)));
            float sine = rope.magnitude * fast_sin(angle), cosine = rope.magnitude * fast_cos(angle), a = x[i], b = x[j];
            // Two kernels must give the same bits here, so the assembler has no choice of which product to fuse.
            x[i] = fmaf(a, cosine, -__fmul_rn(b, sine));
            x[j] = fmaf(a, sine, __fmul_rn(b, cosine));
        }
        __syncwarp();
        Cells cells = keys;
        if (of == V) cells = values;
        if (of != Q) store<COMMON>(cells, place, head, dim, x);
    }
};
