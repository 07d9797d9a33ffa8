// The layout of a page of `p.kv_heads` heads: K then V, each [head][cell]. A cell is DIM f16 values, or DIM int8 codes
// followed by a word with an f16 scale for each 32. A LATENT layer has only K, which is also its V.

const K_WORDS = select(DIM / 2, DIM / 4 + DIM / 32, K_INT8);
const V_WORDS = select(select(DIM / 2, DIM / 4 + DIM / 32, V_INT8), 0u, LATENT);

fn key_at(page: u32, head: u32, cell: u32) -> u32 {
    return page * p.kv_heads * PAGE_CELLS * (K_WORDS + V_WORDS) + (head * PAGE_CELLS + cell % PAGE_CELLS) * K_WORDS;
}

fn value_at(page: u32, head: u32, cell: u32) -> u32 {
    if LATENT { return key_at(page, head, cell); }
    return key_at(page, p.kv_heads, 0) + (head * PAGE_CELLS + cell % PAGE_CELLS) * V_WORDS;
}
