// What attend.wgsl reads when a row sees all earlier cells, or a window of them.

const ROWS_APART = false;

fn first_visible(cell: u32) -> u32 {
    return cell + 1 - min(cell + 1, p.window);
}

fn visible_end(span: Span, cell: u32) -> u32 {
    return max(cell, min(span.common_cell, cell + p.reach)) + 1;
}

// How many cells decide a span's splits.
fn cells_read(span: Span) -> u32 {
    return span.start + span.rows - first_visible(span.start);
}

// Where a cell's key and value are.
fn locate(span: Span, kv_head: u32, cell: u32) -> vec2<u32> {
    let page = page_of(span, p.group, cell);
    return vec2(key_at(page, kv_head, cell), value_at(page, kv_head, cell));
}

fn read_key(key: u32, i: u32) -> mat2x4<f32> {
    return eight_of_key(key, i);
}

fn read_value(value: u32, i: u32) -> vec4<f32> {
    return cached(value, i, V_KIND);
}
