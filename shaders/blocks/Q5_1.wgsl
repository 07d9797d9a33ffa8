// The body, in bytes: d 2, m 2, fifth bits 4, nibbles 16.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let dm = unpack2x16float(word_X(b));
    let fifth = word_X(b + 1);
    let q = quad_X(b + 2);
    return Chunk((q & NIBBLES) + 16 * spread(fifth), plane(q, 4, 4) + 16 * spread(fifth >> 16), dm.xx, -dm.yy);
}
