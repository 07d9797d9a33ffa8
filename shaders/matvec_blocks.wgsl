// How matvec.wgsl holds a chunk of a quantised weight, and multiplies it by the activations that it has taken.

fn load_X(row: u32, index: u32) -> Chunk {
    return chunk_X(row, index);
}

fn product_X(chunk: Chunk) -> f32 {
    return chunk_product(chunk);
}
