// The body, in bytes: d 2, dmin 2, scales and mins 12, nibbles 128.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let s = k_scale(quad_X(b), c);
    let q = b + 4 + c / 2 * 8;
    return Chunk(plane(quad_X(q), c % 2 * 4, 4), plane(quad_X(q + 4), c % 2 * 4, 4), s.xx, s.yy);
}
