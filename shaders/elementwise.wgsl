// The ops that treat every column alike, and gathering the output rows. A thread for each value.

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = id.x;
    let row = id.y;
    if i >= p.out.y { return; }
    var y: f32;
    switch p.kind {
        case 0u: { y = arena[at(p.a, step[step[2] + row]) + i]; }
        case 1u: { y = glu(p.glu, p.alpha, p.limit, arena[at(p.a, row) + i], arena[at(p.b, row) + i]); }
        case 2u: { y = arena[at(p.a, row) + i] + arena[at(p.b, row) + i] * sigmoid(arena[at(p.c, row)]); }
        case 3u: { y = arena[select(at(p.b, row) + i - p.a_width, at(p.a, row) + i, i < p.a_width)]; }
        default: { y = soft_cap(arena[at(p.a, row) + i], p.cap); }
    }
    arena[at(p.out, row) + i] = y;
}
