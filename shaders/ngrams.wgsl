// Hashes each row's last tokens to rows of a table, as `Ngrams` in src/program says. A workgroup takes a span, and a
// thread one head. WGSL has no 64-bit integers, so a hash is four digits of 16 bits.

@group(0) @binding(6) var<storage, read_write> pool: array<f32>;

fn digits(integers: u32, index: u32) -> vec4<u32> {
    return vec4<u32>(vector4(integers + 4 * index));
}

fn low_word(integers: u32, index: u32) -> u32 {
    return digits(integers, index).x | (digits(integers, index).y << 16);
}

fn times(factor: vec4<u32>, token: u32) -> vec4<u32> {
    var product = vec4(0u);
    for (var half = 0u; half < 2; half++) {
        var carry = 0u;
        for (var i = half; i < 4; i++) {
            let sum = factor[i - half] * ((token >> (16 * half)) & 0xffff) + product[i] + carry;
            product[i] = sum & 0xffff;
            carry = sum >> 16;
        }
    }
    return product;
}

// `size` is below 2^31.
fn remainder(hash: vec4<u32>, size: u32) -> u32 {
    var rest = 0u;
    for (var i = 0u; i < turns(64); i++) {
        rest = 2 * rest + ((hash[3 - i / 16] >> (15 - i % 16)) & 1);
        rest -= select(0u, size, rest >= size);
    }
    return rest;
}

@compute @workgroup_size(LANES)
fn main(@builtin(local_invocation_index) head: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let span = span_number(id.x);
    let kept = p.order - 1;
    // Entry i is the token i rows back, plus one.
    var window = vec4(0.0);
    for (var i = 0u; i < kept && span.before != NONE; i++) { window[i + 1] = pool[span.before * kept + i]; }
    // The two slots may be one.
    storageBarrier();
    if head >= p.out.y / 2 { return; }
    for (var row = span.first_row; row < span.first_row + span.rows; row++) {
        let token = whole(arena[at(p.tokens, row)]);
        window.x = f32(token + 1);
        var hash = vec4(0u);
        for (var i = 0u; i < 2 + head / p.heads_per_order; i++) {
            hash ^= times(digits(p.multipliers, i), select(whole(window[i]) - 1, p.boundary, whole(window[i]) == 0));
        }
        let index = low_word(p.offsets, head) + remainder(hash, low_word(p.sizes, head));
        arena[at(p.out, row) + 2 * head] = f32(index >> 16);
        arena[at(p.out, row) + 2 * head + 1] = f32(index & 0xffff);
        window = select(window.xxyz, vec4(0.0), token == p.boundary);
    }
    for (var i = 0u; i < kept && head == 0; i++) { pool[span.after * kept + i] = window[i + 1]; }
}
