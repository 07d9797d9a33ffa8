// The body, in bytes: low index bytes 32, signs 32, high index bits 8, scale nibbles 8.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let i = unpack4xU8(word_X(b + c)) + 256 * ((vec4(byte_X(b + 16, c)) >> vec4(0u, 2u, 4u, 6u)) & vec4(3u));
    let signs = word_X(b + 8 + c);
    let nibbles = byte_X(b + 18, c);
    let scale = d * (0.5 + vec2(f32(nibbles & 15), f32(nibbles >> 4))) * 0.25;
    return Chunk(with_signs(octets_X(i.x, i.y), signs), with_signs(octets_X(i.z, i.w), signs >> 16), scale, vec2(0.0));
}
