//! The recurrent blocks: Mamba, Mamba-2, two kinds of gated DeltaNet and the gated short convolution.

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
        let state_dim = state_dim(net, "ssm.state_size")?;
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

fn state_dim(net: &Net, key: &str) -> Result<usize> {
    let state_dim = net.size(key)?;
    let fits = state_dim % 16 == 0 && state_dim <= MAX_STATE_DIM;
    ensure!(fits, "state size {state_dim} is not a multiple of 16 from 16 to {MAX_STATE_DIM}");
    Ok(state_dim)
}

/// Whether this layer of one of Qwen's hybrids is recurrent.
pub fn is_between_attention(net: &Net, layer: usize) -> Result<bool> {
    let period = net.opt_size("full_attention_interval")?.unwrap_or(4);
    Ok(net.per_layer("attention.recurrent_layers")?.unwrap_or(!(layer + 1).is_multiple_of(period)))
}

/// Whether this layer has no attention, which most hybrids' files mark by giving it no KV heads.
pub fn has_no_keys(net: &Net) -> Result<bool> {
    Ok(net.per_layer::<usize>("attention.head_count_kv")? == Some(0))
}

fn check_taps(taps: usize) -> Result<()> {
    ensure!((2..=MAX_TAPS).contains(&taps), "a convolution of {taps} taps is outside the limits of 2 to {MAX_TAPS}");
    Ok(())
}

fn push_conv(net: &mut Net, x: View, weight: Vector, bias: Option<Vector>, activation: Activation) -> View {
    let taps = weight.len() / x.width;
    let bias = bias.unwrap_or_else(|| vec![0.0; x.width].into());
    let state = net.ops.state((taps - 1) * x.width);
    net.ops.push(OpKind::Conv(Conv { x, taps, weight, bias, activation, state }))
}

fn convolve(net: &mut Net, name: &str, x: View, taps: usize, activation: Activation) -> Result<View> {
    check_taps(taps)?;
    let weight = net.vector(&format!("{name}.weight"), x.width * taps)?;
    let bias = net.opt_vector(&format!("{name}.bias"), x.width)?;
    Ok(push_conv(net, x, weight, bias, activation))
}

/// Taps that lie `dilation` rows apart are a longer convolution with zeros between them.
pub fn dilated_conv(net: &mut Net, name: &str, x: View, taps: usize, dilation: usize) -> Result<View> {
    let reach = (taps - 1) * dilation + 1;
    check_taps(reach)?;
    let spread = |own: &[f32]| -> Vec<f32> {
        (0..reach).map(|tap| if tap % dilation == 0 { own[tap / dilation] } else { 0.0 }).collect()
    };
    let weight = net.vector(&format!("{name}.weight"), x.width * taps)?.chunks(taps).flat_map(spread).collect();
    Ok(push_conv(net, x, weight, None, Activation::Silu))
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
    let heads = if matches!(kind, ScanKind::ChannelDeltaNet { .. }) { dt.width / state_dim } else { dt.width };
    let rates = if matches!(kind, ScanKind::Mamba { .. }) { heads * state_dim } else { heads };
    let a = net.vector("ssm_a", rates)?;
    let dt_bias = net.vector("ssm_dt.bias", dt.width)?;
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

pub struct DeltaNet {
    /// The order of the heads, unless the file says.
    pub tiled_groups: bool,
    /// The output's gate is a sigmoid, not SiLU.
    pub sigmoid_gate: bool,
}

impl DeltaNet {
    /// The block, on `norm(x)`.
    pub fn apply(self, net: &mut Net, x: View, norm: Option<Rms>, join: Join) -> Result<View> {
        let tiled_groups = net.opt("ssm.v_head_reordered")?.unwrap_or(self.tiled_groups);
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
        let projected = net.project(x, norm, parts);
        let [qkv, gate, beta, alpha] = projected.split([2 * qk + inner, inner, heads, heads]);
        let [q, k, v] = conv(net, qkv)?.split([qk, qk, inner]);
        let x = scan(net, ScanKind::DeltaNet { beta, eps: net.eps }, [v, k, q, alpha], state_dim, tiled_groups)?;
        let y = gated_norm(net, x, heads, gate, self.sigmoid_gate)?;
        net.join("ssm_out", y, join)
    }
}

/// The norm of each head, times a function of the gate.
fn gated_norm(net: &mut Net, x: View, heads: usize, gate: View, is_sigmoid: bool) -> Result<View> {
    let group = x.width / heads;
    let rms = repeat(net.rms("ssm_norm", group)?, heads);
    let silu = (!is_sigmoid).then_some((Gating::After, gate));
    let y = net.ops.push(OpKind::Norm(Norm { group, gate: silu, ..Norm::new(x, rms) }));
    Ok(if is_sigmoid { net.gate(y, gate) } else { y })
}

/// Kimi's DeltaNet, where each channel has its own decay. That and the output's gate come through a low rank.
pub fn channel_delta_net(net: &mut Net, x: View, join: Join) -> Result<View> {
    let heads = net.size("attention.head_count")?;
    let dim = state_dim(net, "kda.head_dim")?;
    let inner = heads * dim;
    let norm = Some(net.rms("attn_norm", net.width)?);
    let qkv = if net.has("attn_qkv") {
        net.project_each(x, norm.clone(), [("attn_qkv", 3 * inner)])?[0]
    } else {
        let [q, ..] = net.project_each(x, norm.clone(), ["attn_q", "attn_k", "attn_v"].map(|name| (name, inner)))?;
        View { width: 3 * inner, ..q }
    };
    let [forget, gate, beta] = net.project_each(x, norm, [("ssm_f_a", dim), ("ssm_g_a", dim), ("ssm_beta", heads)])?;
    let [forget] = net.project_each(forget, None, [("ssm_f_b", inner)])?;
    let [gate] = net.project_each(gate, None, [("ssm_g_b", inner)])?;

    let taps = net.size("ssm.conv_kernel")?;
    check_taps(taps)?;
    let mut weight = Vec::new();
    for part in ["q", "k", "v"] {
        weight.extend_from_slice(&net.vector(&format!("ssm_conv1d_{part}.weight"), inner * taps)?);
    }
    let [q, k, v] = push_conv(net, qkv, weight.into(), None, Activation::Silu).split([inner; 3]);
    let kind = ScanKind::ChannelDeltaNet { beta, eps: 1e-6, floor: net.factor("kda.gate_lower_bound")? };
    let x = scan(net, kind, [v, k, q, forget], dim, false)?;
    let y = gated_norm(net, x, heads, gate, true)?;
    net.join("attn_output", y, join)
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
