//! The attention block. Biases, Q and K norms and sinks are used where the layer has them.

use super::net::{Join, Net};
use super::rope;
use crate::error::{Context, Result, ensure};
use crate::program::*;

pub struct Attention {
    pub head_dim: usize,
    pub rope: Rope,
    pub scale: f32,
    /// For an encoder, half of it lies on either side of a row.
    pub window: Option<usize>,
    /// Each head of Q is followed by a gate for its output.
    pub gated: bool,
    /// `attn_gate` projects the input to a factor for each head or value of the output, through this function.
    pub projected_gate: Option<Activation>,
    /// Even an image's cells see none after their own.
    pub is_always_causal: bool,
    /// V is normalised without weights, and is K's projection if it has none of its own.
    pub normalised_v: bool,
    /// An earlier cache layer to read instead of making one.
    pub shared_layer: Option<usize>,
    pub sparse: Option<Sparse>,
}

impl Attention {
    /// Full attention with the file's head size, RoPE and scale.
    pub fn new(net: &Net, pairing: Pairing) -> Result<Self> {
        if net.per_layer("attention.rope_pattern")? == Some(false) {
            return Self::unrotated(net);
        }
        let head_dim = head_dim(net, "")?;
        Self::with(head_dim, rope::scaled(net, head_dim, pairing)?).scaled_as_stated(net)
    }

    /// The same, with no positions.
    pub fn unrotated(net: &Net) -> Result<Self> {
        Self::with(head_dim(net, "")?, rope::none()).scaled_as_stated(net)
    }

    /// A window layer whose RoPE is not scaled, and has this base unless the file gives it its own.
    pub fn local(net: &Net, window: usize, usual_base: f32) -> Result<Self> {
        let own_size = net.opt_size("attention.key_length_swa")?.is_some();
        let head_dim = head_dim(net, if own_size { "_swa" } else { "" })?;
        Self { window: Some(window), ..Self::with(head_dim, rope::local(net, head_dim, usual_base)?) }
            .scaled_as_stated(net)
    }

    fn scaled_as_stated(self, net: &Net) -> Result<Self> {
        Ok(Self { scale: net.factor("attention.scale")?.unwrap_or(self.scale), ..self })
    }

    /// [`Self::local`] with a window, and otherwise [`Self::new`].
    pub fn within(net: &Net, window: Option<usize>, usual_base: f32) -> Result<Self> {
        window.map_or_else(|| Self::new(net, Pairing::Halves), |window| Self::local(net, window, usual_base))
    }

    pub fn with(head_dim: usize, rope: Rope) -> Self {
        Self {
            head_dim,
            rope,
            scale: (head_dim as f32).sqrt().recip(),
            window: None,
            gated: false,
            projected_gate: None,
            is_always_causal: false,
            normalised_v: false,
            shared_layer: None,
            sparse: None,
        }
    }

    pub fn apply(self, net: &mut Net, x: View, join: Join) -> Result<View> {
        let norm = net.rms("attn_norm", net.width)?;
        self.apply_after(net, x, Some(norm), join)
    }

    /// The block, on `norm(x)`.
    pub fn apply_after(self, net: &mut Net, x: View, norm: Option<Rms>, join: Join) -> Result<View> {
        let dim = self.head_dim;
        let heads = net.size("attention.head_count")?;
        let mut kv_heads = net.opt_size("attention.head_count_kv")?.unwrap_or(heads);
        if let Some(layer) = self.shared_layer {
            let cached = net.ops.cache().layers[layer];
            ensure!(cached.head_dim == dim, "layers that share keys have head sizes {dim} and {}", cached.head_dim);
            kv_heads = cached.kv_heads;
        }
        ensure!(heads % kv_heads == 0, "{heads} heads cannot share {kv_heads} KV heads evenly");

        let q_stride = if self.gated { 2 * dim } else { dim };
        let q_width = heads * q_stride;
        let kv_width = kv_heads * dim;
        let shapes = match self.shared_layer {
            _ if net.has("attn_qkv") => vec![("attn_qkv", q_width + 2 * kv_width)],
            Some(_) => vec![("attn_q", q_width)],
            None if self.normalised_v && !net.has("attn_v") => vec![("attn_q", q_width), ("attn_k", kv_width)],
            None => vec![("attn_q", q_width), ("attn_k", kv_width), ("attn_v", kv_width)],
        };
        let linear = |&(name, rows): &(&str, usize)| net.linear(name, x.width, Some(rows));
        let mut parts: Vec<Linear> = shapes.iter().map(linear).collect::<Result<_>>()?;
        let biased = parts.iter().filter(|part| part.bias.is_some()).count();
        ensure!(
            biased % parts.len() == 0,
            "only some of {} have a bias: convert the model again",
            net.full_name("attn_{q,k,v}")
        );
        let qkv_width = parts.iter().map(|part| part.weight.rows).sum();
        if self.projected_gate.is_some() {
            let is_by_head = net.length_of("attn_gate") == net.width * heads;
            parts.push(linear(&("attn_gate", if is_by_head { heads } else { q_width }))?);
        }
        let projected = net.project(x, norm, parts);
        let [qkv, gate] = projected.split([qkv_width, projected.width - qkv_width]);

        let (q, q_norm) = normalise(net, "attn_q_norm", qkv.columns(0, q_width), dim)?;
        let mut store = None;
        if self.shared_layer.is_none() {
            let (k, k_norm) = normalise(net, "attn_k_norm", qkv.columns(q_width, kv_width), dim)?;
            let v = qkv.columns(qkv.width - kv_width, kv_width);
            store = Some(Store { k, v, k_norm, v_norm: self.normalised_v.then(|| net.plain_rms(dim)) });
        } else {
            net.ignore(&["attn_k.weight", "attn_k.scale", "attn_v.weight", "attn_v.scale", "attn_k_norm.weight"]);
        }
        // The attention op applies a sigmoid for each value by itself.
        let is_fused = self.projected_gate == Some(Activation::Sigmoid) && gate.width == q_width;
        let beside_q = self.gated.then(|| (q.columns(dim, q_width - dim), q_stride));
        let fused_gate = beside_q.or(is_fused.then_some((gate, dim)));
        let soft_cap = net.factor("attn_logit_softcapping")?;
        let sinks = net.opt_vector("attn_sinks.weight", heads)?;
        let temperature = rope::temperature(net)?;
        let Self { rope, scale, sparse, .. } = self;
        ensure!(sparse.is_none() || soft_cap.is_none(), "sparse attention with a soft cap is not supported");

        let mut mixed = if net.is_encoder {
            let is_plain = fused_gate.is_none() && soft_cap.is_none() && sinks.is_none() && temperature.is_none();
            let keys = store.filter(|_| is_plain).context(|| "this architecture cannot attend both ways")?;
            let reach = self.window.map(|window| window / 2);
            net.ops.push(OpKind::SelfAttend(SelfAttend { q, keys, q_norm, rope, head_dim: dim, scale, reach }))
        } else {
            let layer = self.shared_layer.unwrap_or_else(|| net.ops.kv_layer(self.window, kv_heads, dim));
            let rotation = RopeStore { q, q_stride, heads, q_norm, rope, temperature, layer, store };
            let q = net.ops.push(OpKind::RopeStore(rotation));
            let reach = self.is_always_causal.then_some(0);
            net.ops.push(OpKind::Attend(Attend {
                q,
                heads,
                layer,
                scale,
                soft_cap,
                sinks,
                gate: fused_gate,
                reach,
                sparse,
            }))
        };
        if let Some(activation) = self.projected_gate.filter(|_| !is_fused) {
            let factors = net.activate(gate, activation);
            mixed = net.multiply(mixed, factors);
        }
        net.join("attn_output", mixed, join)
    }
}

/// A norm of all the heads together is applied here. One of each head is handed back, for the rotation to apply.
fn normalise(net: &mut Net, name: &str, heads: View, dim: usize) -> Result<(View, Option<Rms>)> {
    if heads.width > dim && net.length_of(name) == heads.width {
        return Ok((net.norm(name, heads, None, 1.0)?, None));
    }
    let has_norms = net.has("attn_q_norm") || net.has("attn_k_norm");
    Ok((heads, has_norms.then(|| net.rms(name, dim)).transpose()?))
}

pub fn head_dim(net: &Net, suffix: &str) -> Result<usize> {
    let default = net.width / net.size("attention.head_count")?;
    let dim = net.opt_size(&format!("attention.key_length{suffix}"))?.unwrap_or(default);
    let value_dim = net.opt_size(&format!("attention.value_length{suffix}"))?.unwrap_or(dim);
    ensure!(value_dim == dim, "keys of {dim} with values of {value_dim} are not supported: they must be of one size");
    let most = KvLayer::MAX_HEAD_DIM;
    ensure!((16..=most).contains(&dim) && dim % 16 == 0, "head size {dim} is not a multiple of 16 from 16 to {most}");
    Ok(dim)
}

/// This layer's window. The file may list the window layers or give their period; otherwise every `period`th
/// layer is global.
pub fn window(net: &Net, layer: usize, period: usize) -> Result<Option<usize>> {
    window_at(net, layer + 1, period)
}

/// The same where a period starts with its global layer.
pub fn window_after_global(net: &Net, layer: usize, period: usize) -> Result<Option<usize>> {
    window_at(net, layer, period)
}

fn window_at(net: &Net, phase: usize, period: usize) -> Result<Option<usize>> {
    const KEY: &str = "attention.sliding_window_pattern";
    let local = match net.opt::<usize>(KEY) {
        Ok(given) => !phase.is_multiple_of(given.unwrap_or(period)),
        Err(_) => net.per_layer(KEY)?.unwrap_or(true),
    };
    Ok(net.opt_size("attention.sliding_window")?.filter(|_| local))
}
