// softmax(scale * q K^T) V over paged cells, with a running maximum. It is bound by reading K and V.
//
// A *query* is one head of one row. A workgroup takes eight queries of one span that share a KV head, and one split of
// the cells that they see; the grid is (queries / 8, spans * KV heads, splits). For each 64 cells, a thread first
// scores one cell against all eight queries, and then adds up four columns of V for four of them. With several splits,
// each leaves its sums, maximum and total in `partials`, and `merge` joins them.
//
// In a step of FEW_ROWS or fewer, each row counts as a span, so that it gets the bits that it would have alone.
// attend_dense.wgsl or attend_sparse.wgsl says which cells a row sees, and where they are.

@group(0) @binding(6) var<storage, read_write> pool: array<vec4<u32>>;

// [column][half]: four queries side by side.
var<workgroup> queries: array<array<vec4<f32>, 2>, DIM>;
var<workgroup> weights: array<array<vec4<f32>, 2>, LANES>;
var<workgroup> value_cells: array<u32, LANES>;

const COLUMN_ROUNDS = (DIM / 4 + 31) / 32;

fn pooled(i: u32) -> u32 {
    return pool[i / 4][i % 4];
}

fn halves(low: u32, high: u32, kind: u32) -> vec4<f32> {
    if kind == BF16 { return bitcast<vec4<f32>>(vec4(low << 16, low & 0xffff0000, high << 16, high & 0xffff0000)); }
    return vec4(unpack2x16float(low), unpack2x16float(high));
}

// Values 4i to 4i + 3 of a cell.
fn cached(cell: u32, i: u32, kind: u32) -> vec4<f32> {
    if kind == Q8_0 { return vec4<f32>(unpack4xI8(pooled(cell + i))) * unpack2x16float(pooled(cell + DIM / 4 + i / 8)).x; }
    if kind == Q4_0 {
        let codes = (vec4(pooled(cell + i / 8 * 4 + i % 4)) >> (vec4(0u, 8u, 16u, 24u) + (i & 4))) & vec4(15u);
        return (vec4<f32>(codes) - 8.0) * unpack2x16float(pooled(cell + DIM / 8 + i / 8)).x;
    }
    let words = pool[cell / 4 + i / 2];
    let pair = select(words.xy, words.zw, i % 2 == 1);
    return halves(pair.x, pair.y, kind);
}

// Values 8i to 8i + 7 of a key, in one load if they are floats.
fn eight_of_key(cell: u32, i: u32) -> mat2x4<f32> {
    if K_KIND == Q8_0 || K_KIND == Q4_0 { return mat2x4(cached(cell, 2 * i, K_KIND), cached(cell, 2 * i + 1, K_KIND)); }
    let words = pool[cell / 4 + i];
    return mat2x4(halves(words.x, words.y, K_KIND), halves(words.z, words.w, K_KIND));
}

fn four_columns(i: u32, side: u32) -> mat4x4<f32> {
    return mat4x4(queries[i][side], queries[i + 1][side], queries[i + 2][side], queries[i + 3][side]);
}

// The span that a row attends as part of.
fn span_for(row: u32) -> Span {
    var span = span_of(row);
    if ROWS_APART || step[0] <= FEW_ROWS {
        span.start += row - span.first_row;
        span.first_row = row;
        span.rows = 1;
    }
    return span;
}

// As `splits` in src/backend/wgpu/attend.rs.
fn splits_of(span: Span) -> u32 {
    let cells = cells_read(span);
    return select(min((cells + LEAST_SPLIT_CELLS - 1) / LEAST_SPLIT_CELLS, MAX_SPLITS), 1u, step[0] > SPLIT_ROWS);
}

fn partial_at(row: u32, head: u32, split: u32) -> u32 {
    return p.partials + ((row * p.heads + head) * MAX_SPLITS + split) * (DIM + 2);
}

fn finish(row: u32, head: u32, column: u32, sum: f32, most: f32, all: f32) {
    var divisor = all;
    if p.sinks != NONE { divisor += exp(min(vector(p.sinks + head) - most, 80.0)); }
    var y = sum / divisor;
    if p.gate.x != NONE { y *= sigmoid(arena[at(p.gate, row) + head * p.gate_stride + column]); }
    arena[at(p.out, row) + head * DIM + column] = y;
}

// Caps four queries' scores for a cell, and hides it from those that do not see it.
fn masked(raw: vec4<f32>, span: Span, own_cells: vec4<u32>, cell: u32, end: u32) -> vec4<f32> {
    var scores: vec4<f32>;
    for (var i = 0u; i < 4; i++) {
        let seen = cell >= first_visible(own_cells[i]) && cell < min(end, visible_end(span, own_cells[i]));
        var score = raw[i];
        if p.cap > 0.0 { score = soft_cap(score, p.cap); }
        scores[i] = select(LOWEST, score, seen);
    }
    return scores;
}

fn shares_of(scores: vec4<f32>, most: vec4<f32>) -> vec4<f32> {
    return select(vec4(0.0), exp(max(scores - most, vec4(-100.0))), scores > vec4(LOWEST));
}

@compute @workgroup_size(LANES)
fn main(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    var first_row = id.y / p.kv_heads;
    if !ROWS_APART && step[0] > FEW_ROWS { first_row = span_number(first_row).first_row; }
    let span = span_for(first_row);
    let kv_head = id.y % p.kv_heads;
    let first_head = (p.first_kv_head + kv_head) * p.ratio;
    let last_query = span.rows * p.ratio - 1;
    let splits = splits_of(span);
    if 8 * id.x > last_query || id.z >= splits { return; }

    for (var i = t.lane; i < 2 * DIM; i += LANES) {
        let query = min(vec4(8 * id.x + i / DIM * 4) + vec4(0u, 1u, 2u, 3u), vec4(last_query));
        let q = p.q.x + (span.first_row + query / p.ratio) * p.q.y + (first_head + query % p.ratio) * DIM + i % DIM;
        queries[i % DIM][i / DIM] = p.scale * vec4(arena[q.x], arena[q.y], arena[q.z], arena[q.w]);
    }
    let cells_0 = span.start + min(8 * id.x + vec4(0u, 1u, 2u, 3u), vec4(last_query)) / p.ratio;
    let cells_1 = span.start + min(8 * id.x + vec4(4u, 5u, 6u, 7u), vec4(last_query)) / p.ratio;
    let all_cells = visible_end(span, cells_1.w) - first_visible(cells_0.x);
    let share = (all_cells + splits * LANES - 1) / (splits * LANES) * LANES;
    let begin = first_visible(cells_0.x) + id.z * share;
    let end = min(begin + share, visible_end(span, cells_1.w));
    workgroupBarrier();

    let side = t.lane / 32;
    var most = array(vec4(LOWEST), vec4(LOWEST));
    var all = vec4(0.0);
    // Each column is four queries.
    var sums: array<mat4x4<f32>, COLUMN_ROUNDS>;
    for (var tile = begin; tile < end; tile += LANES) {
        let stored = locate(span, kv_head, min(tile + t.lane, end - 1));
        var scores = array(vec4(0.0), vec4(0.0));
        for (var i = 0u; i < turns(DIM); i += 8) {
            let k = read_key(stored.x, i / 8);
            scores[0] += four_columns(i, 0) * k[0] + four_columns(i + 4, 0) * k[1];
            if 8 * id.x + 4 <= last_query { scores[1] += four_columns(i, 1) * k[0] + four_columns(i + 4, 1) * k[1]; }
        }
        scores = array(masked(scores[0], span, cells_0, tile + t.lane, end), masked(scores[1], span, cells_1, tile + t.lane, end));
        stash_max(t, 0, scores[0]);
        stash_max(t, 1, scores[1]);
        workgroupBarrier();

        let before = select(most[0], most[1], side == 1);
        most = array(max(most[0], greatest(t, 0)), max(most[1], greatest(t, 1)));
        weights[t.lane] = array(shares_of(scores[0], most[0]), shares_of(scores[1], most[1]));
        value_cells[t.lane] = stored.y;
        workgroupBarrier();

        let fade = shares_of(before, select(most[0], most[1], side == 1));
        all *= fade;
        for (var n = 0u; n < COLUMN_ROUNDS; n++) {
            sums[n] = mat4x4(sums[n][0] * fade, sums[n][1] * fade, sums[n][2] * fade, sums[n][3] * fade);
        }
        for (var c = 0u; c < min(LANES, end - tile); c++) {
            let w = weights[c][side];
            all += w;
            for (var n = 0u; n < COLUMN_ROUNDS; n++) {
                let v = read_value(value_cells[c], min(32 * n + t.lane % 32, DIM / 4 - 1));
                sums[n] += mat4x4(w * v.x, w * v.y, w * v.z, w * v.w);
            }
        }
        workgroupBarrier();
    }

    let own_most = select(most[0], most[1], side == 1);
    for (var n = 0u; n < COLUMN_ROUNDS; n++) {
        let column = 4 * (32 * n + t.lane % 32);
        let by_query = transpose(sums[n]);
        for (var j = 0u; j < turns(4); j++) {
            let query = 8 * id.x + 4 * side + j;
            if column >= DIM || query > last_query { continue; }
            let row = span.first_row + query / p.ratio;
            let head = first_head + query % p.ratio;
            let partial = partial_at(row, head, id.z);
            for (var i = 0u; i < turns(4); i++) {
                if splits == 1 {
                    finish(row, head, column + i, by_query[j][i], own_most[j], all[j]);
                } else {
                    arena[partial + column + i] = by_query[j][i];
                }
            }
            if splits > 1 && column == 0 {
                arena[partial + DIM] = own_most[j];
                arena[partial + DIM + 1] = all[j];
            }
        }
    }
}

// A workgroup takes one head of one row.
@compute @workgroup_size(LANES)
fn merge(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let head = p.first_kv_head * p.ratio + id.x;
    let splits = splits_of(span_for(id.y));
    if splits == 1 { return; }
    var most = LOWEST;
    for (var split = 0u; split < splits; split++) { most = max(most, arena[partial_at(id.y, head, split) + DIM]); }
    for (var column = lane; column < DIM; column += LANES) {
        var joined = vec2(0.0);
        for (var split = 0u; split < splits; split++) {
            let partial = partial_at(id.y, head, split);
            joined += exp(max(arena[partial + DIM] - most, -100.0)) * vec2(arena[partial + column], arena[partial + DIM + 1]);
        }
        finish(id.y, head, column, joined.x, most, joined.y);
    }
}
