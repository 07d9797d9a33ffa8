// The product for a few slots, which is bound by reading the weights. A workgroup takes up to TOGETHER slots that use one
// matrix. A *team* of `p.team` threads takes two weight rows (with GLU, one of each weight) and strides over their chunks,
// so neighbours read neighbouring words. A narrow matrix has small teams, and so more of them.
//
// A thread unpacks each chunk once for all the slots. A slot's sums never depend on the other slots, so it has the same
// bits in a step of one row as of eight.

const THREADS = 256u;
// The chunks of activations that are staged at a time, as dot_floats.wgsl or dot_packed.wgsl prepares them.
const STAGED = 32 * TOGETHER;

// [plane][slot][chunk], which keeps neighbouring threads in different banks. At the end it takes the threads' sums.
var<workgroup> staged: array<vec4<u32>, select(PLANES * STAGED, THREADS, ROUNDS_ONCE)>;
// What is read from the arena may not decide whether a barrier is reached, so the slot's expert passes through here.
var<workgroup> chosen: u32;
// With ROUNDS_ONCE, `prepare` has put the whole step's activations here, as [plane][input row][chunk].
@group(0) @binding(6) var<storage, read_write> pool: array<vec4<u32>>;

// For each slot, the products of the two rows and the squares of the activations.
var<private> sums: array<vec3<f32>, TOGETHER>;

fn chunk_count() -> u32 {
    return (p.cols + 31) / 32;
}

fn prepared(plane: u32, item: u32) -> vec4<u32> {
    if ROUNDS_ONCE { return pool[plane * p.plane_items + item]; }
    return staged[plane * STAGED + item];
}

fn put_prepared(plane: u32, item: u32, words: vec4<u32>) {
    if ROUNDS_ONCE {
        pool[plane * p.plane_items + item] = words;
    } else {
        staged[plane * STAGED + item] = words;
    }
}

// `half` counts runs of 16 columns.
fn prepare_half(slot: u32, half: u32, item: u32) {
    squares = 0.0;
    var values: Half;
    for (var i = 0u; i < 4; i++) { values[i] = activations(slot, 16 * half + 4 * i); }
    put_half(values, half % 2, item);
}

@compute @workgroup_size(LANES)
fn prepare(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < 2 * chunk_count() { prepare_half(id.y * p.slots_per_input, id.x, id.y * chunk_count() + id.x / 2); }
}

// Where the activations of a chunk are for the first slot, how far apart the slots' are, and how many slots there are.
struct Items {
    first: u32,
    stride: u32,
    count: u32,
}

fn add_glu(row: u32, index: u32, items: Items) {
    let gate = load_a(row, index);
    let up = load_b(row, index);
    for (var i = 0u; i < turns(TOGETHER) && i < items.count; i++) {
        take_activations(items.first + i * items.stride);
        sums[i] += vec3(product_a(gate), product_b(up), x_squares);
    }
}

fn add_a(rows: vec2<u32>, index: u32, items: Items) {
    let first = load_a(rows.x, index);
    let second = load_a(rows.y, index);
    for (var i = 0u; i < turns(TOGETHER) && i < items.count; i++) {
        take_activations(items.first + i * items.stride);
        sums[i] += vec3(product_a(first), product_a(second), x_squares);
    }
}

fn add_b(rows: vec2<u32>, index: u32, items: Items) {
    let first = load_b(rows.x, index);
    let second = load_b(rows.y, index);
    for (var i = 0u; i < turns(TOGETHER) && i < items.count; i++) {
        take_activations(items.first + i * items.stride);
        sums[i] += vec3(product_b(first), product_b(second), x_squares);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let first_row = id.x / p.top_k * p.together;
    let count = min(p.together, step[p.row_count] - first_row);
    var expert = id.x % p.top_k;
    let first_slot = first_row * p.top_k + expert;
    if p.route.x != NONE {
        if lane == 0 { chosen = u32(arena[at(p.route, first_row) + expert]); }
        expert = workgroupUniformLoad(&chosen);
    }
    expert -= p.first_expert;
    if expert >= p.experts { return; }

    let teams = THREADS / p.team;
    let member = lane % p.team;
    let groups_a = (p.rows_a + 2 * teams - 1) / (2 * teams);
    let in_b = PAIR && !GLU && id.y >= groups_a;
    let row = ((id.y - select(0u, groups_a, in_b)) * teams + lane / p.team) * select(2u, 1u, GLU);
    let rows = expert * p.rows_a + min(vec2(row, row + 1), vec2(select(p.rows_a, p.rows_b, in_b) - 1));

    let chunks = chunk_count();
    let each = select(STAGED / count / p.team * p.team, chunks, ROUNDS_ONCE);
    for (var done = 0u; done < chunks; done += each) {
        let now = min(each, chunks - done);
        var items = Items(first_slot / p.slots_per_input * chunks, p.top_k / p.slots_per_input * chunks, count);
        if !ROUNDS_ONCE {
            items = Items(0, now, count);
            for (var i = lane; i < 2 * now * count; i += THREADS) {
                prepare_half(first_slot + i / (2 * now) * p.top_k, 2 * done + i % (2 * now), i / 2);
            }
            workgroupBarrier();
        }
        for (var i = member; i < now; i += p.team) {
            let own = Items(items.first + i, items.stride, count);
            if GLU {
                add_glu(rows.x, done + i, own);
            } else if in_b {
                add_b(rows, done + i, own);
            } else {
                add_a(rows, done + i, own);
            }
        }
        if !ROUNDS_ONCE { workgroupBarrier(); }
    }

    // Member i of a team ends with the team's total for slot i.
    var total = vec3(0.0);
    for (var i = 0u; i < turns(TOGETHER) && i < count; i++) {
        staged[lane] = bitcast<vec4<u32>>(sums[i].xyzz);
        workgroupBarrier();
        if member == i {
            for (var other = 0u; other < p.team; other++) { total += bitcast<vec4<f32>>(staged[lane - i + other]).xyz; }
        }
        workgroupBarrier();
    }
    if member >= count { return; }
    let y = norm_factor(total.z) * total.xy;
    let slot = first_slot + member * p.top_k;
    if GLU {
        write_glu(slot, expert, row, y.x, y.y);
    } else {
        write_plain(slot, expert, in_b, row, y.x);
        write_plain(slot, expert, in_b, row + 1, y.y);
    }
}
