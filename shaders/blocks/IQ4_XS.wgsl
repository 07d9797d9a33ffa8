// The body, in bytes: d 2, scale high bits 2, scale nibbles 4, nibbles 128.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let head = word_X(b);
    let six = extractBits(word_X(b + 1), 4 * c, 4u) + 16 * extractBits(head, 16 + 2 * c, 2u);
    let scale = unpack2x16float(head).x * (f32(six) - 32.0);
    let q = quad_X(b + 2 + 4 * c);
    return Chunk(look_up(quad_X(0), q & NIBBLES), look_up(quad_X(0), plane(q, 4, 4)), vec2(scale), vec2(0.0));
}
