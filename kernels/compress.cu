// For each column, the mean of a block's rows so far, weighted by a softmax of scores + bias. Block x takes a span by its
// first tile, and a thread one column, with its running softmax in registers. Bound by latency.
#include "activation.cuh"

struct Running {
    float mean, log_total;

    INLINE void add(float x, float score, bool is_first) {
        float lead = score - log_total;
        mean = is_first ? x : mean + sigmoid(lead) * (x - mean);
        log_total = is_first ? score : log_total + softplus(lead);
    }
};

// Blocks overlap if `x` is twice as wide as `out`.
KERNEL(128) compress(View out, View x, View scores, const float* bias, const Tile* tiles, States states, u32 block) {
    u32 column = blockIdx.y * blockDim.x + threadIdx.x, width = out.width;
    Tile tile = tiles[blockIdx.x];
    if (column >= width || tile.rows_before > 0) return;
    bool overlaps = x.width > width;
    Running own = {}, next = {};
    if (tile.state_from != NO_STATE) {
        const float* from = states.in(tile.state_from) + column;
        own = {from[0], from[width]};
        if (overlaps) next = {from[2 * width], from[3 * width]};
    }
    _Pragma("unroll 2") for (u32 done = 0; done < tile.span_rows; done++) {
        u32 row = tile.first_row + done, cell = tile.first_cell + done, place = cell & (block - 1);
        auto add = [&](Running& to, u32 at, bool is_first) {
            to.add(x.read(row, at), scores.read_or_zero(row, at) + __ldg(bias + place * x.width + at), is_first);
        };
        bool inherits = overlaps && cell > 0;
        if (place == 0 && inherits) own = next;
        add(own, x.width - width + column, place == 0 && !inherits);
        if (overlaps) add(next, column, place == 0);
        out.row(row)[column] = own.mean;
    }
    float* to = states.in(tile.state_to) + column;
    to[0] = own.mean;
    to[width] = own.log_total;
    if (!overlaps) return;
    to[2 * width] = next.mean;
    to[3 * width] = next.log_total;
}
