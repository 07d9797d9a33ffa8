// A float weight, whose file in blocks/ gives `eight_X(row's first quad, i)`. Rows are padded to whole chunks.

fn values_X(row: u32, index: u32) -> Values {
    var values: Values;
    for (var i = 0u; i < 4; i++) {
        let eight = eight_X(row_X(row) / 4, 4 * index + i);
        values[2 * i] = eight[0];
        values[2 * i + 1] = eight[1];
    }
    return values;
}
