// Three words for each output, as `Summary` in src/backend/results.rs has them. A workgroup takes an output, and reads
// its logits twice.

@group(0) @binding(6) var<storage, read_write> pool: array<u32>;

@compute @workgroup_size(LANES)
fn main(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let first = at(p.out, id.x);
    var most = LOWEST;
    for (var column = t.lane; column < p.out.y; column += LANES) { most = max(most, arena[first + column]); }
    stash_max(t, 0, vec4(most));
    workgroupBarrier();
    most = greatest(t, 0).x;
    workgroupBarrier();

    var sum = 0.0;
    // The distance from the row's end, so that the greatest is the lowest token.
    var best = 1.0;
    for (var column = t.lane; column < p.out.y; column += LANES) {
        let own = arena[first + column];
        sum += exp(max(own - most, -100.0));
        if own == most { best = max(best, f32(p.out.y - column)); }
    }
    stash_sum(t, 0, vec4(sum));
    stash_max(t, 1, vec4(best));
    workgroupBarrier();
    if t.lane > 0 { return; }
    let log_total = most + log(total(t, 0).x);
    pool[3 * id.x] = p.out.y - u32(greatest(t, 1).x);
    pool[3 * id.x + 1] = bitcast<u32>(log_total);
    pool[3 * id.x + 2] = bitcast<u32>(arena[first + scored_token(id.x)] - log_total);
}
