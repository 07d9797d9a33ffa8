// The indexer. `score` gives each complete block of a row the sum over heads of weight * max(q . entry, 0), and `pick`
// lists the best in ascending order. A dispatch takes the rows from `p.first_row`, and `p.scores` has one for each.

const THREADS = 256u;

var<workgroup> counts: array<atomic<u32>, THREADS>;
var<workgroup> tallies: array<vec2<u32>, THREADS>;
var<workgroup> found: vec2<u32>;

// A thread takes one block of row y.
@compute @workgroup_size(LANES)
fn score(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = p.first_row + id.y;
    let complete = (cell_of(row) + 1) / p.block;
    if complete <= p.out.y || id.x >= complete { return; }
    let entry = entry_of_block(span_of(row), id.x);
    var key: array<mat2x4<f32>, DIM / 8>;
    for (var i = 0u; i < turns(DIM / 8); i++) { key[i] = eight_of_entry(entry, i); }
    var sum = 0.0;
    for (var head = 0u; head < p.heads; head++) {
        let q = at(p.q, row) + head * DIM;
        var product = 0.0;
        for (var i = 0u; i < turns(DIM / 8); i++) { product += dot(key[i][0], arena4(q + 8 * i)) + dot(key[i][1], arena4(q + 8 * i + 4)); }
        var weight = 1.0;
        if p.weights.x != NONE { weight = arena[at(p.weights, row) + head]; }
        sum += weight * max(product, 0.0);
    }
    arena[at(p.scores, id.y) + id.x] = sum;
}

// The better the score, the lower its rank. -0 and 0 tie.
fn rank(row: u32, index: u32) -> u32 {
    let bits = bitcast<u32>(arena[at(p.scores, row) + index]);
    return select(~bits & 0x7fffffff, bits, bits > 0x80000000);
}

// The sum of `value` over the workgroup's earlier threads.
fn sum_before(own: u32, value: vec2<u32>) -> vec2<u32> {
    var sum = value;
    for (var distance = 1u; distance < THREADS; distance *= 2) {
        tallies[own] = sum;
        workgroupBarrier();
        if own >= distance { sum += tallies[own - distance]; }
        workgroupBarrier();
    }
    return sum - value;
}

// A workgroup takes a row. It finds the last score that is chosen a byte at a time, from counts of each byte's values, and
// then each thread lists the chosen blocks of one run.
@compute @workgroup_size(THREADS)
fn pick(@builtin(local_invocation_index) own: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let out = at(p.out, p.first_row + id.x);
    let complete = (cell_of(p.first_row + id.x) + 1) / p.block;
    if complete <= p.out.y {
        for (var i = own; i < p.out.y; i += THREADS) { arena[out + i] = select(-1.0, f32(i), i < complete); }
        return;
    }
    var last = 0u;
    var wanted = p.out.y;
    for (var byte = 0u; byte < turns(4); byte++) {
        atomicStore(&counts[own], 0u);
        workgroupBarrier();
        for (var i = own; i < complete; i += THREADS) {
            let leading = rank(id.x, i) >> (24 - 8 * byte);
            if leading >> 8 == last { atomicAdd(&counts[leading & 255], 1u); }
        }
        workgroupBarrier();
        let count = atomicLoad(&counts[own]);
        let better = sum_before(own, vec2(count)).x;
        if better < wanted && better + count >= wanted { found = vec2((last << 8) | own, wanted - better); }
        workgroupBarrier();
        last = found.x;
        wanted = found.y;
    }
    // Those that are better than the last, and those that tie with it, of which the first `wanted` are chosen.
    let each = (complete + THREADS - 1) / THREADS;
    let end = min((own + 1) * each, complete);
    var seen = vec2(0u);
    for (var i = own * each; i < end; i++) { seen += vec2<u32>(vec2(rank(id.x, i) < last, rank(id.x, i) == last)); }
    seen = sum_before(own, seen);
    for (var i = own * each; i < end; i++) {
        let kind = vec2(rank(id.x, i) < last, rank(id.x, i) == last);
        if kind.x || (kind.y && seen.y < wanted) { arena[out + seen.x + min(seen.y, wanted)] = f32(i); }
        seen += vec2<u32>(kind);
    }
}
