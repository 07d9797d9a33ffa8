fn four_X(row: u32, i: u32) -> vec4<f32> {
    return vec4(unpack2x16float(word_X(row + 2 * i)), unpack2x16float(word_X(row + 2 * i + 1)));
}
