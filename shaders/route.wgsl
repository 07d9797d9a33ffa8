// The top_k best experts of a row, then a softmax over their logits. A workgroup takes a row; in each round every
// thread offers the best of its own experts that is not yet chosen.

var<workgroup> offers: array<f32, LANES>;
var<workgroup> offered: array<u32, LANES>;

@compute @workgroup_size(LANES)
fn main(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) id: vec3<u32>) {
    var taken = 0u;
    var best = 0.0;
    var sum = 0.0;
    // Thread i keeps choice i.
    var own = 0u;
    var own_share = 0.0;
    for (var turn = 0u; turn < p.top_k; turn++) {
        var logit = 0.0;
        var choice = NONE;
        for (var expert = lane; expert < p.experts; expert += LANES) {
            let candidate = arena[at(p.logits, id.x) + expert];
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
        if choice % LANES == lane { taken |= 1u << (choice / LANES); }
        if turn == 0 { best = logit; }
        sum += exp(logit - best);
        if turn == lane {
            own = choice;
            own_share = exp(logit - best);
        }
    }
    if lane >= p.top_k { return; }
    if p.expert_scale != NONE { own_share *= vector(p.expert_scale + own); }
    arena[at(p.out, id.x) + lane] = f32(own);
    arena[at(p.out, id.x) + p.top_k + lane] = own_share / sum;
}
