// What the decoders in blocks/ share. A weight is read in chunks of 32 values.

// value = scale * code - min, with one scale and min for each half. A word holds four signed codes.
struct Chunk {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: vec2<f32>,
    min: vec2<f32>,
}

alias Values = array<vec4<f32>, 8>;

const NIBBLES = vec4(0x0f0f0f0fu);

fn codes(word: u32) -> vec4<f32> {
    return vec4<f32>((vec4(bitcast<i32>(word)) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

fn expand(c: Chunk) -> Values {
    return Values(
        c.scale.x * codes(c.low.x) - c.min.x, c.scale.x * codes(c.low.y) - c.min.x,
        c.scale.x * codes(c.low.z) - c.min.x, c.scale.x * codes(c.low.w) - c.min.x,
        c.scale.y * codes(c.high.x) - c.min.y, c.scale.y * codes(c.high.y) - c.min.y,
        c.scale.y * codes(c.high.z) - c.min.y, c.scale.y * codes(c.high.w) - c.min.y,
    );
}

// `bits` bits of every byte, from bit `shift` up.
fn plane(words: vec4<u32>, shift: u32, bits: u32) -> vec4<u32> {
    return (words >> vec4(shift)) & vec4(0x01010101u * ((1u << bits) - 1));
}

// The low 16 bits, one to a byte.
fn spread(bits: u32) -> vec4<u32> {
    return (((vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u)) * 0x00204081u) & vec4(0x01010101u);
}

// Negates the magnitudes whose sign bits are set. None is zero, so nothing carries.
fn with_signs(magnitudes: vec4<u32>, bits: u32) -> vec4<u32> {
    let negative = spread(bits);
    return (magnitudes ^ (negative * 255)) + negative;
}

// Two runs of seven signs, each completed so that an even number is negative.
fn even_signs(first: u32, second: u32) -> u32 {
    let seven = vec2(first, second) & vec2(127u);
    let eight = seven | ((countOneBits(seven) & vec2(1u)) << vec2(7u));
    return eight.x | (eight.y << 8);
}

// Replaces each byte, which is below 16, by its entry in a table of bytes.
fn look_up(table: vec4<u32>, indices: vec4<u32>) -> vec4<u32> {
    var found = vec4(0u);
    for (var shift = 0u; shift < 32; shift += 8) {
        let i = indices >> vec4(shift);
        let odd = (i & vec4(4u)) != vec4(0u);
        let word = select(select(table.xxxx, table.yyyy, odd), select(table.zzzz, table.wwww, odd), (i & vec4(8u)) != vec4(0u));
        found |= ((word >> ((i & vec4(3u)) * 8)) & vec4(255u)) << vec4(shift);
    }
    return found;
}

// Scale and min `c` of a Q4_K or Q5_K block, from its first four words.
fn k_scale(head: vec4<u32>, c: u32) -> vec2<f32> {
    let bytes = head.yzw >> vec3(8 * (c & 3));
    let late = (vec2(bytes.z, bytes.z >> 4) & vec2(15u)) | ((bytes.xy >> vec2(2u)) & vec2(48u));
    return unpack2x16float(head.x) * vec2<f32>(select(bytes.xy & vec2(63u), late, c >= 4));
}

// Digit number `log3(power)` of every byte, read as a fraction in base 3.
fn trits(words: vec4<u32>, power: vec4<u32>) -> vec4<u32> {
    let pairs = vec4(0x00ff00ffu);
    let even = ((((words & pairs) * power) & pairs) * 3) >> vec4(8u);
    let odd = ((((words >> vec4(8u)) & pairs) * power) & pairs) * 3;
    return (even & vec4(0x00030003u)) | (odd & vec4(0x03000300u));
}
