// For each column, the mean of a block's rows so far, weighted by a softmax of scores + bias. A thread takes one column
// of one span. A running softmax is a mean and the logarithm of its weights' sum, and a page of `pool` has one for the
// row's own block and, if blocks overlap, one for the next.

@group(0) @binding(6) var<storage, read_write> pool: array<f32>;

fn add(running: vec2<f32>, row: u32, place: u32, column: u32, is_first: bool) -> vec2<f32> {
    let x = arena[at(p.x, row) + column];
    var score = vector(p.bias + place * p.inputs + column);
    if p.scores.x != NONE { score += arena[at(p.scores, row) + column]; }
    if is_first { return vec2(x, score); }
    let lead = score - running.y;
    return running + vec2(sigmoid(lead) * (x - running.x), softplus(lead));
}

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let width = p.out.y;
    if id.x >= width { return; }
    let span = span_number(id.y);
    let overlaps = p.inputs > width;
    let kept = 2 * p.inputs / width;
    var state = vec4(0.0);
    for (var i = 0u; i < kept && span.before != NONE; i++) { state[i] = pool[(span.before * kept + i) * width + id.x]; }
    for (var done = 0u; done < span.rows; done++) {
        let row = span.first_row + done;
        let place = (span.start + done) % p.block;
        let inherits = overlaps && span.start + done > 0;
        let before = select(state.xy, state.zw, place == 0 && inherits);
        let own = add(before, row, place, p.inputs - width + id.x, place == 0 && !inherits);
        state = vec4(own, state.zw);
        if overlaps { state = vec4(own, add(state.zw, row, place, id.x, place == 0)); }
        arena[at(p.out, row) + id.x] = own.x;
    }
    for (var i = 0u; i < kept; i++) { pool[(span.after * kept + i) * width + id.x] = state[i]; }
}
