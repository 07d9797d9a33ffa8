// A quantised weight, whose file in blocks/ gives `unpack_X(body, chunk in the block, odd bytes as a scale)`.

fn chunk_X(row: u32, index: u32) -> Chunk {
    let block = index / CHUNKS_X;
    let odd = row_X(row) + p.cols / (32 * CHUNKS_X) * BODY_X;
    var d = 0.0;
    if ODD_X == 2 {
        d = unpack2x16float(short_X(odd, block)).x;
    } else if ODD_X == 1 {
        // Half of an E8M0 scale, for MXFP4's doubled codes.
        d = 0.5 * bitcast<f32>(byte_X(odd, block) << 23);
    }
    return unpack_X(row_X(row) + block * BODY_X, index % CHUNKS_X, d);
}

fn values_X(row: u32, index: u32) -> Values {
    return expand(chunk_X(row, index));
}
