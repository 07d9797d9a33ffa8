// out = residual + scale * the weighted sum of a token's slots, in the order of its route. A thread for each column.

// In place, on the hidden values of experts that have no gate. The grid's z runs over a token's slots.
@compute @workgroup_size(LANES)
fn activate(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= p.hidden.y { return; }
    let i = at(p.hidden, id.y * p.top_k + id.z) + id.x;
    arena[i] = activated(p.activation, arena[i]);
}

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= p.out.y { return; }
    var sum = 0.0;
    for (var i = 0u; i < p.top_k; i++) {
        sum += arena[at(p.route, id.y) + p.top_k + i] * arena[at(p.slots, id.y * p.top_k + i) + id.x];
    }
    sum *= p.scale;
    if p.residual.x != NONE { sum += arena[at(p.residual, id.y) + id.x]; }
    arena[at(p.out, id.y) + id.x] = sum;
}
