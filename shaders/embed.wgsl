// out[row] = scale * table[index], for the indices in this part of the table. A thread decodes one chunk.

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = of_row(p.indices, id.y) - p.first_row;
    if 32 * id.x >= p.cols || row >= p.rows { return; }
    var values = values_a(row, id.x);
    for (var i = 0u; i < min(32u, p.cols - 32 * id.x); i++) {
        arena[at(p.out, id.y) + 32 * id.x + i] = p.scale * values[i / 4][i % 4];
    }
}
