// The body, in bytes: signs 16.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let bits = word_X(b + c);
    return Chunk(spread(bits), spread(bits >> 16), vec2(2.0 * d), vec2(d));
}
