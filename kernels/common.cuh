// What every kernel uses. There are no CUDA headers: each instruction that C++ lacks is spelt out here or in mma.cuh.
// A struct that is a kernel's parameter has a twin of the same name in src/backend/cuda/params.rs, or for Tile in
// src/backend/step_layout.rs.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr u32 ALL_LANES = ~0u;
constexpr u32 PAGE_CELLS = 32;
constexpr float LOG2_E = 1.4426950408889634f;

extern __shared__ uint4 dynamic_shared[];

// Under dependent launch a kernel starts while the one before it runs. Until this call it may only prefetch and read
// constants, and it never uses `__ldg`. The host takes the comment marks away for that variant of a module.
INLINE void await_earlier_launches() {
    asm volatile("//sm_90 griddepcontrol.wait;\n//sm_90 griddepcontrol.launch_dependents;" ::: "memory");
}

// What no kernel writes: a weight, or a word that the host has sent. The qualifier is the default one, and is spelt out
// so that `tools/build-ptx check` can tell these loads from `__ldg`.
INLINE u32 read_constant(const u32* at) {
    u32 value;
    asm("ld.global.nc.L1::evict_normal.u32 %0, [%1];" : "=r"(value) : "l"(at));
    return value;
}

INLINE float read_constant(const float* at) { return __uint_as_float(read_constant(reinterpret_cast<const u32*>(at))); }

INLINE float4 read_constant(const float4* at) {
    float4 v;
    asm("ld.global.nc.L1::evict_normal.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(at));
    return v;
}

// What another block of this launch has written.
INLINE float read_published(const float* at) {
    float value;
    asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(at) : "memory");
    return value;
}

// Whether this is the last of `count` blocks to get here. If so, it may read what they have all written. `arrivals` is
// zero before and after.
INLINE bool arrives_last(u32* arrivals, u32 count) {
    __shared__ u32 earlier;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        earlier = atomicInc(arrivals, count - 1);
        __threadfence();
    }
    __syncthreads();
    return earlier == count - 1;
}

// Asks for a range to be brought to the L2 cache, as one of `threads`. Unlike a load, it gives nothing to wait for, so
// the assembler cannot make other loads wait for it by putting them on its scoreboard.
INLINE void prefetch(const void* first, u32 bytes, u32 thread, u32 threads) {
    ROLLED for (u32 at = 64 * thread; at < bytes; at += 64 * threads)
        asm volatile("prefetch.global.L2 [%0];" :: "l"(static_cast<const u8*>(first) + at));
}

// Columns of a row-major matrix. An absent view has no data.
struct View {
    float* data;
    u32 stride, width;

    INLINE float* row(u32 index) const { return data + u64(index) * stride; }
    // For a kernel that awaits earlier launches. Unlike `read`, it cannot move ahead of a store.
    INLINE float load(u32 index, u32 column) const { return row(index)[column]; }
    INLINE float load_or_zero(u32 index, u32 column) const { return data ? load(index, column) : 0.0f; }
    INLINE float read(u32 index, u32 column) const { return __ldg(row(index) + column); }
    INLINE float read_or_zero(u32 index, u32 column) const { return data ? read(index, column) : 0.0f; }
};

// A norm without a weight is absent.
struct Rms {
    const float* weight;
    float eps;
    u32 unused;
};

// Up to 64 rows of one span.
struct Tile {
    u32 first_row, rows;
    u32 first_cell;
    // Every row may see as far as this cell: a bidirectional span's last, and otherwise 0.
    u32 common_cell;
    u32 rows_before, span_rows;
    u32 state_from, state_to;
    // Where the step's words list the span's page table for each group.
    u32 tables;
};

INLINE Tile read_constant(const Tile* at) {
    Tile tile;
    UNROLL for (u32 i = 0; i < sizeof(Tile) / 4; i++)
        reinterpret_cast<u32*>(&tile)[i] = read_constant(reinterpret_cast<const u32*>(at) + i);
    return tile;
}

constexpr u32 NO_STATE = ~0u;

// One op's part of every page of recurrent state.
struct States {
    float* first;
    u64 page_floats;

    INLINE float* in(u32 page) const { return first + page * page_floats; }
};

// Numbered as `CacheType::DTYPES`.
enum CellKind : u32 { CELL_F16, CELL_Q8_0, CELL_Q4_0, CELL_BF16 };

INLINE bool has_scales(u32 kind) { return kind == CELL_Q8_0 || kind == CELL_Q4_0; }
// The bytes that the codes of so many values take, a multiple of 32.
INLINE u32 code_bytes(u32 kind, u32 values) { return kind == CELL_Q4_0 ? values / 2 : values; }
// Where the code of value `at` is. A byte of Q4_0 has value i of its block of 32 and, above it, value i + 16.
INLINE u32 code_place(u32 kind, u32 at) { return kind == CELL_Q4_0 ? at / 32 * 16 + at % 16 : at; }

// One layer's keys or values in every page of its group. A head's part of a page is [cell][dim] of 16-bit floats, or
// [cell][dim] of codes followed by [cell][dim / 32] of f16 scales.
struct Cells {
    u8* first;
    u64 page_bytes;
    u32 head_bytes, kind;

    INLINE u8* head(u32 page, u32 index) const { return first + page * page_bytes + index * head_bytes; }
};

// Weights that a later launch will read. Memory idles while a launch ends and the next begins, so each thread asks for
// its share of them to be brought to the L2 cache when it has no loads of its own left.
struct Ahead {
    const u8* first;
    u64 bytes;

    INLINE void fetch() const {
        u32 blocks = gridDim.x * gridDim.y * gridDim.z, block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        u32 own = (threadIdx.x / 32 * blocks + block) * 32 + threadIdx.x % 32;
        ROLLED for (u64 at = u64(own) * 64; at < bytes; at += u64(blocks) * blockDim.x * 64)
            asm volatile("prefetch.global.L2 [%0];" :: "l"(first + at));
    }
};

INLINE u32 lane_id() { return threadIdx.x % 32; }
INLINE u32 warp_id() { return threadIdx.x / 32; }
INLINE float infinity() { return __uint_as_float(0x7F800000); }

// The lane, asked for anew, so that what follows from it takes no registers throughout a loop.
INLINE u32 lane_anew() {
    u32 lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

#define APPROXIMATE(name, instruction)                              \
    INLINE float name(float x) {                                    \
        asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x));       \
        return x;                                                   \
    }
APPROXIMATE(fast_exp2, "ex2")
APPROXIMATE(fast_log2, "lg2")
APPROXIMATE(fast_reciprocal, "rcp")
APPROXIMATE(fast_rsqrt, "rsqrt")
APPROXIMATE(fast_sin, "sin")
APPROXIMATE(fast_cos, "cos")

INLINE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
INLINE float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }
INLINE float soft_cap(float x, float cap) { return cap * (2.0f * sigmoid(2.0f * x * fast_reciprocal(cap)) - 1.0f); }
INLINE float inverse_rms(float squares, u32 count, float eps) {
    return fast_rsqrt(squares * fast_reciprocal(float(count)) + eps);
}

// Every GLU is g * sigmoid(linear * g + cubic * g^3) * (u + shift), after clamping. With `linear` 0 it is absent.
struct Glu {
    float linear, cubic, gate_limit, up_limit, shift;

    INLINE float operator()(float gate, float up) const {
        // Comparisons, unlike fminf, keep a NaN.
        float g = gate > gate_limit ? gate_limit : gate, u = fabsf(up) > up_limit ? copysignf(up_limit, up) : up;
        return g * sigmoid(g * (linear + cubic * g * g)) * (u + shift);
    }
};

// The low 16 bits, as an f16.
INLINE float from_half(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
}

INLINE u32 to_halves(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Each nibble of `selectors`, from 0 to 7, picks one of the eight bytes.
INLINE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
    return picked;
}

// Four unsigned bytes as `scale * (byte - zero) + offset` in f16; `scale` and `offset` hold their value twice.
// A byte under the exponent 0x64 is the f16 1024 + byte, so no conversion is needed.
INLINE uint2 bytes_to_halves(u32 bytes, u32 zero, u32 scale, u32 offset) {
    auto convert = [&](u32 selectors) {
        u32 pair = pick_bytes(bytes, 0x64646464, selectors);
        asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"((0x6400 + zero) * 0x10001));
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scale), "r"(offset));
        return pair;
    };
    return {convert(0x4140), convert(0x4342)};
}

// Over each aligned run of LANES lanes.
template <u32 LANES = 32, class T>
INLINE T warp_sum(T value) {
    UNROLL for (u32 distance = 1; distance < LANES; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// Unlike fmaxf, it keeps a NaN, which rounding to an integer would otherwise hide.
INLINE float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

template <u32 LANES = 32>
INLINE float warp_max(float value) {
    UNROLL for (u32 distance = 1; distance < LANES; distance *= 2)
        value = larger(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Leaves each warp's value in `shared`, and gives lane i warp i's, or zero.
INLINE float across_warps(float value, float* shared) {
    if (lane_id() == 0) shared[warp_id()] = value;
    __syncthreads();
    return lane_id() < blockDim.x / 32 ? shared[lane_id()] : 0.0f;
}

// The sum of `value` over the block's earlier threads.
INLINE u32 sum_before(u32 value, u32* by_warp) {
    u32 running = value;
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        u32 earlier = __shfl_up_sync(ALL_LANES, running, distance);
        if (lane_id() >= distance) running += earlier;
    }
    if (lane_id() == 31) by_warp[warp_id()] = running;
    __syncthreads();
    return running - value + __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? by_warp[lane_id()] : 0);
}

// An integer that sorts as the float does. Adding zero makes -0 and 0 a tie.
INLINE u32 ordered(float value) {
    u32 bits = __float_as_uint(__fadd_rn(value, 0.0f));
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Elements `at` to `at + 3` of `count`, with zeros beyond the end.
template <bool CONSTANT>
INLINE float4 read_four(const float* values, u32 at, u32 count) {
    const float4* four = reinterpret_cast<const float4*>(values + at);
    if (at + 4 <= count && u64(values) % 16 == 0) return CONSTANT ? read_constant(four) : *four;
    auto one = [&](u32 i) { return at + i >= count ? 0.0f : CONSTANT ? read_constant(values + at + i) : values[at + i]; };
    return {one(0), one(1), one(2), one(3)};
}

// Four of a row's elements with the norm's weights for them.
struct Four {
    float4 values, weights = {1, 1, 1, 1};

    INLINE Four(const float* row, u32 width, const Rms& norm, u32 at) {
        values = read_four<false>(row, at, width);
        if (norm.weight) weights = read_four<true>(norm.weight, at, width);
    }

    // The caller applies the RMS, which `squares` gathers, later.
    INLINE float4 weighted(float& squares) const {
        const float4 &v = values, &w = weights;
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        return {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
    }
};

INLINE float largest(float4 v) { return larger(larger(fabsf(v.x), fabsf(v.y)), larger(fabsf(v.z), fabsf(v.w))); }
