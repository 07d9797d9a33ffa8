// out = scale * (residual + rms(x)), with silu(gate) as a factor before or after. A workgroup takes a group of a row.

fn gated(value: f32, row: u32, column: u32, before: bool) -> f32 {
    if p.gate.x == NONE || before != (p.gate_before != 0) { return value; }
    return value * silu(arena[at(p.gate, row) + column]);
}

@compute @workgroup_size(LANES)
fn main(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let row = id.y;
    let end = (id.x + 1) * p.group;
    var squares = 0.0;
    for (var i = id.x * p.group + t.lane; i < end; i += LANES) {
        let value = gated(arena[at(p.x, row) + i], row, i, true);
        squares += value * value;
    }
    let factor = inverse_rms(t, squares, p.group, p.eps);
    for (var i = id.x * p.group + t.lane; i < end; i += LANES) {
        var y = gated(gated(arena[at(p.x, row) + i], row, i, true) * factor * vector(p.weight + i), row, i, false);
        if p.residual.x != NONE { y += arena[at(p.residual, row) + i]; }
        arena[at(p.out, row) + i] = p.scale * y;
    }
}
