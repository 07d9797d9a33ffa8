// Picks the runs of 128 logits that have the largest maxima, as src/backend/shortlist.rs describes. A workgroup takes
// one run of one output.

const RUN = 128u;
const LEAST = -3.4e38;

fn logit(row: u32, column: u32) -> f32 {
    return arena[at(p.out, row) + min(column, p.out.y - 1)];
}

@compute @workgroup_size(LANES)
fn find_maxima(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let pair = vec2(logit(id.y, RUN * id.x + t.lane), logit(id.y, RUN * id.x + LANES + t.lane));
    // The comparison drops a NaN, which a sampler never picks.
    stash_max(t, 0, select(vec2(LEAST), pair, pair > vec2(LEAST)).xyxy);
    workgroupBarrier();
    if t.lane == 0 {
        let most = greatest(t, 0);
        arena[at(p.maxima, id.y) + id.x] = max(most.x, most.y);
    }
}

// A tie goes to the earlier run.
@compute @workgroup_size(LANES)
fn pick_runs(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let own = arena[at(p.maxima, id.y) + id.x];
    var better = 0.0;
    for (var other = t.lane; other < p.maxima.y; other += LANES) {
        let most = arena[at(p.maxima, id.y) + other];
        better += f32(most > own || (most == own && other < id.x));
    }
    stash_sum(t, 0, vec4(better));
    workgroupBarrier();
    let rank = u32(total(t, 0).x);
    let keep = step[2];
    if rank >= keep { return; }
    let to = p.picked + (id.y * keep + rank) * (1 + RUN);
    if t.lane == 0 { arena[to] = f32(id.x); }
    for (var i = t.lane; i < RUN; i += LANES) { arena[to + 1 + i] = logit(id.y, RUN * id.x + i); }
}
