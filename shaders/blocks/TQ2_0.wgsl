// The body, in bytes: codes 64.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let q = b + c / 4 * 8;
    return Chunk(plane(quad_X(q), c % 4 * 2, 2), plane(quad_X(q + 4), c % 4 * 2, 2), vec2(d), vec2(d));
}
