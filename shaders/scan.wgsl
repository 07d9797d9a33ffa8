// The recurrences. A *line* is one of a head's head_dim rows of N state values; a page of `pool` is
// [head][N / 4][line][4], so that the threads of neighbouring lines read neighbouring words.
//
// `main` runs Mamba-2 and, with DELTA, gated DeltaNet, CHUNK rows at a time; decode and steps of few rows use a CHUNK
// of 1. With g the running sum of log-decay in the chunk, S the state before it, and k and q what writes and reads:
//
//     u[t]   = step[t] x[t]                                                        for Mamba-2
//     u[t]   = beta[t] (x[t] - e^g[t] S k[t] - sum over j < t of e^(g[t] - g[j]) (k[t].k[j]) u[j])    for DeltaNet
//     out[t] = e^g[t] S q[t] + sum over j <= t of e^(g[t] - g[j]) (q[t].k[j]) u[j]
//     S      = e^g[last] S + sum over j of e^(g[last] - g[j]) u[j] k[j]^T
//
// A workgroup takes 64 lines of one head of one span, a thread one line. The state is read twice and written once for
// each chunk, which is what bounds it.

@group(0) @binding(6) var<storage, read_write> pool: array<vec4<u32>>;

var<workgroup> keys: array<array<vec4<f32>, CHUNK>, N / 4>;
var<workgroup> reads: array<array<vec4<f32>, CHUNK>, N / 4>;
var<workgroup> log_decays: array<f32, CHUNK>;
var<workgroup> gains: array<f32, CHUNK>;
// The factors that give each row's k and q their length.
var<workgroup> lengths: array<vec2<f32>, CHUNK>;
// [t][j]: the two sums' coefficients.
var<workgroup> couplings: array<array<vec2<f32>, CHUNK>, CHUNK>;

fn biased(row: u32, column: u32) -> f32 {
    return arena[at(p.dt, row) + column] + vector(p.dt_bias + column);
}

fn step_size(row: u32, head: u32) -> f32 {
    return softplus(biased(row, head));
}

fn state_at(page: u32, local_head: u32, line: u32, i: u32) -> u32 {
    return ((page * p.heads + local_head) * (N / 4) + i) * p.head_dim + line;
}

fn load_state(page: u32, local_head: u32, line: u32, i: u32) -> vec4<f32> {
    if page == NONE { return vec4(0.0); }
    return bitcast<vec4<f32>>(pool[state_at(page, local_head, line, i)]);
}

fn store_state(page: u32, local_head: u32, line: u32, i: u32, s: vec4<f32>) {
    pool[state_at(page, local_head, line, i)] = bitcast<vec4<u32>>(s);
}

fn decay(log_decay: f32) -> f32 {
    return exp(max(log_decay, -100.0));
}

// Rows past the span's end get no gain and no decay, so they change nothing.
fn prepare(lane: u32, head: u32, first: u32, count: u32) {
    let group = select(head / p.heads_per_group, head % p.groups, p.tiled != 0);
    for (var i = lane; i < CHUNK * N / 4; i += LANES) {
        let t = i / (N / 4);
        let column = group * N + i % (N / 4) * 4;
        keys[i % (N / 4)][t] = arena4(at(p.b, first + min(t, count - 1)) + column);
        reads[i % (N / 4)][t] = arena4(at(p.c, first + min(t, count - 1)) + column);
    }
    workgroupBarrier();
    if lane < CHUNK {
        var sum = 0.0;
        for (var t = 0u; t <= min(lane, count - 1); t++) { sum += step_size(first + t, head); }
        log_decays[lane] = sum * vector(p.a + head);
        let row = first + min(lane, count - 1);
        var gain = step_size(row, head);
        lengths[lane] = vec2(1.0);
        if DELTA {
            var squares = vec2(p.eps);
            for (var i = 0u; i < turns(N / 4); i++) { squares += vec2(dot(keys[i][lane], keys[i][lane]), dot(reads[i][lane], reads[i][lane])); }
            lengths[lane] = inverseSqrt(squares * vec2(1.0, f32(N)));
            gain = sigmoid(arena[at(p.own, row) + head]);
        }
        gains[lane] = select(0.0, gain, lane < count);
    }
    workgroupBarrier();
    for (var pair = lane; pair < CHUNK * CHUNK; pair += LANES) {
        let t = pair / CHUNK;
        let j = pair % CHUNK;
        if j > t { continue; }
        var products = vec2(0.0);
        for (var i = 0u; i < turns(N / 4); i++) { products += vec2(dot(keys[i][t], keys[i][j]), dot(reads[i][t], keys[i][j])); }
        couplings[t][j] = products * lengths[t] * lengths[j].x * decay(log_decays[t] - log_decays[j]);
    }
    workgroupBarrier();
}

@compute @workgroup_size(LANES)
fn main(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let span = span_number(id.z);
    let head = p.first_head + id.y;
    let line = LANES * id.x + lane;
    var page = span.before;
    for (var done = 0u; done < span.rows; done += CHUNK) {
        let first = span.first_row + done;
        let count = min(CHUNK, span.rows - done);
        prepare(lane, head, first, count);
        if line < p.head_dim {
            var seen: array<vec2<f32>, CHUNK>;
            for (var i = 0u; i < turns(N / 4); i++) {
                let s = load_state(page, id.y, line, i);
                for (var t = 0u; t < turns(CHUNK); t++) { seen[t] += vec2(dot(s, keys[i][t]), dot(s, reads[i][t])); }
            }
            var u: array<f32, CHUNK>;
            for (var t = 0u; t < turns(CHUNK); t++) {
                let row = first + min(t, count - 1);
                let x = arena[at(p.x, row) + head * p.head_dim + line];
                var sums = seen[t] * lengths[t] * decay(log_decays[t]);
                for (var j = 0u; j < turns(CHUNK); j++) {
                    if j < t { sums += couplings[t][j] * u[j]; }
                }
                u[t] = gains[t] * select(x, x - sums.x, DELTA);
                var y = sums.y + couplings[t][t].y * u[t];
                if !DELTA { y += vector(p.skip + head) * x; }
                if t < count { arena[at(p.out, row) + head * p.head_dim + line] = y; }
            }
            let last = log_decays[CHUNK - 1];
            for (var t = 0u; t < turns(CHUNK); t++) { u[t] *= lengths[t].x * decay(last - log_decays[t]); }
            for (var i = 0u; i < turns(N / 4); i++) {
                var s = decay(last) * load_state(page, id.y, line, i);
                for (var t = 0u; t < turns(CHUNK); t++) { s += u[t] * keys[i][t]; }
                store_state(span.after, id.y, line, i, s);
            }
        }
        page = span.after;
        workgroupBarrier();
    }
}

// Mamba's decay differs for every state value, so it has no chunked form. A thread keeps one channel's state in
// registers through a whole span.
@compute @workgroup_size(LANES)
fn mamba(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= p.heads { return; }
    let span = span_number(id.y);
    let channel = p.first_head + id.x;
    var state: array<vec4<f32>, N / 4>;
    for (var i = 0u; i < N / 4; i++) { state[i] = load_state(span.before, id.x, 0, i); }
    for (var row = span.first_row; row < span.first_row + span.rows; row++) {
        let size = step_size(row, channel);
        let x = arena[at(p.x, row) + channel];
        var y = vector(p.skip + channel) * x;
        for (var i = 0u; i < N / 4; i++) {
            let fade = exp(max(size * vector4(p.a + channel * N + 4 * i), vec4(-100.0)));
            state[i] = fade * state[i] + size * x * arena4(at(p.b, row) + 4 * i);
            y += dot(state[i], arena4(at(p.c, row) + 4 * i));
        }
        arena[at(p.out, row) + channel] = y * silu(arena[at(p.own, row) + channel]);
    }
    for (var i = 0u; i < N / 4; i++) { store_state(span.after, id.x, 0, i, state[i]); }
}

var<workgroup> fades: array<vec4<f32>, N / 4>;

// DeltaNet where each channel has its own decay, a row at a time. A workgroup takes 64 lines of one head of one span, and
// a thread keeps one in registers.
@compute @workgroup_size(LANES)
fn channels(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let span = span_number(id.z);
    let head = p.first_head + id.y;
    let line = min(LANES * id.x + lane, p.head_dim - 1);
    let is_real = line == LANES * id.x + lane;
    let rate = vector(p.a + head);
    let column = select(head / p.heads_per_group, head % p.groups, p.tiled != 0) * N + 4 * lane;
    var state: array<vec4<f32>, N / 4>;
    for (var i = 0u; i < turns(N / 4); i++) { state[i] = load_state(span.before, id.y, line, i); }
    for (var row = span.first_row; row < span.first_row + span.rows; row++) {
        if lane < N / 4 {
            keys[lane][0] = arena4(at(p.b, row) + column);
            reads[lane][0] = arena4(at(p.c, row) + column);
            var fade: vec4<f32>;
            for (var i = 0u; i < 4; i++) {
                let z = biased(row, head * N + 4 * lane + i);
                fade[i] = decay(select(p.floor * sigmoid(-rate * z), rate * softplus(z), p.floor == 0.0));
            }
            fades[lane] = fade;
        }
        workgroupBarrier();
        var squares = vec2(p.eps);
        var recalled = 0.0;
        for (var i = 0u; i < turns(N / 4); i++) {
            state[i] *= fades[i];
            recalled += dot(state[i], keys[i][0]);
            squares += vec2(dot(keys[i][0], keys[i][0]), dot(reads[i][0], reads[i][0]));
        }
        let factors = inverseSqrt(squares * vec2(1.0, f32(N)));
        let x = arena[at(p.x, row) + head * p.head_dim + line];
        let u = sigmoid(arena[at(p.own, row) + head]) * (x - factors.x * recalled) * factors.x;
        var y = 0.0;
        for (var i = 0u; i < turns(N / 4); i++) {
            state[i] += u * keys[i][0];
            y += dot(state[i], reads[i][0]);
        }
        if is_real { arena[at(p.out, row) + head * p.head_dim + line] = factors.y * y; }
        workgroupBarrier();
    }
    for (var i = 0u; i < turns(N / 4) && is_real; i++) { store_state(span.after, id.y, line, i, state[i]); }
}
