// out = scale * (residual + rms(x) + bias), with silu(gate) as a factor before or after. If CENTRED, the mean of x is
// first taken off. A workgroup takes a group of a row.

fn gated(value: f32, row: u32, column: u32, before: bool) -> f32 {
    if p.gate.x == NONE || before != (p.gate_before != 0) { return value; }
    return value * silu(arena[at(p.gate, row) + column]);
}

@compute @workgroup_size(LANES)
fn main(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let row = id.y;
    let end = (id.x + 1) * p.group;
    var mean = 0.0;
    if CENTRED {
        for (var i = id.x * p.group + t.lane; i < end; i += LANES) { mean += gated(arena[at(p.x, row) + i], row, i, true); }
        stash_sum(t, 1, vec4(mean));
        workgroupBarrier();
        mean = total(t, 1).x / f32(p.group);
    }
    var squares = 0.0;
    for (var i = id.x * p.group + t.lane; i < end; i += LANES) {
        let value = gated(arena[at(p.x, row) + i], row, i, true) - mean;
        squares += value * value;
    }
    let factor = inverse_rms(t, squares, p.group, p.eps);
    for (var i = id.x * p.group + t.lane; i < end; i += LANES) {
        var y = (gated(arena[at(p.x, row) + i], row, i, true) - mean) * factor * vector(p.weight + i);
        if p.bias != NONE { y += vector(p.bias + i); }
        y = gated(y, row, i, false);
        if p.residual.x != NONE { y += arena[at(p.residual, row) + i]; }
        arena[at(p.out, row) + i] = p.scale * y;
    }
}
