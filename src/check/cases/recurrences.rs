//! Cases of the ops that keep a recurrent state.

use super::*;

pub fn convolutions() -> Vec<Case> {
    let case = |(channels, taps, activation): (usize, usize, Activation)| {
        Case::new(format!("conv {channels}x{taps}"), EXACT, RAGGED, move |r| {
            let weight = r.vector(channels * taps, -1.0, 1.0);
            let bias = r.vector(channels, -1.0, 1.0);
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
        let width = heads * head_dim;
        let bc = groups * state_dim;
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

/// A convolution, the scan that reads it, and a gated norm: of each head for DeltaNet, and of each group for Mamba-2.
fn convolved(kind: &'static str, [heads, head_dim, state_dim, groups]: [usize; 4], tiled_groups: bool) -> Case {
    let name = format!("conv, {kind} {heads}x{head_dim}x{state_dim} in {groups} and norm");
    Case::new(name, HALF, &[&[1], &[8, 3], &[11, 1], &[1, 1, 2]], move |r| {
        let width = heads * head_dim;
        let common = groups * state_dim;
        let channels = width + 2 * common;
        let [x, gate, dt, beta] = r.inset(channels + width + 2 * heads).split([channels, width, heads, heads]);
        let weight = r.vector(4 * channels, -1.0, 1.0);
        let bias = r.vector(channels, -1.0, 1.0);
        let state = r.ops.state(3 * channels);
        let convolved =
            r.ops.push(OpKind::Conv(Conv { x, taps: 4, weight, bias, activation: Activation::Silu, state }));
        let (kind, [x, b, c], gating, group) = if kind == "deltanet" {
            let [c, b, x] = convolved.split([common, common, width]);
            (ScanKind::DeltaNet { beta, eps: 1e-6 }, [x, b, c], Gating::After, head_dim)
        } else {
            let kind = ScanKind::Mamba2 { skip: r.vector(heads, -1.0, 1.0) };
            (kind, convolved.split([width, common, common]), Gating::Before, width / groups)
        };
        let a = r.vector(heads, -1.0, -0.02);
        let dt_bias = r.vector(heads, -2.0, 1.0);
        let state = r.ops.state(width * state_dim);
        let scan = Scan { kind, x, b, c, dt, dt_bias, a, heads, head_dim, state_dim, groups, tiled_groups, state };
        let x = r.ops.push(OpKind::Scan(scan));
        let norm = Norm { group, gate: Some((gating, gate)), ..Norm::new(x, r.rms(width)) };
        OpKind::GatherRows(r.ops.push(OpKind::Norm(norm)))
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
        convolved("deltanet", [4, 48, 128, 2], true),
        convolved("deltanet", [6, 16, 48, 2], false),
        convolved("mamba2", [4, 32, 256, 2], false),
    ]
}
