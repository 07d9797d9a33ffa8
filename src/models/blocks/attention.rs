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
    /// V is normalised without weights, and is K's projection if it has none of its own.
    pub normalised_v: bool,
    /// An earlier cache layer to read instead of making one.
    pub shared_layer: Option<usize>,
}

impl Attention {
    /// Full attention with the file's head size and RoPE.
    pub fn new(net: &Net, pairing: Pairing) -> Result<Self> {
        let head_dim = head_dim(net, "")?;
        Ok(Self::with(head_dim, rope::scaled(net, head_dim, pairing)?))
    }

    /// A Gemma window layer.
    pub fn local(net: &Net, window: usize) -> Result<Self> {
        let own_size = net.opt_size("attention.key_length_swa")?.is_some();
        let head_dim = head_dim(net, if own_size { "_swa" } else { "" })?;
        Ok(Self { window: Some(window), ..Self::with(head_dim, rope::local(net, head_dim)?) })
    }

    pub fn with(head_dim: usize, rope: Rope) -> Self {
        let scale = (head_dim as f32).sqrt().recip();
        Self { head_dim, rope, scale, window: None, gated: false, normalised_v: false, shared_layer: None }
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
        let parts =
            shapes.iter().map(|&(name, rows)| net.linear(name, net.width, Some(rows))).collect::<Result<_>>()?;
        let qkv = net.project(x, norm, parts);

        let store = match self.shared_layer {
            Some(_) => None,
            None => Some(Store {
                k: qkv.columns(q_width, kv_width),
                v: qkv.columns(qkv.width - kv_width, kv_width),
                k_norm: net.opt_rms("attn_k_norm", dim)?,
                v_norm: self.normalised_v.then(|| net.plain_rms(dim)),
            }),
        };
        let q = qkv.columns(0, q_width);
        let q_norm = net.opt_rms("attn_q_norm", dim)?;
        let gate = self.gated.then(|| (q.columns(dim, q_width - dim), q_stride));
        let soft_cap = net.factor("attn_logit_softcapping")?;
        let sinks = net.opt_vector("attn_sinks.weight", heads)?;
        if net.is_encoder {
            let is_plain = gate.is_none() && soft_cap.is_none() && sinks.is_none();
            let keys = store.filter(|_| is_plain).context(|| "this architecture cannot attend both ways")?;
            let reach = self.window.map(|window| window / 2);
            let op = SelfAttend { q, keys, q_norm, rope: self.rope, head_dim: dim, scale: self.scale, reach };
            let mixed = net.ops.push(OpKind::SelfAttend(op));
            return net.join("attn_output", mixed, join);
        }
        let layer = self.shared_layer.unwrap_or_else(|| net.ops.kv_layer(self.window, kv_heads, dim));
        let q =
            net.ops.push(OpKind::RopeStore(RopeStore { q, q_stride, heads, q_norm, rope: self.rope, layer, store }));
        let mixed = net.ops.push(OpKind::Attend(Attend {
            q,
            heads,
            layer,
            scale: self.scale,
            soft_cap,
            sinks,
            gate,
            reach: None,
        }));
        net.join("attn_output", mixed, join)
    }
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
    const KEY: &str = "attention.sliding_window_pattern";
    let local = match net.opt::<usize>(KEY) {
        Ok(given) => !(layer + 1).is_multiple_of(given.unwrap_or(period)),
        Err(_) => net.per_layer(KEY)?.unwrap_or(true),
    };
    Ok(net.opt_size("attention.sliding_window")?.filter(|_| local))
}
