// The ops that treat every column alike, and gathering the output rows and those of media tokens.
// A thread for each value.

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = id.x;
    let row = id.y;
    if i >= p.out.y { return; }
    var y: f32;
    switch p.kind {
        case 0u: { y = arena[at(p.a, row_of_output(row)) + i]; }
        case 1u: { y = glu(p.glu, p.alpha, p.limit, arena[at(p.a, row) + i], arena[at(p.b, row) + i]); }
        case 2u: { y = arena[at(p.a, row) + i] + arena[at(p.b, row) + i] * sigmoid(arena[at(p.c, row)]); }
        case 3u: { y = arena[select(at(p.b, row) + i - p.a_width, at(p.a, row) + i, i < p.a_width)]; }
        case 4u: { y = soft_cap(arena[at(p.a, row) + i], p.cap); }
        case 5u: { y = activated(p.activation, arena[at(p.a, row) + i]); }
        case 6u: { y = arena[at(p.a, row) + i] + arena[at(p.b, row) + i]; }
        case 7u: { y = arena[at(p.a, row) + i] * arena[at(p.b, row) + i / (p.a_width / p.b_width)]; }
        case 9u: { y = clamp(arena[at(p.a, row) + i], p.low, p.cap); }
        case 10u: {
            let column = vector(p.columns + i);
            let j = u32(max(column, 0.0));
            y = select(arena[select(at(p.b, row) + j - p.a_width, at(p.a, row) + j, j < p.a_width)], 0.0, column < 0.0);
        }
        default: { y = arena[select(at(p.out, row), at(p.a, row), is_media(row)) + i]; }
    }
    arena[at(p.out, row) + i] = y;
}
