// The body, in bytes: codes 32.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    return Chunk(quad_X(b), quad_X(b + 4), vec2(d), vec2(0.0));
}
