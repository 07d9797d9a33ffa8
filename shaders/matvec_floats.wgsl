// What matvec_blocks.wgsl gives, for a float weight. It goes only with dot_floats.wgsl.

fn load_X(row: u32, index: u32) -> Values {
    return values_X(row, index);
}

fn product_X(w: Values) -> f32 {
    let low = w[0] * x[0] + w[1] * x[1] + w[2] * x[2] + w[3] * x[3];
    let high = w[4] * x[4] + w[5] * x[5] + w[6] * x[6] + w[7] * x[7];
    return dot(low + high, vec4(1.0));
}
