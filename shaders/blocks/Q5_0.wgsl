// The body, in bytes: fifth bits 4, nibbles 16.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let fifth = word_X(b);
    let q = quad_X(b + 1);
    return Chunk((q & NIBBLES) + 16 * spread(fifth), plane(q, 4, 4) + 16 * spread(fifth >> 16), vec2(d), vec2(16.0 * d));
}
