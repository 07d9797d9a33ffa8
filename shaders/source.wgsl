// Reads one bound weight. The host includes this and the type's file in blocks/ once for each, with _X replaced.
//
// The buffer starts with the type's codebook, TABLE_X words. Each row has its blocks' bodies of BODY_X words, and then
// the ODD_X bytes that each block has beyond a whole number of words: its scale. A block is CHUNKS_X chunks.

fn word_X(i: u32) -> u32 {
    return weights_X[i / 4][i % 4];
}

// Where bodies are whole quads, the decoders ask only for aligned ones.
fn quad_X(i: u32) -> vec4<u32> {
    if BODY_X % 4 == 0 { return weights_X[i / 4]; }
    return quartets_X(i + vec4(0u, 1u, 2u, 3u));
}

fn byte_X(base: u32, i: u32) -> u32 {
    return (word_X(base + i / 4) >> (8 * (i % 4))) & 255;
}

fn short_X(base: u32, i: u32) -> u32 {
    return (word_X(base + i / 2) >> (16 * (i % 2))) & 65535;
}

// Two codebook entries of eight codes, or four of four.
fn octets_X(first: u32, second: u32) -> vec4<u32> {
    return quartets_X(2 * vec4(first, first, second, second) + vec4(0u, 1u, 0u, 1u));
}

fn quartets_X(i: vec4<u32>) -> vec4<u32> {
    return vec4(word_X(i.x), word_X(i.y), word_X(i.z), word_X(i.w));
}

fn row_X(row: u32) -> u32 {
    return TABLE_X + row * p.row_words_X;
}
