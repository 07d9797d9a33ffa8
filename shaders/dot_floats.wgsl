// A chunk of activations as matvec.wgsl stages it, and its product with a chunk of weights, in f32. Each half has four
// planes of values and one of their sum and squares.

const PLANES = 10u;

alias Half = array<vec4<f32>, 4>;

var<private> x: Values;
var<private> x_sums: vec2<f32>;
var<private> x_squares: f32;

fn put_half(values: Half, half: u32, item: u32) {
    for (var i = 0u; i < 4; i++) { put_prepared(4 * half + i, item, bitcast<vec4<u32>>(values[i])); }
    let sum = dot(values[0] + values[1] + values[2] + values[3], vec4(1.0));
    put_prepared(8 + half, item, bitcast<vec4<u32>>(vec4(sum, squares, 0.0, 0.0)));
}

fn take_activations(item: u32) {
    for (var i = 0u; i < 8; i++) { x[i] = bitcast<vec4<f32>>(prepared(i, item)); }
    let low = bitcast<vec4<f32>>(prepared(8, item));
    let high = bitcast<vec4<f32>>(prepared(9, item));
    x_sums = vec2(low.x, high.x);
    x_squares = low.y + high.y;
}

fn chunk_product(c: Chunk) -> f32 {
    let low = codes(c.low.x) * x[0] + codes(c.low.y) * x[1] + codes(c.low.z) * x[2] + codes(c.low.w) * x[3];
    let high = codes(c.high.x) * x[4] + codes(c.high.y) * x[5] + codes(c.high.z) * x[6] + codes(c.high.w) * x[7];
    return dot(c.scale, vec2(dot(low, vec4(1.0)), dot(high, vec4(1.0)))) - dot(c.min, x_sums);
}
