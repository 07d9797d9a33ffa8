// The body, in bytes: d 2, m 2, nibbles 16.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let dm = unpack2x16float(word_X(b));
    let q = quad_X(b + 1);
    return Chunk(q & NIBBLES, plane(q, 4, 4), dm.xx, -dm.yy);
}
