// A float weight, whose file in blocks/ gives `four_X(row's first word, i)`. Rows are padded to whole chunks.

fn values_X(row: u32, index: u32) -> Values {
    var values: Values;
    for (var i = 0u; i < 8; i++) { values[i] = four_X(row_X(row), 8 * index + i); }
    return values;
}

fn product_X(row: u32, index: u32) -> f32 {
    var sum = vec4(0.0);
    for (var i = 0u; i < 8; i++) { sum += four_X(row_X(row), 8 * index + i) * x[i]; }
    return dot(sum, vec4(1.0));
}
