// The body, in bytes: low index bytes 32, high index nibbles 16, four times four 3-bit scales and a nibble of d.
// The codebook is that of IQ1_S.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let tops = (vec2(word_X(b + 12), word_X(b + 13)).xxyy >> vec4(12u, 28u, 12u, 28u)) & vec4(15u);
    let whole = unpack2x16float(dot(tops, vec4(1u, 16u, 256u, 4096u))).x;
    let three = (vec2(short_X(b + 12, c / 2) >> (c % 2 * 6)) >> vec2(0u, 3u)) & vec2(7u);
    let i = unpack4xU8(word_X(b + c)) + 256 * ((vec4(short_X(b + 8, c)) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u));
    return Chunk(octets_X(i.x, i.y), octets_X(i.z, i.w), whole * vec2<f32>(2 * three + 1) * 0.125, vec2(0.0));
}
