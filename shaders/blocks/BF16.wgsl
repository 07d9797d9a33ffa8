fn eight_X(row: u32, i: u32) -> mat2x4<f32> {
    let q = weights_X[row + i];
    let shifts = vec4(16u, 0u, 16u, 0u);
    let high = vec4(0xffff0000u);
    return mat2x4(bitcast<vec4<f32>>((q.xxyy << shifts) & high), bitcast<vec4<f32>>((q.zzww << shifts) & high));
}
