// What every kernel starts with: its bindings, the step's layout and the activation functions.
//
// The host puts `struct Params` and the kernel's constants in front. A `vec2<u32>` parameter is a view of the arena:
// its first float and its row stride. A `u32` that names a vector is its place in `vectors`. NONE marks either absent.

@group(0) @binding(0) var<uniform> p: Params;
// Laid out as src/backend/step_layout.rs says.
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

// One of the lists that have a word for each row.
fn of_row(list: u32, row: u32) -> u32 {
    return step[4 + list * step[0] + row];
}

fn position_of(row: u32, axis: u32) -> u32 {
    return of_row(1 + axis, row);
}

fn is_media(row: u32) -> bool {
    return of_row(4, row) != 0;
}

fn row_of_output(output: u32) -> u32 {
    return of_row(6, output);
}

fn scored_token(output: u32) -> u32 {
    return of_row(6, step[1] + output);
}

// The row's page * PAGE_CELLS + its cell in the page.
fn place_of(row: u32, group: u32) -> u32 {
    return of_row(6 + group, 2 * step[1] + row);
}

struct Span {
    first_row: u32,
    rows: u32,
    start: u32,
    // Every row may see as far as this cell: a bidirectional span's last, and otherwise 0.
    common_cell: u32,
    // State slots; `before` is NONE for a sequence's first rows.
    before: u32,
    after: u32,
    // For each group, where its page table would have page 0.
    tables: u32,
}

// From the span's first tile.
fn span_at(tile: u32) -> Span {
    return Span(step[tile], step[tile + 5], step[tile + 2], step[tile + 3], step[tile + 6], step[tile + 7], step[tile + 8]);
}

fn span_number(index: u32) -> Span {
    return span_at(step[step[3] + index]);
}

fn span_of(row: u32) -> Span {
    return span_at(of_row(5, row));
}

fn page_of(span: Span, group: u32, cell: u32) -> u32 {
    return step[step[span.tables + group] + cell / PAGE_CELLS];
}

// Arguments are clamped because WGSL leaves an overflow's result open.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

fn softplus(x: f32) -> f32 {
    let e = exp(-min(abs(x), 80.0));
    // log is too coarse near 1.
    return max(x, 0.0) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e / 3.0)), e < 0.03);
}

// An index that is kept as a float.
fn whole(x: f32) -> u32 {
    return u32(max(x, 0.0));
}

fn soft_cap(x: f32, cap: f32) -> f32 {
    return cap * tanh(clamp(x / cap, -10.0, 10.0));
}

// `kind` is 0 for SiLU, 1 for GELU, 2 for the clamped form, and 3 for the limited one, whose gate `alpha` limits.
fn glu(kind: u32, alpha: f32, limit: f32, gate: f32, up: f32) -> f32 {
    switch kind {
        case 0u: { return silu(gate) * up; }
        case 1u: { return gate * sigmoid(1.5957691 * (gate + 0.044715 * gate * gate * gate)) * up; }
        case 3u: { return silu(min(gate, alpha)) * clamp(up, -limit, limit); }
        default: { return min(gate, limit) * sigmoid(alpha * min(gate, limit)) * (clamp(up, -limit, limit) + 1.0); }
    }
}

// With Abramowitz and Stegun's formula 7.1.26 for the error function.
fn gelu_erf(x: f32) -> f32 {
    let z = min(abs(x) * 0.70710678, 9.0);
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return max(x, 0.0) - 0.5 * abs(x) * series * exp(-z * z);
}

// `activation` is numbered as in src/program/op.rs.
fn activated(activation: u32, x: f32) -> f32 {
    switch activation {
        case 1u: { return silu(x); }
        case 2u: { return glu(1, 0.0, 0.0, x, 1.0); }
        case 3u: { return gelu_erf(x); }
        case 4u: { return max(x, 0.0) * x; }
        case 5u: { return soft_cap(x, 1.0); }
        case 6u: { return sigmoid(x); }
        case 7u: { return softplus(x); }
        default: { return x; }
    }
}
