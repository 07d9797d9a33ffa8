fn eight_X(row: u32, i: u32) -> mat2x4<f32> {
    return mat2x4(bitcast<vec4<f32>>(weights_X[row + 2 * i]), bitcast<vec4<f32>>(weights_X[row + 2 * i + 1]));
}
