// Normalises and rotates one head of one row in workgroup memory, then writes it: Q to `out`, K and V to their cell.
// The grid's x runs over the Q heads, the K heads and the V heads of this part of the cache.

@group(0) @binding(6) var<storage, read_write> pool: array<u32>;

var<workgroup> head: array<f32, DIM>;

// The angle, less whole turns. sin and cos are only accurate near zero and float arithmetic may be reordered, so the
// mantissa is multiplied by 2^64 / 2pi in integers.
fn reduced(angle: f32) -> f32 {
    if angle < 1.0 { return angle; }
    let bits = bitcast<u32>(angle);
    let mantissa = (bits & 0x7fffff) | 0x800000;
    let shift = 150 - min(bits >> 23, 150u);
    let low = (0x9391054au >> shift) | ((0x28be60dbu << 1) << (31 - shift));
    let turns = mantissa * (0x28be60dbu >> shift) + u32(f32(mantissa) * f32(low) * 0x1p-32);
    return f32(bitcast<i32>(turns)) * (6.283185307 * 0x1p-32);
}

fn store(cell: u32, lane: u32, int8: bool) {
    if !int8 {
        for (var i = lane; i < DIM / 2; i += LANES) { pool[cell + i] = pack2x16float(vec2(head[2 * i], head[2 * i + 1])); }
        return;
    }
    for (var i = lane; i < DIM / 4; i += LANES) {
        var range = 1e-30;
        for (var j = 0u; j < 32; j++) { range = max(range, abs(head[i / 8 * 32 + j])); }
        pool[cell + i] = pack4x8snorm(vec4(head[4 * i], head[4 * i + 1], head[4 * i + 2], head[4 * i + 3]) / range);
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
    var squares = 0.0;
    for (var i = t.lane; i < DIM; i += LANES) { squares += arena[source + i] * arena[source + i]; }
    let factor = inverse_rms(t, squares, DIM, eps);
    for (var i = t.lane; i < DIM; i += LANES) {
        head[i] = arena[source + i];
        if norm != NONE { head[i] *= factor * vector(norm + i); }
    }
    workgroupBarrier();

    for (var pair = t.lane; pair < select(p.pairs, 0u, is_v); pair += LANES) {
        let i = select(vec2(pair, pair + p.pairs), vec2(2 * pair, 2 * pair + 1), p.adjacent != 0);
        var axis = 0u;
        if p.axes != NONE { axis = u32(vector(p.axes + pair)); }
        let angle = reduced(f32(position_of(row, axis)) * vector(p.frequencies + pair));
        let turn = p.magnitude * vec2(cos(angle), sin(angle));
        let before = vec2(head[i.x], head[i.y]);
        head[i.x] = before.x * turn.x - before.y * turn.y;
        head[i.y] = before.x * turn.y + before.y * turn.x;
    }
    workgroupBarrier();

    if is_q {
        for (var i = t.lane; i < DIM; i += LANES) { arena[at(p.out, row) + (p.first_head + id.x) * DIM + i] = head[i]; }
        return;
    }
    let cell = place_of(row, p.group);
    let page = cell / PAGE_CELLS;
    if is_v { store(value_at(page, kv_head, cell), t.lane, V_INT8); } else { store(key_at(page, kv_head, cell), t.lane, K_INT8); }
}
