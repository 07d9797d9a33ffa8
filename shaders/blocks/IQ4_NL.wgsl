// The body, in bytes: nibbles 16, which index the codebook. MXFP4 is the same with its own codebook.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let q = quad_X(b);
    return Chunk(look_up(quad_X(0), q & NIBBLES), look_up(quad_X(0), plane(q, 4, 4)), vec2(d), vec2(0.0));
}
