// The layout of a page of `p.kv_heads` heads: K then V, each [head][cell]. A cell is DIM 16-bit floats, or DIM codes
// followed by a word with an f16 scale for each 32. A LATENT layer has only K, which is also its V.

// Numbered as `CacheType::DTYPES`. A byte of Q4_0 has value i of its block and, above it, value i + 16.
const F16 = 0u;
const Q8_0 = 1u;
const Q4_0 = 2u;
const BF16 = 3u;

const CELL_WORDS = vec4(DIM / 2, DIM / 4 + DIM / 32, DIM / 8 + DIM / 32, DIM / 2);
const K_WORDS = CELL_WORDS[K_KIND];
const V_WORDS = select(CELL_WORDS[V_KIND], 0u, LATENT);

fn key_at(page: u32, head: u32, cell: u32) -> u32 {
    return page * p.kv_heads * PAGE_CELLS * (K_WORDS + V_WORDS) + (head * PAGE_CELLS + cell % PAGE_CELLS) * K_WORDS;
}

fn value_at(page: u32, head: u32, cell: u32) -> u32 {
    if LATENT { return key_at(page, head, cell); }
    return key_at(page, p.kv_heads, 0) + (head * PAGE_CELLS + cell % PAGE_CELLS) * V_WORDS;
}
