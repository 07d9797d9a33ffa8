// Normalising and rotating one head in workgroup memory.

var<workgroup> head: array<f32, DIM>;

// The angle, less whole turns. sin and cos are only accurate near zero and float arithmetic may be reordered, so the
// mantissa is multiplied by 2^64 / 2pi in integers.
fn reduced(angle: f32) -> f32 {
    if angle < 1.0 { return angle; }
    let bits = bitcast<u32>(angle);
    let mantissa = (bits & 0x7fffff) | 0x800000;
    let shift = 150 - min(bits >> 23, 150u);
    let low = (0x9391054au >> shift) | ((0x28be60dbu << 1) << (31 - shift));
    let turns = mantissa * (0x28be60dbu >> shift) + u32(f32(mantissa) * f32(low) * 0x1p-32);
    return f32(bitcast<i32>(turns)) * (6.283185307 * 0x1p-32);
}

// From the arena, normalised unless `norm` is NONE.
fn load_head(t: Thread, source: u32, norm: u32, eps: f32) {
    var squares = 0.0;
    for (var i = t.lane; i < DIM; i += LANES) { squares += arena[source + i] * arena[source + i]; }
    let factor = inverse_rms(t, squares, DIM, eps);
    for (var i = t.lane; i < DIM; i += LANES) {
        head[i] = arena[source + i];
        if norm != NONE { head[i] *= factor * vector(norm + i); }
    }
    workgroupBarrier();
}

fn rotate(pair: u32, position: u32) {
    let i = select(vec2(pair, pair + p.pairs), vec2(2 * pair, 2 * pair + 1), p.adjacent != 0);
    let frequency = vector(p.frequencies + pair);
    let angle = sign(frequency) * reduced(f32(position) * abs(frequency));
    let turn = p.magnitude * vec2(cos(angle), sin(angle));
    let before = vec2(head[i.x], head[i.y]);
    head[i.x] = before.x * turn.x - before.y * turn.y;
    head[i.y] = before.x * turn.y + before.y * turn.x;
}
