// The product for many slots, which is bound by arithmetic. A workgroup of 128 takes 64 slots and 64 weight rows (with
// GLU, 32 of each weight). For every chunk, half the threads decode a weight row and half load a slot into workgroup
// memory; then each adds to the sums of 4 rows and 8 slots, in f32. `Stored` is f16 where that loses little.
//
// For experts, group.wgsl has listed the tiles and sorted the slots.

const TILE = 64u;

var<workgroup> weight_tile: array<array<vec4<Stored>, TILE>, 8>;
var<workgroup> input_tile: array<array<vec4<f32>, TILE>, 8>;
var<workgroup> factors: array<f32, TILE>;
// The tile's expert, first slot and count. What is read from the arena may not decide whether a barrier is reached.
var<workgroup> listed: vec3<u32>;

// Slot `i` in the order of tiles. Without a route, each head has its own tiles.
fn slot_at(i: u32, head: u32) -> u32 {
    if p.route.x == NONE { return i * p.top_k + head; }
    return u32(arena[p.order + i]);
}

@compute @workgroup_size(2 * TILE)
fn main(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let head = id.x % p.top_k;
    var expert = head;
    var first = id.x / p.top_k * TILE;
    var count = min(TILE, step[p.row_count] - first);
    if p.route.x != NONE {
        if lane == 0 {
            listed = vec3(0u);
            if id.x < u32(arena[p.tiles]) { listed = vec3<u32>(arena4(p.tiles + 1 + 3 * id.x).xyz); }
        }
        let tile = workgroupUniformLoad(&listed);
        if tile.z == 0 { return; }
        expert = tile.x;
        first = tile.y;
        count = tile.z;
    }
    expert -= p.first_expert;
    if expert >= p.experts { return; }
    let groups_a = (p.rows_a + TILE - 1) / TILE;
    let in_b = PAIR && !GLU && id.y >= groups_a;
    let row = select(TILE * (id.y - select(0u, groups_a, in_b)), TILE / 2 * id.y, GLU);
    let own_row = row + select(lane, lane % (TILE / 2), GLU);
    let own_slot = slot_at(first + min(lane % TILE, count - 1), head);

    var sums: array<vec4<f32>, 8>;
    let r = lane % 16;
    for (var index = 0u; 32 * index < p.cols; index++) {
        if lane < TILE {
            var values: Values;
            if in_b || (GLU && lane >= TILE / 2) {
                values = values_b(expert * p.rows_a + min(own_row, p.rows_b - 1), index);
            } else {
                values = values_a(expert * p.rows_a + min(own_row, p.rows_a - 1), index);
            }
            for (var k = 0u; k < 8; k++) { weight_tile[k][lane] = vec4<Stored>(values[k]); }
        } else {
            for (var k = 0u; k < turns(8); k++) { input_tile[k][lane - TILE] = activations(own_slot, 32 * index + 4 * k); }
        }
        workgroupBarrier();
        for (var k = 0u; k < turns(8); k++) {
            let rows = mat4x4(vec4<f32>(weight_tile[k][r]), vec4<f32>(weight_tile[k][r + 16]),
                              vec4<f32>(weight_tile[k][r + 32]), vec4<f32>(weight_tile[k][r + 48]));
            for (var j = 0u; j < 8; j++) {
                if 8 * j < count { sums[j] += input_tile[k][8 * j + lane / 16] * rows; }
            }
        }
        workgroupBarrier();
    }
    if lane >= TILE { factors[lane - TILE] = norm_factor(squares); }
    workgroupBarrier();

    for (var j = 0u; j < turns(8); j++) {
        let i = 8 * j + lane / 16;
        if i >= count { continue; }
        let y = factors[i] * sums[j];
        let slot = slot_at(first + i, head);
        if GLU {
            write_glu(slot, expert, row + r, y.x, y.z);
            write_glu(slot, expert, row + r + 16, y.y, y.w);
        } else {
            for (var n = 0u; n < turns(4); n++) { write_plain(slot, expert, in_b, row + r + 16 * n, y[n]); }
        }
    }
}
