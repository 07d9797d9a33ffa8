// The body, in bytes: low index bytes 32, then for each chunk four times 3 index bits, 3 scale bits and the shift's sign.
// The codebook has each point in eighths, shifted up and, 2048 entries later, down.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let head = short_X(b + 8, c);
    let i = unpack4xU8(word_X(b + c)) + 256 * ((vec4(head) >> vec4(0u, 3u, 6u, 9u)) & vec4(7u)) + 2048 * (head >> 15);
    let scale = d * f32(2 * extractBits(head, 12u, 3u) + 1) * 0.125;
    return Chunk(octets_X(i.x, i.y), octets_X(i.z, i.w), vec2(scale), vec2(0.0));
}
