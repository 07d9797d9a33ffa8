// The body, in bytes: nibbles 16.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let q = quad_X(b);
    return Chunk(q & NIBBLES, plane(q, 4, 4), vec2(d), vec2(8.0 * d));
}
