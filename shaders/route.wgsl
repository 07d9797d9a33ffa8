// The top_k best experts of a row, then their weights. A workgroup takes a row; in each round every
// thread offers the best of its own experts that is not yet chosen.

var<workgroup> offers: array<f32, LANES>;
var<workgroup> offered: array<u32, LANES>;

fn logit_of(row: u32, expert: u32) -> f32 {
    return arena[at(p.logits, row) + expert];
}

// Of a router that is no softmax.
fn weight_of(row: u32, expert: u32) -> f32 {
    if ROOTS { return sqrt(softplus(logit_of(row, expert))); }
    return sigmoid(logit_of(row, expert));
}

fn score_of(row: u32, expert: u32) -> f32 {
    if SIGMOID || ROOTS { return weight_of(row, expert) + vector(p.bias + expert); }
    return logit_of(row, expert);
}

// A bit for each of the groups whose two best scores have the largest sums. Thread i first takes group i.
fn kept_groups(row: u32, lane: u32) -> u32 {
    let size = p.experts / p.groups;
    var two = vec2(LOWEST);
    for (var i = 0u; i < size; i++) {
        let own = score_of(row, min(lane, p.groups - 1) * size + i);
        two = max(two, vec2(own, min(two.x, own)));
    }
    offers[lane] = two.x + two.y;
    workgroupBarrier();
    var kept = 0u;
    for (var group = 0u; group < p.groups; group++) {
        var better = 0u;
        for (var other = 0u; other < p.groups; other++) {
            better += u32(offers[other] > offers[group] || (offers[other] == offers[group] && other < group));
        }
        kept |= u32(better < p.kept_groups) << group;
    }
    workgroupBarrier();
    return kept;
}

@compute @workgroup_size(LANES)
fn main(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) id: vec3<u32>) {
    var taken = 0u;
    if SIGMOID {
        let kept = kept_groups(id.x, lane);
        for (var expert = lane; expert < p.experts; expert += LANES) {
            taken |= (~(kept >> (expert / (p.experts / p.groups))) & 1) << (expert / LANES);
        }
    }
    var best = 0.0;
    var sum = 0.0;
    // Thread i keeps choice i.
    var own = 0u;
    var own_share = 0.0;
    for (var turn = 0u; turn < p.top_k; turn++) {
        var logit = 0.0;
        var choice = NONE;
        for (var expert = lane; expert < p.experts; expert += LANES) {
            let candidate = score_of(id.x, expert);
            if ((taken >> (expert / LANES)) & 1) == 0 && (choice == NONE || candidate > logit) {
                logit = candidate;
                choice = expert;
            }
        }
        offers[lane] = logit;
        offered[lane] = choice;
        workgroupBarrier();
        choice = NONE;
        for (var i = 0u; i < min(LANES, p.experts); i++) {
            if offered[i] != NONE && (choice == NONE || offers[i] > logit || (offers[i] == logit && offered[i] < choice)) {
                logit = offers[i];
                choice = offered[i];
            }
        }
        workgroupBarrier();
        if ROOTS && p.given.x != NONE { choice = min(whole(arena[at(p.given, id.x) + turn]), p.experts - 1); }
        if choice % LANES == lane { taken |= 1u << (choice / LANES); }
        if turn == 0 { best = logit; }
        var share = exp(logit - best);
        if SIGMOID || ROOTS { share = weight_of(id.x, choice); }
        sum += share;
        if turn == lane {
            own = choice;
            own_share = share;
        }
    }
    if lane >= p.top_k { return; }
    if !NORMALISED {
        sum = f32(SIGMOID);
        for (var expert = 0u; !SIGMOID && expert < p.experts; expert++) { sum += exp(logit_of(id.x, expert) - best); }
    }
    if p.expert_scale != NONE { own_share *= vector(p.expert_scale + own); }
    arena[at(p.out, id.x) + lane] = f32(own);
    arena[at(p.out, id.x) + p.top_k + lane] = own_share / sum;
}
