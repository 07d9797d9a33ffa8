// The ops on several residual streams, which a row holds side by side. `Streams` in src/program has their formulas.
// `p.width` is that of one stream. `read` and `write` have a thread for each value of the output.

@compute @workgroup_size(LANES)
fn read_streams(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= p.width { return; }
    var sum = 0.0;
    for (var i = id.x; i < p.count * p.width; i += p.width) {
        var weight = 1.0;
        if p.gates.x != NONE { weight = sigmoid(arena[at(p.gates, id.y) + i / p.run]) + p.floor; }
        sum += weight * arena[at(p.x, id.y) + i];
    }
    arena[at(p.out, id.y) + id.x] = p.scale * sum;
}

@compute @workgroup_size(LANES)
fn write_streams(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= p.out.y { return; }
    let stream = id.x / p.width;
    let column = id.x % p.width;
    var kept = arena[at(p.x, id.y) + id.x];
    if p.mixing.x != NONE {
        kept = 0.0;
        for (var i = 0u; i < p.count; i++) {
            kept += arena[at(p.mixing, id.y) + i * p.count + stream] * arena[at(p.x, id.y) + i * p.width + column];
        }
    }
    arena[at(p.out, id.y) + id.x] = 2.0 * sigmoid(arena[at(p.gates, id.y) + stream]) * arena[at(p.y, id.y) + column] + kept;
}

// A thread takes a row, with the matrix in registers and zeros around it.
@compute @workgroup_size(1)
fn balance(@builtin(workgroup_id) id: vec3<u32>) {
    let real = vec4(0u, 1u, 2u, 3u) < vec4(p.count);
    var lines: mat4x4<f32>;
    for (var i = 0u; i < p.count; i++) {
        let logits = select(vec4(LOWEST), arena4(at(p.x, id.y) + i * p.count), real);
        let shares = exp(max(logits - max(max(logits.x, logits.y), max(logits.z, logits.w)), vec4(-100.0)));
        lines[i] = select(vec4(0.0), shares / dot(shares, vec4(1.0)) + p.eps, real);
    }
    for (var turn = 0u; turn < 2 * p.rounds - 1; turn++) {
        let sums = select(vec4(1.0), lines * vec4(1.0) + p.eps, real);
        lines = transpose(mat4x4(lines[0] / sums, lines[1] / sums, lines[2] / sums, lines[3] / sums));
    }
    for (var i = 0u; i < p.out.y; i++) { arena[at(p.out, id.y) + i] = lines[i % p.count][i / p.count]; }
}

// A workgroup takes one stream of a row. `x` is the keys, `gates` the queries and `y` the value.
@compute @workgroup_size(LANES)
fn offer(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let first = id.x * p.width;
    var product = 0.0;
    for (var i = first + t.lane; i < first + p.width; i += LANES) { product += arena[at(p.x, id.y) + i] * arena[at(p.gates, id.y) + i]; }
    stash_sum(t, 0, vec4(product));
    workgroupBarrier();
    let agreement = total(t, 0).x * inverseSqrt(f32(p.width));
    let share = sigmoid(sign(agreement) * sqrt(abs(agreement)));
    for (var i = t.lane; i < p.width; i += LANES) { arena[at(p.out, id.y) + first + i] = share * arena[at(p.y, id.y) + i]; }
}
