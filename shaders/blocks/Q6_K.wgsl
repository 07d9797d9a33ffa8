// The body, in bytes: nibbles 128, high bits 64, signed scales 16.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let scale = d * codes(short_X(b + 48, c)).xy;
    let q = b + c / 4 * 16 + c % 2 * 8;
    let tops = b + 32 + c / 4 * 8;
    let low = plane(quad_X(q), (c & 2) * 2, 4) + 16 * plane(quad_X(tops), c % 4 * 2, 2);
    let high = plane(quad_X(q + 4), (c & 2) * 2, 4) + 16 * plane(quad_X(tops + 4), c % 4 * 2, 2);
    return Chunk(low, high, scale, 32.0 * scale);
}
