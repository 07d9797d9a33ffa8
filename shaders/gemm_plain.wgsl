// Multiplies the tiles of gemm.wgsl with each thread adding to its own sums. `Stored` is f16 where that loses little.

struct TileThread {
    @builtin(local_invocation_index) lane: u32,
}

var<workgroup> weight_tile: array<array<vec4<Stored>, TILE>, 8>;
var<workgroup> input_tile: array<array<vec4<f32>, TILE>, 8>;

// Sum `[j][n]` is of slot `8 * j + lane / 16` and weight row `16 * n + lane % 16`. It also sets `factors`.
fn multiply_tiles(t: TileThread, source: Source, count: u32) -> array<vec4<f32>, 8> {
    let lane = t.lane;
    let r = lane % 16;
    var sums: array<vec4<f32>, 8>;
    for (var index = 0u; 32 * index < p.cols; index++) {
        if lane < TILE {
            var values = weight_values(source, index);
            for (var k = 0u; k < 8; k++) { weight_tile[k][lane] = vec4<Stored>(values[k]); }
        } else {
            for (var k = 0u; k < turns(8); k++) { input_tile[k][lane - TILE] = activations(source.slot, 32 * index + 4 * k); }
        }
        workgroupBarrier();
        for (var k = 0u; k < turns(8); k++) {
            let rows = mat4x4(vec4<f32>(weight_tile[k][r]), vec4<f32>(weight_tile[k][r + 16]),
                              vec4<f32>(weight_tile[k][r + 32]), vec4<f32>(weight_tile[k][r + 48]));
            for (var j = 0u; j < 8; j++) {
                if 8 * j < count { sums[j] += input_tile[k][8 * j + lane / 16] * rows; }
            }
        }
        workgroupBarrier();
    }
    if lane >= TILE { factors[lane - TILE] = norm_factor(squares); }
    workgroupBarrier();
    return sums;
}
