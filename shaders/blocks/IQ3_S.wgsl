// The body, in bytes: low index bytes 64, high index bits 8, signs 32, scale nibbles 4.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let ninth = spread(byte_X(b + 16, c));
    let signs = word_X(b + 18 + c);
    let low = quartets_X(unpack4xU8(word_X(b + 2 * c)) + 256 * unpack4xU8(ninth.x));
    let high = quartets_X(unpack4xU8(word_X(b + 2 * c + 1)) + 256 * unpack4xU8(ninth.y));
    let scale = d * f32(1 + 2 * extractBits(word_X(b + 26), 4 * c, 4u));
    return Chunk(with_signs(low, signs), with_signs(high, signs >> 16), vec2(scale), vec2(0.0));
}
