// The body, in bytes: for each chunk: indices 4, four times 7 sign bits and a scale nibble 4.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let i = unpack4xU8(word_X(b + 2 * c));
    let rest = word_X(b + 2 * c + 1);
    let low = with_signs(octets_X(i.x, i.y), even_signs(rest, rest >> 7));
    let high = with_signs(octets_X(i.z, i.w), even_signs(rest >> 14, rest >> 21));
    return Chunk(low, high, vec2(d * (0.5 + f32(rest >> 28)) * 0.25), vec2(0.0));
}
