// The body, in bytes: scale and min nibbles 16, codes 64, d 2, dmin 2.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let dm = unpack2x16float(word_X(b + 20));
    let both = vec2(short_X(b, c)) >> vec2(0u, 8u);
    let q = b + 4 + c / 4 * 8;
    let scale = dm.x * vec2<f32>(both & vec2(15u));
    let offset = dm.y * vec2<f32>((both >> vec2(4u)) & vec2(15u));
    return Chunk(plane(quad_X(q), c % 4 * 2, 2), plane(quad_X(q + 4), c % 4 * 2, 2), scale, offset);
}
