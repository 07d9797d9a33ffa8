// out = residual + scale * y, with y = scales * weight * norm(x) + bias, or with GLU y = glu(that of a, that of b).
// This is what matvec.wgsl and gemm.wgsl share. Without GLU, a and b are two runs of rows that may differ in type.
//
// A *slot* is a row of the output. For experts it is one choice of one token, or without a route one of its heads,
// and the weights hold `p.experts`
// matrices from `p.first_expert` on. The norm's factor is applied to the finished sums, so x is read only once.

var<private> squares: f32;

// Four columns of a slot's input, times the norm's weights. It adds to `squares`.
fn activations(slot: u32, column: u32) -> vec4<f32> {
    var four = arena4(at(p.x, slot / p.slots_per_input) + column);
    if RAGGED { four = select(vec4(0.0), four, column + vec4(0u, 1u, 2u, 3u) < vec4(p.cols)); }
    if p.norm == NONE { return four; }
    squares += dot(four, four);
    return four * vector4(p.norm + column);
}

fn norm_factor(all_squares: f32) -> f32 {
    return select(inverseSqrt(all_squares / f32(p.cols) + p.eps), 1.0, p.norm == NONE);
}

fn finished(sum: f32, scales: u32, bias: u32, row: u32) -> f32 {
    var y = sum;
    if scales != NONE { y *= vector(scales + row); }
    if bias != NONE { y += vector(bias + row); }
    return y;
}

fn write(slot: u32, column: u32, y: f32) {
    var result = p.scale * y;
    if p.residual.x != NONE { result += arena[at(p.residual, slot) + p.first_column + column]; }
    arena[at(p.out, slot) + p.first_column + column] = result;
}

fn write_glu(slot: u32, expert: u32, row: u32, gate: f32, up: f32) {
    let i = expert * p.rows_a + row;
    if row < p.rows_a {
        let y = vec2(finished(gate, p.scales_a, p.bias_a, i), finished(up, p.scales_b, p.bias_b, i));
        write(slot, row, glu(p.glu, p.alpha, p.limit, y.x, y.y));
    }
}

fn write_plain(slot: u32, expert: u32, in_b: bool, row: u32, sum: f32) {
    if in_b {
        if row < p.rows_b { write(slot, p.rows_a + row, finished(sum, p.scales_b, p.bias_b, row)); }
    } else if row < p.rows_a {
        write(slot, row, finished(sum, p.scales_a, p.bias_a, expert * p.rows_a + row));
    }
}
