// The body, in bytes: runs of 32, 16 and 4 bytes, each byte five digits in base 3, or four in the last run.
fn unpack_X(b: u32, c: u32, d: f32) -> Chunk {
    var powers = array(1u, 3u, 9u, 27u, 81u, 1u, 9u, 81u);
    let power = vec4(powers[c]);
    let low = quad_X(b + select(0u, 8u, c >= 5));
    var high = trits(quad_X(b + 4), power);
    if c == 7 {
        high = trits(vec4(word_X(b + 12)), vec4(1u, 3u, 9u, 27u));
    } else if c >= 5 {
        high = trits(low, 3 * power);
    }
    return Chunk(trits(low, power), high, vec2(d), vec2(d));
}
