// The body, in bytes: third bits 32, low bits 64, scale nibbles 8, scale high bits 4.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let nibbles = (vec2(short_X(b + 24, c % 4) >> (c / 4 * 4)) >> vec2(0u, 8u)) & vec2(15u);
    let tops = (vec2(short_X(b + 26, c % 2) >> (c / 2 * 2)) >> vec2(0u, 8u)) & vec2(3u);
    let scale = d * (vec2<f32>(nibbles + 16 * tops) - 32.0);
    let q = b + 8 + c / 4 * 8;
    let low = plane(quad_X(q), c % 4 * 2, 2) + 4 * plane(quad_X(b), c, 1);
    let high = plane(quad_X(q + 4), c % 4 * 2, 2) + 4 * plane(quad_X(b + 4), c, 1);
    return Chunk(low, high, scale, 4.0 * scale);
}
