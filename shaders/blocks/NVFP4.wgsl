// The body, in bytes: E4M3 scales 4, then for each 8 of nibbles, which index MXFP4's codebook.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    let bits = ((vec2(short_X(b, c)) >> vec2(0u, 8u)) & vec2(127u)) % 127;
    // Half of the scale, for the doubled codes. With an exponent of zero, the second term is the lesser.
    let normal = bitcast<vec2<f32>>((bits << vec2(20u)) + (119u << 23));
    let scale = min(normal, 2.0 * normal - 0.0078125);
    let q = quad_X(b + 1 + 4 * c);
    let shifts = vec4(0u, 0u, 4u, 4u);
    let low = look_up(quad_X(0), (q.xyxy >> shifts) & NIBBLES);
    return Chunk(low, look_up(quad_X(0), (q.zwzw >> shifts) & NIBBLES), scale, vec2(0.0));
}
