// The product for many slots, which is bound by arithmetic. A workgroup of 128 takes 64 slots and 64 weight rows (with
// GLU, 32 of each weight). For every chunk, half the threads decode a weight row and half load a slot into workgroup
// memory. gemm_plain.wgsl or gemm_cooperative.wgsl multiplies those tiles, with sums in f32.
//
// For experts, group.wgsl has listed the tiles and sorted the slots.

const TILE = 64u;

var<workgroup> factors: array<f32, TILE>;
// The tile's expert, first slot and count. What is read from the arena may not decide whether a barrier is reached.
var<workgroup> listed: vec3<u32>;

// What one thread brings into the tiles: a row of a weight if it is among the first 64, and otherwise a slot.
struct Source {
    is_b: bool,
    row: u32,
    slot: u32,
}

fn weight_values(source: Source, index: u32) -> Values {
    if source.is_b { return values_b(source.row, index); }
    return values_a(source.row, index);
}

// Slot `i` in the order of tiles. Without a route, each head has its own tiles.
fn slot_at(i: u32, head: u32) -> u32 {
    if p.route.x == NONE { return i * p.top_k + head; }
    return u32(arena[p.order + i]);
}

@compute @workgroup_size(2 * TILE)
fn main(t: TileThread, @builtin(workgroup_id) id: vec3<u32>) {
    let lane = t.lane;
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
    let is_b = in_b || (GLU && lane >= TILE / 2);
    let own_row = min(row + select(lane, lane % (TILE / 2), GLU), select(p.rows_a, p.rows_b, is_b) - 1);
    let own_slot = slot_at(first + min(lane % TILE, count - 1), head);

    var sums = multiply_tiles(t, Source(is_b, expert * p.rows_a + own_row, own_slot), count);

    let r = lane % 16;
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
