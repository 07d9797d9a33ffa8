// The product for a few slots, which is bound by reading the weights. A workgroup takes one slot and eight weight rows.
// Its threads stride over the chunks, so neighbours read neighbouring words, and each keeps its activations in
// registers for all eight rows. The slot varies fastest over the grid, so further slots find the weights in cache.

// A thread's chunk of activations is 128 bytes, so loading it directly would touch another cache line in every lane.
// They pass through here instead, with a gap after each chunk that keeps neighbouring threads in different banks.
var<workgroup> staged: array<vec4<f32>, 9 * LANES>;
// What is read from the arena may not decide whether a barrier is reached, so the slot's expert passes through here.
var<workgroup> chosen: u32;

// Takes chunk `first + lane` of the slot's activations.
fn stage(slot: u32, first: u32, lane: u32) {
    workgroupBarrier();
    for (var i = lane; i < 8 * LANES && 32 * (first + i / 8) < p.cols; i += LANES) {
        staged[i + i / 8] = activations(slot, 32 * first + 4 * i);
    }
    workgroupBarrier();
    var values: Values;
    for (var i = 0u; i < 8; i++) { values[i] = staged[9 * lane + i]; }
    take_activations(values);
}

fn four_rows_a(base: u32, first: u32, index: u32) -> vec4<f32> {
    var sums: vec4<f32>;
    for (var i = 0u; i < turns(4); i++) { sums[i] = product_a(base + min(first + i, p.rows_a - 1), index); }
    return sums;
}

fn four_rows_b(base: u32, first: u32, index: u32) -> vec4<f32> {
    var sums: vec4<f32>;
    for (var i = 0u; i < turns(4); i++) { sums[i] = product_b(base + min(first + i, p.rows_b - 1), index); }
    return sums;
}

@compute @workgroup_size(LANES)
fn main(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let slot = id.x;
    var expert = slot % p.top_k;
    if p.route.x != NONE {
        if t.lane == 0 { chosen = u32(arena[at(p.route, slot / p.top_k) + expert]); }
        expert = workgroupUniformLoad(&chosen);
    }
    expert -= p.first_expert;
    if expert >= p.experts { return; }
    let base = expert * p.rows_a;
    let groups_a = (p.rows_a + 7) / 8;
    let in_b = PAIR && !GLU && id.y >= groups_a;
    let row = select(8 * (id.y - select(0u, groups_a, in_b)), 4 * id.y, GLU);

    var first = vec4(0.0);
    var second = vec4(0.0);
    for (var done = 0u; 32 * done < p.cols; done += LANES) {
        stage(slot, done, t.lane);
        let index = done + t.lane;
        if 32 * index < p.cols {
            if GLU {
                first += four_rows_a(base, row, index);
                second += four_rows_b(base, row, index);
            } else if in_b {
                first += four_rows_b(base, row, index);
                second += four_rows_b(base, row + 4, index);
            } else {
                first += four_rows_a(base, row, index);
                second += four_rows_a(base, row + 4, index);
            }
        }
    }
    stash_sum(t, 0, first);
    stash_sum(t, 1, second);
    stash_sum(t, 2, vec4(squares));
    workgroupBarrier();

    if t.lane >= select(8u, 4u, GLU) { return; }
    let factor = norm_factor(total(t, 2).x);
    let sum = factor * total(t, t.lane / 4)[t.lane % 4];
    if GLU {
        write_glu(slot, expert, row + t.lane, sum, factor * total(t, 1)[t.lane]);
    } else {
        write_plain(slot, expert, in_b, row + t.lane, sum);
    }
}
