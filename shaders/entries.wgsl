// The layout of a compressed layer: a page is [entry][DIM] of f16, for blocks of `p.block` cells in `p.entry_group`.

// The first word of the entry that goes with a cell.
fn entry_of_cell(span: Span, cell: u32) -> u32 {
    let entry = page_of(span, p.entry_group, cell) * max(PAGE_CELLS / p.block, 1u) + cell % PAGE_CELLS / p.block;
    return entry * (DIM / 2);
}

fn entry_of_block(span: Span, index: u32) -> u32 {
    return entry_of_cell(span, (index + 1) * p.block - 1);
}

// Values 8i to 8i + 7 of an entry, where the layer is bound as `weights_a`.
fn eight_of_entry(entry: u32, i: u32) -> mat2x4<f32> {
    let words = weights_a[entry / 4 + i];
    return mat2x4(vec4(unpack2x16float(words.x), unpack2x16float(words.y)), vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
}

fn cell_of(row: u32) -> u32 {
    return span_of(row).start + row - span_of(row).first_row;
}
