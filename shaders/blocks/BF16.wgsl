fn four_X(row: u32, i: u32) -> vec4<f32> {
    let pairs = vec2(word_X(row + 2 * i), word_X(row + 2 * i + 1));
    return bitcast<vec4<f32>>((pairs.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}
