// Sums and maxima over a workgroup of LANES threads, for subgroups of any size: every thread stashes its share, and
// after a barrier any thread can read the result. The order of additions is fixed.

struct Thread {
    @builtin(local_invocation_index) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) member: u32,
    @builtin(num_subgroups) subgroups: u32,
}

var<workgroup> shares: array<array<vec4<f32>, LANES>, 3>;

fn share_count(t: Thread) -> u32 {
    return t.subgroups;
}

fn stash_sum(t: Thread, slot: u32, value: vec4<f32>) {
    let sum = subgroupAdd(value);
    if t.member == 0 { shares[slot][t.subgroup] = sum; }
}

fn stash_max(t: Thread, slot: u32, value: vec4<f32>) {
    let most = subgroupMax(value);
    if t.member == 0 { shares[slot][t.subgroup] = most; }
}
