// Sorts the slots by expert into `order`, and lists gemm.wgsl's tiles: their number, then (expert, first, count) for
// each. One workgroup does it. The order within an expert is left to chance, since it changes no slot's result.

var<workgroup> cursors: array<atomic<u32>, 1024>;

fn expert_of(slot: u32) -> u32 {
    return u32(arena[at(p.route, slot / p.top_k) + slot % p.top_k]);
}

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) lane: u32) {
    let slots = step[p.row_count] * p.top_k;
    for (var expert = lane; expert < p.experts; expert += 256) { atomicStore(&cursors[expert], 0u); }
    workgroupBarrier();
    for (var slot = lane; slot < slots; slot += 256) { atomicAdd(&cursors[expert_of(slot)], 1u); }
    workgroupBarrier();
    if lane == 0 {
        var first = 0u;
        var tiles = 0u;
        for (var expert = 0u; expert < p.experts; expert++) {
            let end = first + atomicExchange(&cursors[expert], first);
            for (; first < end; first += min(64u, end - first)) {
                arena[p.tiles + 1 + 3 * tiles] = f32(expert);
                arena[p.tiles + 2 + 3 * tiles] = f32(first);
                arena[p.tiles + 3 + 3 * tiles] = f32(min(64u, end - first));
                tiles++;
            }
        }
        arena[p.tiles] = f32(tiles);
    }
    workgroupBarrier();
    for (var slot = lane; slot < slots; slot += 256) {
        arena[p.order + atomicAdd(&cursors[expert_of(slot)], 1u)] = f32(slot);
    }
}
