// The body, in bytes: indices 64, then for each chunk four times 7 sign bits and a scale nibble 4.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let rest = word_X(b + 16 + c);
    let low = with_signs(quartets_X(unpack4xU8(word_X(b + 2 * c))), even_signs(rest, rest >> 7));
    let high = with_signs(quartets_X(unpack4xU8(word_X(b + 2 * c + 1))), even_signs(rest >> 14, rest >> 21));
    return Chunk(low, high, vec2(d * (0.5 + f32(rest >> 28)) * 0.5), vec2(0.0));
}
