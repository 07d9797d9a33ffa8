// Hashes each row's last tokens to rows of a table, as `Ngrams` in src/program says. Bound by latency.
#include "common.cuh"

constexpr u32 MAX_NGRAM = 4;

// One of some `Integers`.
INLINE u64 integer(const float* digits, u32 index) {
    u64 value = 0;
    UNROLL for (u32 i = 0; i < 4; i++) value |= u64(u32(__ldg(digits + 4 * index + i))) << 16 * i;
    return value;
}

INLINE u32 whole(float value) { return u32(fmaxf(value, 0.0f)); }

// Block x takes a span by its first tile, and a thread one head. There are as many threads as heads, or a few more.
KERNEL(64) ngrams(View out, View tokens, const float* multipliers, const float* sizes, const float* offsets,
                  const Tile* tiles, States states, u32 order, u32 boundary) {
    Tile tile = tiles[blockIdx.x];
    if (tile.rows_before > 0) return;
    u32 heads = out.width / 2, head = min(threadIdx.x, heads - 1), length = 2 + head / (heads / (order - 1));
    u64 size = integer(sizes, head), offset = integer(offsets, head), factors[MAX_NGRAM];
    // Entry i is the token i rows back, plus one.
    float window[MAX_NGRAM] = {};
    UNROLL for (u32 i = 0; i < MAX_NGRAM; i++) {
        factors[i] = i < length ? integer(multipliers, i) : 0;
        if (i > 0 && i < order && tile.state_from != NO_STATE) window[i] = states.in(tile.state_from)[i - 1];
    }
    // The two slots may be one.
    __syncthreads();
    ROLLED for (u32 row = tile.first_row; row < tile.first_row + tile.span_rows; row++) {
        u32 token = whole(tokens.read(row, 0));
        window[0] = float(token + 1);
        u64 hash = 0;
        UNROLL for (u32 i = 0; i < MAX_NGRAM; i++) hash ^= factors[i] * (whole(window[i]) ? whole(window[i]) - 1 : boundary);
        u32 index = u32(offset + hash % size);
        if (threadIdx.x < heads) {
            out.row(row)[2 * head] = float(index >> 16);
            out.row(row)[2 * head + 1] = float(index & 0xFFFF);
        }
        UNROLL for (u32 i = MAX_NGRAM - 1; i > 0; i--) window[i] = token == boundary ? 0.0f : window[i - 1];
    }
    UNROLL for (u32 i = 1; i < MAX_NGRAM; i++)
        if (threadIdx.x == 0 && i < order) states.in(tile.state_to)[i - 1] = window[i];
}

// Turns each two columns of row x into the row that they name of a table of so many.
KERNEL(64) table_rows(u32* indices, View list, u32 rows) {
    u32 count = list.width / 2, row = blockIdx.x;
    ROLLED for (u32 i = threadIdx.x; i < count; i += blockDim.x)
        indices[row * count + i] = ((whole(list.read(row, 2 * i)) << 16) + whole(list.read(row, 2 * i + 1))) % rows;
}
