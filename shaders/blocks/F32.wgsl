fn four_X(row: u32, i: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(quad_X(row + 4 * i));
}
