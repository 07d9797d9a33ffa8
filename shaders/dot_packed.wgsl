// What dot_floats.wgsl gives, with each 16 activations rounded to int8 and multiplied four at a time.

var<private> x: Values;
var<private> x_low: vec4<u32>;
var<private> x_high: vec4<u32>;
var<private> x_scale: vec2<f32>;
var<private> x_sums: vec2<f32>;

fn dot16(a: vec4<u32>, b: vec4<u32>) -> f32 {
    return f32(dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w));
}

fn largest(first: u32) -> f32 {
    let four = max(max(abs(x[first]), abs(x[first + 1])), max(abs(x[first + 2]), abs(x[first + 3])));
    return max(max(max(four.x, four.y), max(four.z, four.w)), 1e-30);
}

fn rounded(first: u32, by: f32) -> vec4<u32> {
    return vec4(pack4x8snorm(x[first] * by), pack4x8snorm(x[first + 1] * by), pack4x8snorm(x[first + 2] * by), pack4x8snorm(x[first + 3] * by));
}

fn take_activations(values: Values) {
    x = values;
    let range = vec2(largest(0), largest(4));
    x_low = rounded(0, 1.0 / range.x);
    x_high = rounded(4, 1.0 / range.y);
    x_scale = range / 127.0;
    x_sums = vec2(dot16(x_low, vec4(0x01010101u)), dot16(x_high, vec4(0x01010101u)));
}

fn chunk_product(c: Chunk) -> f32 {
    return dot(x_scale, c.scale * vec2(dot16(c.low, x_low), dot16(c.high, x_high)) - c.min * x_sums);
}
