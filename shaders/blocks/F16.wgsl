fn eight_X(row: u32, i: u32) -> mat2x4<f32> {
    let q = weights_X[row + i];
    return mat2x4(vec4(unpack2x16float(q.x), unpack2x16float(q.y)), vec4(unpack2x16float(q.z), unpack2x16float(q.w)));
}
