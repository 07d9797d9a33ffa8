// What attend.wgsl reads when each row lists its cells, as `Sparse` in src/program says. Its cells are then places in
// that list. If there are COMPRESSED entries, a place in their layer has the top bit set.

const ROWS_APART = true;
const ENTRY = 0x80000000u;

fn complete(cell: u32) -> u32 {
    return (cell + 1) / p.block;
}

// How many places are of blocks.
fn far(cell: u32) -> u32 {
    return min(complete(cell), p.most_blocks) * select(p.block, 1u, COMPRESSED);
}

fn nearest(cell: u32) -> u32 {
    return select(complete(cell) * p.block, cell + 1 - min(cell + 1, p.window), COMPRESSED);
}

fn first_visible(cell: u32) -> u32 {
    return 0;
}

fn visible_end(span: Span, cell: u32) -> u32 {
    return far(cell) + cell + 1 - nearest(cell);
}

fn cells_read(span: Span) -> u32 {
    return visible_end(span, span.start);
}

fn locate(span: Span, kv_head: u32, place: u32) -> vec2<u32> {
    var cell = nearest(span.start) + place - far(span.start);
    if place < far(span.start) {
        var index = place / select(p.block, 1u, COMPRESSED);
        if p.chosen.x != NONE { index = min(whole(arena[at(p.chosen, span.first_row) + index]), complete(span.start) - 1); }
        if COMPRESSED { return vec2(ENTRY | entry_of_block(span, index)); }
        cell = index * p.block + place % p.block;
    }
    let page = page_of(span, p.group, cell);
    return vec2(key_at(page, kv_head, cell), value_at(page, kv_head, cell));
}

fn read_key(key: u32, i: u32) -> mat2x4<f32> {
    if COMPRESSED && key >= ENTRY { return eight_of_entry(key - ENTRY, i); }
    return eight_of_key(key, i);
}

fn read_value(value: u32, i: u32) -> vec4<f32> {
    if COMPRESSED && value >= ENTRY {
        let eight = eight_of_entry(value - ENTRY, i / 2);
        return select(eight[0], eight[1], i % 2 == 1);
    }
    return cached(value, i, V_KIND);
}
