// The body, in bytes: d 2, dmin 2, scales and mins 12, fifth bits 32, nibbles 128.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let s = k_scale(quad_X(b), c);
    let q = b + 12 + c / 2 * 8;
    let low = plane(quad_X(q), c % 2 * 4, 4) + 16 * plane(quad_X(b + 4), c, 1);
    let high = plane(quad_X(q + 4), c % 2 * 4, 4) + 16 * plane(quad_X(b + 8), c, 1);
    return Chunk(low, high, s.xx, s.yy);
}
