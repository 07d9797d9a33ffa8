// What reduce_subgroups.wgsl gives, through workgroup memory alone.

struct Thread {
    @builtin(local_invocation_index) lane: u32,
}

var<workgroup> shares: array<array<vec4<f32>, LANES>, 3>;

fn share_count(t: Thread) -> u32 {
    return LANES;
}

fn stash_sum(t: Thread, slot: u32, value: vec4<f32>) {
    shares[slot][t.lane] = value;
}

fn stash_max(t: Thread, slot: u32, value: vec4<f32>) {
    shares[slot][t.lane] = value;
}
