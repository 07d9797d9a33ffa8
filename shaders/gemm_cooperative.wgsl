// What gemm_plain.wgsl gives, on the GPU's matrix units. They multiply squares of SIDE by SIDE in f16, with sums in f32.
// The subgroups take the squares of the result in turn, at most SQUARES each.
//
// f16 has a narrow range, so a first pass finds each slot's largest activation, and scales it to LARGEST.

const ACROSS = TILE / SIDE;
// A row of a chunk, padded so that the rows start in different banks.
const STRIDE = 40u;
const LARGEST = 1024.0;

struct TileThread {
    @builtin(local_invocation_index) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
}

// The weight rows, and then the slots.
var<workgroup> tiles: array<f16, 2 * TILE * STRIDE>;
// [slot][weight row]
var<workgroup> results: array<f32, TILE * TILE>;

fn put_four(lane: u32, k: u32, four: vec4<f32>) {
    for (var i = 0u; i < 4; i++) { tiles[lane * STRIDE + 4 * k + i] = f16(four[i]); }
}

fn largest_activation(slot: u32) -> f32 {
    var most = vec4(1e-30);
    for (var column = 0u; column < p.cols; column += 4) { most = max(most, abs(activations(slot, column))); }
    return max(max(most.x, most.y), max(most.z, most.w));
}

fn multiply_tiles(t: TileThread, source: Source, count: u32) -> array<vec4<f32>, 8> {
    var scale = 1.0;
    if t.lane >= TILE {
        scale = LARGEST / largest_activation(source.slot);
        factors[t.lane - TILE] = norm_factor(squares) / scale;
    }
    let in_use = (count + SIDE - 1) / SIDE * ACROSS;
    var totals: array<Totals, SQUARES>;
    for (var index = 0u; 32 * index < p.cols; index++) {
        if t.lane < TILE {
            var values = weight_values(source, index);
            for (var k = 0u; k < 8; k++) { put_four(t.lane, k, values[k]); }
        } else {
            for (var k = 0u; k < turns(8); k++) { put_four(t.lane, k, scale * activations(source.slot, 32 * index + 4 * k)); }
        }
        workgroupBarrier();
        for (var i = 0u; i < SQUARES; i++) {
            let square = i * t.subgroups + t.subgroup;
            if square >= in_use { continue; }
            for (var k = 0u; k < 32; k += SIDE) {
                let inputs = coopLoadT<Inputs>(&tiles[(TILE + square / ACROSS * SIDE) * STRIDE + k], STRIDE);
                let weights = coopLoad<Weights>(&tiles[square % ACROSS * SIDE * STRIDE + k], STRIDE);
                totals[i] = coopMultiplyAdd(inputs, weights, totals[i]);
            }
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < SQUARES; i++) {
        let square = i * t.subgroups + t.subgroup;
        if square < in_use { coopStoreT(totals[i], &results[square / ACROSS * SIDE * TILE + square % ACROSS * SIDE], TILE); }
    }
    workgroupBarrier();
    var sums: array<vec4<f32>, 8>;
    for (var j = 0u; j < 8; j++) {
        let first = (8 * j + t.lane / 16) * TILE + t.lane % 16;
        sums[j] = vec4(results[first], results[first + 16], results[first + 32], results[first + 48]);
    }
    return sums;
}
