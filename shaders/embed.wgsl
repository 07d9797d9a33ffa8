// out[row] = scale * table[index], for the indices in this part of the table. A thread decodes one chunk, and
// the grid's z runs over the indices that a row lists.

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    var index = of_row(p.indices, id.y);
    if p.list.x != NONE {
        let digits = at(p.list, id.y) + 2 * id.z;
        index = ((whole(arena[digits]) << 16) + whole(arena[digits + 1])) % p.all_rows;
    }
    let row = index - p.first_row;
    if 32 * id.x >= p.cols || row >= p.rows { return; }
    var values = values_a(row, id.x);
    for (var i = 0u; i < min(32u, p.cols - 32 * id.x); i++) {
        arena[at(p.out, id.y) + id.z * p.cols + 32 * id.x + i] = p.scale * values[i / 4][i % 4];
    }
}
