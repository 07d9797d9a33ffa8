// What every kernel starts with: its bindings, the step's layout and the activation functions.
//
// The host puts `struct Params` and the kernel's constants in front. A `vec2<u32>` parameter is a view of the arena:
// its first float and its row stride. A `u32` that names a vector is its place in `vectors`. NONE marks either absent.

@group(0) @binding(0) var<uniform> p: Params;
// [rows, outputs, where the output rows are listed, where the spans are listed], then (token, position, span) for
// each row, then how many runs of logits to pick, then those lists and the spans.
@group(0) @binding(1) var<storage, read> step: array<u32>;
@group(0) @binding(2) var<storage, read_write> arena: array<f32>;
// Four at a time, since a GPU loads 16 bytes as cheaply as 4.
@group(0) @binding(3) var<storage, read> vectors: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read> weights_a: array<vec4<u32>>;
@group(0) @binding(5) var<storage, read> weights_b: array<vec4<u32>>;
// Binding 6 is `pool`, some heads of one layer's cache as [page][...]. Each kernel declares it in the width it needs.

const NONE = 0xffffffffu;
const LANES = 64u;
const PAGE_CELLS = 32u;
const LOWEST = -1e30;

// A loop's count. A GPU unrolls the loop, so that its loads overlap. An adapter that is really the CPU would spend
// seconds compiling that, so there a zero that only the step knows hides the count.
fn turns(count: u32) -> u32 {
    if UNROLL { return count; }
    return count + (step[0] >> 31);
}

fn at(view: vec2<u32>, row: u32) -> u32 {
    return view.x + row * view.y;
}

fn arena4(i: u32) -> vec4<f32> {
    return vec4(arena[i], arena[i + 1], arena[i + 2], arena[i + 3]);
}

fn vector(i: u32) -> f32 {
    return vectors[i / 4][i % 4];
}

// `i` is a multiple of 4.
fn vector4(i: u32) -> vec4<f32> {
    return vectors[i / 4];
}

fn token_of(row: u32) -> u32 {
    return step[4 + 3 * row];
}

fn position_of(row: u32) -> u32 {
    return step[5 + 3 * row];
}

struct Span {
    first_row: u32,
    rows: u32,
    start: u32,
    bidirectional: bool,
    // State slots; `before` is NONE for a sequence's first rows.
    before: u32,
    after: u32,
    // For each group: where its page table would have page 0, and into how many parts its attention is split.
    groups: u32,
}

fn span_at(i: u32) -> Span {
    return Span(step[i], step[i + 1], step[i + 2], step[i + 3] != 0, step[i + 4], step[i + 5], i + 6);
}

fn span_number(index: u32) -> Span {
    return span_at(step[step[3] + index]);
}

fn span_of(row: u32) -> Span {
    return span_at(step[6 + 3 * row]);
}

fn page_of(span: Span, group: u32, cell: u32) -> u32 {
    return step[step[span.groups + 2 * group] + cell / PAGE_CELLS];
}

// Arguments are clamped because WGSL leaves an overflow's result open.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

fn soft_cap(x: f32, cap: f32) -> f32 {
    return cap * tanh(clamp(x / cap, -10.0, 10.0));
}

// `kind` is 0 for SiLU, 1 for GELU, and 2 for the clamped form.
fn glu(kind: u32, alpha: f32, limit: f32, gate: f32, up: f32) -> f32 {
    switch kind {
        case 0u: { return silu(gate) * up; }
        case 1u: { return gate * sigmoid(1.5957691 * (gate + 0.044715 * gate * gate * gate)) * up; }
        default: { return min(gate, limit) * sigmoid(alpha * min(gate, limit)) * (clamp(up, -limit, limit) + 1.0); }
    }
}
