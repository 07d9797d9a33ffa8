// Sixteen fields of two bits, one to a byte.
fn fields_X(word: u32) -> vec4<u32> {
    let bytes = (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    let apart = bytes | (bytes << vec4(12u));
    return (apart | (apart << vec4(6u))) & vec4(0x03030303u);
}

// The body, in bytes: codes 16, in order.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    return Chunk(fields_X(word_X(b + 2 * c)), fields_X(word_X(b + 2 * c + 1)), vec2(d), vec2(d));
}
