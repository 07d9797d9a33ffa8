// Normalises and rotates one head of one row in workgroup memory, then writes it: Q to `out`, K and V to their cell.
// The grid's x runs over the Q heads, the K heads and the V heads of this part of the cache.

@group(0) @binding(6) var<storage, read_write> pool: array<u32>;

fn four_of_head(i: u32) -> vec4<f32> {
    return vec4(head[i], head[i + 1], head[i + 2], head[i + 3]);
}

// The first value of greatest magnitude maps to -8.
fn store_q4_0(cell: u32, lane: u32) {
    for (var i = lane; i < DIM / 8; i += LANES) {
        let block = i / 4 * 32;
        var extreme = 0.0;
        for (var j = 0u; j < 32; j++) { extreme = select(extreme, head[block + j], abs(head[block + j]) > abs(extreme)); }
        let scale = extreme / -8.0;
        let inverse = 1.0 / select(scale, 1.0, scale == 0.0);
        let low = min(vec4<u32>(four_of_head(block + i % 4 * 4) * inverse + 8.5), vec4(15u));
        let high = min(vec4<u32>(four_of_head(block + i % 4 * 4 + 16) * inverse + 8.5), vec4(15u));
        pool[cell + i] = dot(low + 16 * high, vec4(1u) << vec4(0u, 8u, 16u, 24u));
        if i % 4 == 0 { pool[cell + DIM / 8 + i / 4] = pack2x16float(vec2(scale, 0.0)); }
    }
}

fn pack_bf16(pair: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(pair);
    let rounded = (bits + 0x7fff + ((bits >> vec2(16u)) & vec2(1u))) >> vec2(16u);
    return rounded.x | (rounded.y << 16);
}

fn store(cell: u32, lane: u32, kind: u32) {
    if kind == Q4_0 {
        store_q4_0(cell, lane);
        return;
    }
    if kind != Q8_0 {
        for (var i = lane; i < DIM / 2; i += LANES) {
            let pair = vec2(head[2 * i], head[2 * i + 1]);
            pool[cell + i] = select(pack2x16float(pair), pack_bf16(pair), kind == BF16);
        }
        return;
    }
    for (var i = lane; i < DIM / 4; i += LANES) {
        var range = 1e-30;
        for (var j = 0u; j < 32; j++) { range = max(range, abs(head[i / 8 * 32 + j])); }
        pool[cell + i] = pack4x8snorm(four_of_head(4 * i) / range);
        if i % 8 == 0 { pool[cell + DIM / 4 + i / 8] = pack2x16float(vec2(range / 127.0, 0.0)); }
    }
}

@compute @workgroup_size(LANES)
fn main(t: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let row = id.y;
    let is_q = id.x < p.heads;
    let is_v = id.x >= p.heads + p.kv_heads;
    let kv_head = (id.x - p.heads) % p.kv_heads;
    var source = at(p.q, row) + (p.first_head + id.x) * p.q_stride;
    var norm = p.q_norm;
    var eps = p.q_eps;
    if !is_q {
        source = select(at(p.k, row), at(p.v, row), is_v) + (p.first_kv_head + kv_head) * DIM;
        norm = select(p.k_norm, p.v_norm, is_v);
        eps = select(p.k_eps, p.v_eps, is_v);
    }
    load_head(t, source, norm, eps);
    for (var pair = t.lane; pair < select(p.pairs, 0u, is_v); pair += LANES) {
        var axis = 0u;
        if p.axes != NONE { axis = u32(vector(p.axes + pair)); }
        rotate(pair, position_of(row, axis));
    }
    workgroupBarrier();

    if is_q {
        let warmth = 1.0 + p.slope * log(f32(1 + position_of(row, 0) / p.period));
        for (var i = t.lane; i < DIM; i += LANES) { arena[at(p.out, row) + (p.first_head + id.x) * DIM + i] = warmth * head[i]; }
        return;
    }
    let cell = place_of(row, p.group);
    let page = cell / PAGE_CELLS;
    if is_v { store(value_at(page, kv_head, cell), t.lane, V_KIND); } else { store(key_at(page, kv_head, cell), t.lane, K_KIND); }
}
