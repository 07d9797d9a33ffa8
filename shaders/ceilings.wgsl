// The most that the adapter can do, for `segno bench kernels` to measure the other kernels against.

@group(0) @binding(4) var<storage, read> source: array<vec4<f32>>;
@group(0) @binding(6) var<storage, read_write> copied: array<vec4<f32>>;

// A row of the grid is 256 workgroups, and a thread copies 16 bytes.
@compute @workgroup_size(256)
fn copy(@builtin(global_invocation_id) id: vec3<u32>) {
    copied[65536 * id.y + id.x] = source[65536 * id.y + id.x];
}

// A row of the grid is 64 workgroups, and a thread reads 4 pieces of 16 bytes. They are positive, so nothing is written.
@compute @workgroup_size(256)
fn read_only(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let at = 65536 * group.y + 1024 * group.x + lane;
    let sum = source[at] + source[at + 256] + source[at + 512] + source[at + 768];
    if any(sum < vec4(0.0)) {
        copied[at] = sum;
    }
}

// A thread does 256 turns of 16 independent multiply-adds.
@compute @workgroup_size(256)
fn multiply(@builtin(local_invocation_index) lane: u32) {
    let factor = source[lane];
    var sums = mat4x4(source[lane + 1], source[lane + 2], source[lane + 3], source[lane + 4]);
    for (var turn = 0u; turn < 256; turn++) {
        sums = mat4x4(fma(sums[0], factor, factor), fma(sums[1], factor, factor), fma(sums[2], factor, factor), fma(sums[3], factor, factor));
    }
    copied[lane] = sums * factor;
}
