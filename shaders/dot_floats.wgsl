// A thread's 32 activations, and their product with a chunk, in f32.

var<private> x: Values;
var<private> x_sums: vec2<f32>;

fn take_activations(values: Values) {
    x = values;
    x_sums = vec2(dot(x[0] + x[1] + x[2] + x[3], vec4(1.0)), dot(x[4] + x[5] + x[6] + x[7], vec4(1.0)));
}

fn chunk_product(c: Chunk) -> f32 {
    let low = codes(c.low.x) * x[0] + codes(c.low.y) * x[1] + codes(c.low.z) * x[2] + codes(c.low.w) * x[3];
    let high = codes(c.high.x) * x[4] + codes(c.high.y) * x[5] + codes(c.high.z) * x[6] + codes(c.high.w) * x[7];
    return dot(c.scale, vec2(dot(low, vec4(1.0)), dot(high, vec4(1.0)))) - dot(c.min, x_sums);
}
