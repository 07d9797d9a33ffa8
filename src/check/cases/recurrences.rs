//! Cases of the ops that keep a recurrent state.

use super::*;

pub fn convolutions() -> Vec<Case> {
    let case = |(channels, taps, activation): (usize, usize, Activation)| {
        Case::new(format!("conv {channels}x{taps}"), EXACT, RAGGED, move |r| {
            let (weight, bias) = (r.vector(channels * taps, -1.0, 1.0), r.vector(channels, -1.0, 1.0));
            r.ops.state(7);
            let state = r.ops.state((taps - 1) * channels);
            OpKind::Conv(Conv { x: r.inset(channels), taps, weight, bias, activation, state })
        })
    };
    [
        (300, 4, Activation::Silu),
        (37, 2, Activation::Silu),
        (64, 8, Activation::Silu),
        (50, MAX_TAPS, Activation::Silu),
        (70, 3, Activation::Identity),
    ]
    .map(case)
    .into()
}

fn scan(kind: &'static str, steps: &[&[usize]], sizes: [usize; 4], tiled_groups: bool) -> Case {
    let [heads, head_dim, state_dim, groups] = sizes;
    Case::new(format!("scan {kind} {heads}x{head_dim}x{state_dim} in {groups}"), HALF, steps, move |r| {
        let (width, bc) = (heads * head_dim, groups * state_dim);
        let (kind, rates) = match kind {
            "mamba" => (ScanKind::Mamba { skip: r.vector(heads, -1.0, 1.0), gate: r.inset(heads) }, heads * state_dim),
            "mamba2" => (ScanKind::Mamba2 { skip: r.vector(heads, -1.0, 1.0) }, heads),
            "channels" | "floored channels" => {
                let floor = (kind != "channels").then_some(-5.0);
                (ScanKind::ChannelDeltaNet { beta: r.inset(heads), eps: 1e-6, floor }, heads)
            }
            _ => (ScanKind::DeltaNet { beta: r.inset(heads), eps: 1e-6 }, heads),
        };
        // From a memory of hundreds of rows to decay that underflows within a chunk.
        let a = (0..rates).map(|index| -[0.02, 12.0, 0.3][index % 3]).collect();
        let [x, b, c] = r.inset(width + 2 * bc).split([width, bc, bc]);
        let decays = if let ScanKind::ChannelDeltaNet { .. } = kind { heads * state_dim } else { heads };
        let dt = r.inset(decays);
        let dt_bias = r.vector(decays, -2.0, 1.0);
        r.ops.state(7);
        let state = r.ops.state(width * state_dim);
        OpKind::Scan(Scan { kind, x, b, c, dt, dt_bias, a, heads, head_dim, state_dim, groups, tiled_groups, state })
    })
}

pub fn scans() -> Vec<Case> {
    const CHUNKS: &[&[usize]] = &[&[131], &[1], &[64], &[1]];
    vec![
        scan("mamba", RAGGED, [75, 1, 16, 1], false),
        scan("mamba2", RAGGED, [6, 24, 64, 2], false),
        scan("mamba2", CHUNKS, [2, 64, 128, 1], false),
        scan("mamba2", SHORT, [2, 80, 256, 2], false),
        scan("deltanet", RAGGED, [6, 32, 48, 2], false),
        scan("deltanet", RAGGED, [4, 64, 64, 2], true),
        scan("deltanet", CHUNKS, [2, 128, 128, 1], true),
        scan("channels", RAGGED, [6, 24, 48, 3], false),
        scan("channels", SHORT, [1, 16, 256, 1], false),
        scan("floored channels", SHORT, [3, 128, 128, 3], false),
    ]
}
