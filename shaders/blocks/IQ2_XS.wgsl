// The body, in bytes: entries of 9 index bits and 7 sign bits 64, scale nibbles 8.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let e = vec2(word_X(b + 2 * c), word_X(b + 2 * c + 1)).xxyy >> vec4(0u, 16u, 0u, 16u);
    let low = with_signs(octets_X(e.x & 511, e.y & 511), even_signs(e.x >> 9, e.y >> 9));
    let high = with_signs(octets_X(e.z & 511, e.w & 511), even_signs(e.z >> 9, e.w >> 9));
    let nibbles = byte_X(b + 16, c);
    return Chunk(low, high, d * (0.5 + vec2(f32(nibbles & 15), f32(nibbles >> 4))) * 0.25, vec2(0.0));
}
