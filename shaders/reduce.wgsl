// Reads what the threads have stashed.

fn total(t: Thread, slot: u32) -> vec4<f32> {
    var sum = vec4(0.0);
    for (var i = 0u; i < share_count(t); i++) { sum += shares[slot][i]; }
    return sum;
}

fn greatest(t: Thread, slot: u32) -> vec4<f32> {
    var most = vec4(LOWEST);
    for (var i = 0u; i < share_count(t); i++) { most = max(most, shares[slot][i]); }
    return most;
}

// 1 / sqrt(mean + eps), from each thread's share of a sum of squares.
fn inverse_rms(t: Thread, squares: f32, count: u32, eps: f32) -> f32 {
    stash_sum(t, 0, vec4(squares));
    workgroupBarrier();
    return inverseSqrt(total(t, 0).x / f32(count) + eps);
}
