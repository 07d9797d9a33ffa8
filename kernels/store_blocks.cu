// Normalises a row and rotates it to the first cell of its block. A row that ends a block or a page also writes its entry.
// Block x takes row x, and a thread two values: a pair of the rotation, or two of those that stay. Bound by latency.
#include "rope_store.cuh"
#include "sparse.cuh"

KERNEL(288) store_blocks(View out, View x, Rms norm, Rope rope, StepRows step, Entries entries) {
    __shared__ float by_warp[32];
    u32 row = blockIdx.x, cell = step.cell(row), pair = threadIdx.x;
    bool real = 2 * pair < x.width, turns = pair < rope.pairs, in_halves = turns && !rope.adjacent;
    u32 i = in_halves ? pair : 2 * pair, j = i + (in_halves ? rope.pairs : 1);
    float a = real ? x.read(row, i) : 0.0f, b = real ? x.read(row, j) : 0.0f;
    float factor = inverse_rms(warp_sum(across_warps(warp_sum(a * a + b * b), by_warp)), x.width, norm.eps);
    if (!real) return;
    if (norm.weight) {
        a *= factor * __ldg(norm.weight + i);
        b *= factor * __ldg(norm.weight + j);
    }
    float2 turned = {a, b};
    if (turns) {
        float angle = within_a_turn(__fmul_rn(float(cell & ~(entries.block - 1)), __ldg(rope.frequencies + pair)));
        float sine = rope.magnitude * fast_sin(angle), cosine = rope.magnitude * fast_cos(angle);
        turned = {a * cosine - b * sine, a * sine + b * cosine};
    }
    out.row(row)[i] = turned.x;
    out.row(row)[j] = turned.y;
    if ((cell + 1) % min(entries.block, PAGE_CELLS)) return;
    u16* entry = entries.of_cell(step, row, cell, x.width);
    u32 halves = to_halves(turned.x, turned.y);
    entry[i] = halves;
    entry[j] = halves >> 16;
}
