// What dot_floats.wgsl gives, with each 16 activations rounded to int8 and multiplied four at a time. Each half has a
// plane of codes, and one of their scale, their sum and the squares.

const PLANES = 4u;

alias Half = array<vec4<f32>, 4>;

var<private> x_low: vec4<u32>;
var<private> x_high: vec4<u32>;
var<private> x_scale: vec2<f32>;
var<private> x_sums: vec2<f32>;
var<private> x_squares: f32;

fn dot16(a: vec4<u32>, b: vec4<u32>) -> f32 {
    return f32(dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w));
}

fn put_half(x: Half, half: u32, item: u32) {
    let four = max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3])));
    let range = max(max(max(four.x, four.y), max(four.z, four.w)), 1e-30);
    let by = 1.0 / range;
    let rounded = vec4(pack4x8snorm(x[0] * by), pack4x8snorm(x[1] * by), pack4x8snorm(x[2] * by), pack4x8snorm(x[3] * by));
    put_prepared(half, item, rounded);
    put_prepared(2 + half, item, bitcast<vec4<u32>>(vec4(range / 127.0, dot16(rounded, vec4(0x01010101u)), squares, 0.0)));
}

fn take_activations(item: u32) {
    x_low = prepared(0, item);
    x_high = prepared(1, item);
    let low = bitcast<vec4<f32>>(prepared(2, item));
    let high = bitcast<vec4<f32>>(prepared(3, item));
    x_scale = vec2(low.x, high.x);
    x_sums = vec2(low.y, high.y);
    x_squares = low.z + high.z;
}

fn chunk_product(c: Chunk) -> f32 {
    return dot(x_scale, c.scale * vec2(dot16(c.low, x_low), dot16(c.high, x_high)) - c.min * x_sums);
}
