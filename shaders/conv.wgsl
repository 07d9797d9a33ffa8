// out[t] = f(bias + sum of weight[j] * x[t + j - (TAPS - 1)]). A thread takes one channel of one span, with its
// history in registers; a page of `pool` is [TAPS - 1][channels].

@group(0) @binding(6) var<storage, read_write> pool: array<u32>;

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let channel = id.x;
    let channels = p.out.y;
    if channel >= channels { return; }
    let span = span_number(id.y);
    var weights: array<f32, TAPS>;
    var inputs: array<f32, TAPS>;
    for (var j = 0u; j < TAPS; j++) {
        weights[j] = vector(p.weight + channel * TAPS + j);
        if j > 0 && span.before != NONE {
            inputs[j] = bitcast<f32>(pool[(span.before * (TAPS - 1) + j - 1) * channels + channel]);
        }
    }
    for (var row = span.first_row; row < span.first_row + span.rows; row++) {
        for (var j = 1u; j < TAPS; j++) { inputs[j - 1] = inputs[j]; }
        inputs[TAPS - 1] = arena[at(p.x, row) + channel];
        var sum = vector(p.bias + channel);
        for (var j = 0u; j < TAPS; j++) { sum += weights[j] * inputs[j]; }
        arena[at(p.out, row) + channel] = activated(ACTIVATION, sum);
    }
    for (var j = 1u; j < TAPS; j++) { pool[(span.after * (TAPS - 1) + j - 1) * channels + channel] = bitcast<u32>(inputs[j]); }
}
