//! The recurrent blocks: Mamba, Mamba-2, gated DeltaNet and the gated short convolution.

use super::net::{Join, Net, repeat};
use crate::error::{Result, ensure};
use crate::program::*;

/// The `ssm.*` keys, which each block reads in its own way.
struct Sizes {
    inner: usize,
    state_dim: usize,
    rank: usize,
    groups: usize,
}

impl Sizes {
    fn new(net: &Net) -> Result<Self> {
        let state_dim = net.size("ssm.state_size")?;
        let fits = state_dim % 16 == 0 && state_dim <= MAX_STATE_DIM;
        ensure!(fits, "state size {state_dim} is not a multiple of 16 from 16 to {MAX_STATE_DIM}");
        let groups = net.opt_size("ssm.group_count")?.unwrap_or(1);
        Ok(Self { inner: net.size("ssm.inner_size")?, state_dim, rank: net.size("ssm.time_step_rank")?, groups })
    }

    /// As `new`, where the rank is a number of heads.
    fn with_heads(net: &Net) -> Result<Self> {
        let sizes @ Self { inner, rank, groups, .. } = Self::new(net)?;
        ensure!(
            inner % rank == 0 && rank % groups == 0,
            "{inner} channels do not make {rank} heads in {groups} groups"
        );
        Ok(sizes)
    }
}

/// Whether this layer has no attention, which most hybrids' files mark by giving it no KV heads.
pub fn has_no_keys(net: &Net) -> Result<bool> {
    Ok(net.per_layer::<usize>("attention.head_count_kv")? == Some(0))
}

fn convolve(net: &mut Net, name: &str, x: View, taps: usize, activation: Activation) -> Result<View> {
    ensure!((2..=MAX_TAPS).contains(&taps), "a convolution of {taps} taps is outside the limits of 2 to {MAX_TAPS}");
    let weight = net.vector(&format!("{name}.weight"), x.width * taps)?;
    let bias = net.opt_vector(&format!("{name}.bias"), x.width)?.unwrap_or_else(|| vec![0.0; x.width].into());
    let state = net.ops.state((taps - 1) * x.width);
    Ok(net.ops.push(OpKind::Conv(Conv { x, taps, weight, bias, activation, state })))
}

fn conv(net: &mut Net, x: View) -> Result<View> {
    convolve(net, "ssm_conv1d", x, net.size("ssm.conv_kernel")?, Activation::Silu)
}

/// LFM's block: a convolution between two gates.
pub fn short_conv(net: &mut Net, x: View, join: Join) -> Result<View> {
    let input = net.linear("shortconv.in_proj", net.width, Some(3 * net.width))?;
    let [before, after, x] = net.project(x, Some(net.rms("attn_norm", net.width)?), vec![input]).split([net.width; 3]);
    let x = net.multiply(x, before);
    let x = convolve(net, "shortconv.conv", x, net.size("shortconv.l_cache")?, Activation::Identity)?;
    let y = net.multiply(x, after);
    net.join("shortconv.out_proj", y, join)
}

fn scan(net: &mut Net, kind: ScanKind, [x, b, c, dt]: [View; 4], state_dim: usize, tiled_groups: bool) -> Result<View> {
    let heads = dt.width;
    let rates = if matches!(kind, ScanKind::Mamba { .. }) { heads * state_dim } else { heads };
    let a = net.vector("ssm_a", rates)?;
    let dt_bias = net.vector("ssm_dt.bias", heads)?;
    let head_dim = x.width / heads;
    let groups = b.width / state_dim;
    let state = net.ops.state(x.width * state_dim);
    let scan = Scan { kind, x, b, c, dt, dt_bias, a, heads, head_dim, state_dim, groups, tiled_groups, state };
    Ok(net.ops.push(OpKind::Scan(scan)))
}

pub fn mamba(net: &mut Net, x: View, join: Join) -> Result<View> {
    let Sizes { inner, state_dim, rank, .. } = Sizes::new(net)?;
    let input = net.linear("ssm_in", net.width, Some(2 * inner))?;
    let [x, gate] = net.project(x, Some(net.rms("attn_norm", net.width)?), vec![input]).split([inner, inner]);
    let x = conv(net, x)?;
    let selection = net.linear("ssm_x", inner, Some(rank + 2 * state_dim))?;
    let mut selected = net.project(x, None, vec![selection]).split([rank, state_dim, state_dim]);
    if net.opt("ssm.dt_b_c_rms")?.unwrap_or(false) {
        for x in &mut selected {
            let norm = Norm::new(*x, net.plain_rms(x.width));
            *x = net.ops.push(OpKind::Norm(norm));
        }
    }
    let [dt, b, c] = selected;
    // The scan adds this bias.
    let dt = net.project(dt, None, vec![Linear { bias: None, ..net.linear("ssm_dt", rank, Some(inner))? }]);
    let y = scan(net, ScanKind::Mamba { skip: net.vector("ssm_d", inner)?, gate }, [x, b, c, dt], state_dim, false)?;
    net.join("ssm_out", y, join)
}

pub fn mamba2(net: &mut Net, x: View, join: Join) -> Result<View> {
    let Sizes { inner, state_dim, rank: heads, groups } = Sizes::with_heads(net)?;
    let bc = groups * state_dim;
    let input = net.linear("ssm_in", net.width, Some(2 * inner + 2 * bc + heads))?;
    let projected = net.project(x, Some(net.rms("attn_norm", net.width)?), vec![input]);
    let [gate, xbc, dt] = projected.split([inner, inner + 2 * bc, heads]);
    let [x, b, c] = conv(net, xbc)?.split([inner, bc, bc]);
    let x = scan(net, ScanKind::Mamba2 { skip: net.vector("ssm_d", heads)? }, [x, b, c, dt], state_dim, false)?;
    // Only the smallest Falcon-H1 models have no norm here.
    if net.architecture == "falcon-h1" && !net.has("ssm_norm") {
        let y = net.ops.elementwise(Elementwise::Glu { glu: Glu::Silu, gate, up: x });
        return net.join("ssm_out", y, join);
    }
    let rms = net.rms("ssm_norm", inner)?;
    let gate = Some((Gating::Before, gate));
    let y = net.ops.push(OpKind::Norm(Norm { group: inner / groups, gate, ..Norm::new(x, rms) }));
    net.join("ssm_out", y, join)
}

pub fn delta_net(net: &mut Net, x: View, tiled_groups: bool, join: Join) -> Result<View> {
    let Sizes { inner, state_dim, rank: heads, groups } = Sizes::with_heads(net)?;
    let qk = groups * state_dim;
    let ratio = heads / groups;
    let linear = |net: &Net, name: &str, rows: usize| net.linear(name, net.width, Some(rows));
    let mut parts = if net.has("attn_qkv_gate") {
        vec![linear(net, "attn_qkv_gate", 2 * qk + 2 * inner)?]
    } else if net.has("ssm_in") {
        vec![ungroup(net, "ssm_in", 2 * qk + 2 * inner, &[state_dim, state_dim, inner / groups, inner / groups])?]
    } else {
        vec![linear(net, "attn_qkv", 2 * qk + inner)?, linear(net, "attn_gate", inner)?]
    };
    parts.extend(if net.has("ssm_beta_alpha") {
        vec![linear(net, "ssm_beta_alpha", 2 * heads)?]
    } else if net.has("ssm_ba") {
        vec![ungroup(net, "ssm_ba", 2 * heads, &[ratio, ratio])?]
    } else {
        vec![linear(net, "ssm_beta", heads)?, linear(net, "ssm_alpha", heads)?]
    });
    let projected = net.project(x, Some(net.rms("attn_norm", net.width)?), parts);
    let [qkv, gate, beta, alpha] = projected.split([2 * qk + inner, inner, heads, heads]);
    let [q, k, v] = conv(net, qkv)?.split([qk, qk, inner]);
    let x = scan(net, ScanKind::DeltaNet { beta, eps: net.eps }, [v, k, q, alpha], state_dim, tiled_groups)?;
    let rms = repeat(net.rms("ssm_norm", inner / heads)?, heads);
    let gate = Some((Gating::After, gate));
    let y = net.ops.push(OpKind::Norm(Norm { group: inner / heads, gate, ..Norm::new(x, rms) }));
    net.join("ssm_out", y, join)
}

/// Reorders rows that are grouped by K head, each group holding fields of these sizes, into one run for each field.
fn ungroup(net: &mut Net, name: &str, rows: usize, fields: &[usize]) -> Result<Linear> {
    let from = net.linear(name, net.width, Some(rows))?;
    let group: usize = fields.iter().sum();
    let mut runs = Vec::new();
    for (index, size) in fields.iter().enumerate() {
        let first: usize = fields[..index].iter().sum();
        runs.extend((first..from.weight.rows).step_by(group).map(|start| start..start + size));
    }
    Ok(net.rows_of(&from, &runs))
}
