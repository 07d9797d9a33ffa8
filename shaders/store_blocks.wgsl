// Normalises a row and rotates it to the first cell of its block. A row that ends a block or a page also writes its entry.
// A workgroup takes a row.

@group(0) @binding(6) var<storage, read_write> pool: array<u32>;

@compute @workgroup_size(LANES)
fn main(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let cell = cell_of(id.x);
    load_head(t, at(p.x, id.x), p.norm, p.eps);
    for (var pair = t.lane; pair < p.pairs; pair += LANES) { rotate(pair, cell - cell % p.block); }
    workgroupBarrier();
    for (var i = t.lane; i < DIM; i += LANES) { arena[at(p.out, id.x) + i] = head[i]; }
    if (cell + 1) % min(p.block, PAGE_CELLS) != 0 { return; }
    let entry = entry_of_cell(span_of(id.x), cell);
    for (var i = t.lane; i < DIM / 2; i += LANES) { pool[entry + i] = pack2x16float(vec2(head[2 * i], head[2 * i + 1])); }
}
