//! DFlash: a few layers that fill in a block of masks at once. Their keys and values for the target's rows are
//! projections of a fusion of its layers. DFlash2 adds convolutions within the block, and a selector.

use super::{Drafting, Kind, ROLES, Selector, TAPPED, Target, Traits, store};
use crate::Token;
use crate::error::{Result, bail, ensure};
use crate::models::blocks::attention::{self, Attention};
use crate::models::blocks::feed_forward::FeedForward;
use crate::models::blocks::net::{Join, Net};
use crate::program::*;

const USUAL_BLOCK: usize = 16;

pub struct DFlash;

/// What a layer knows before it meets the block.
struct Context {
    attention: Attention,
    cache_layer: usize,
    /// The target's rows' keys, then their values unless those are the keys.
    projected: View,
    is_context: View,
    is_block: View,
}

impl Kind for DFlash {
    fn build(&self, net: &mut Net, target: &Target) -> Result<Traits> {
        target.check_width(net.width)?;
        let tap = target.layer_inputs(net)?;
        let tapped = net.ops.input(TAPPED, tap.views.len() * net.width);
        let roles = net.ops.input(ROLES, 2);
        let fused = net.join("fc", tapped, Join::NONE)?;
        let fused = net.norm("enc.output_norm", fused, None, 1.0)?;
        let layers = net.layers;
        let context = |index| net.in_layer(index, |net| Context::new(net, index, fused, roles));
        let contexts = (0..layers).map(context).collect::<Result<Vec<_>>>()?;
        let stores_end = net.ops.ops().len();

        let scale = net.factor("embedding_scale")?.unwrap_or(1.0);
        let mut x = target.embed(net, "token_embd", scale)?;
        for (index, context) in contexts.iter().enumerate() {
            x = net.in_layer(index, |net| context.layer(net, x))?;
        }
        let x = net.norm("output_norm", x, None, 1.0)?;
        let selector = net.has("selector_hidden").then(|| Selector::new(net, x, target.0.vocabulary)).transpose()?;
        let output = target.output(net, "output")?;
        let tokens = target.reduced_vocabulary(net, output.weight.rows)?;
        let scale = net.factor("logit_scale")?.unwrap_or(1.0);
        let x = net.matmul(Matmul { x, norm: None, parts: vec![output], glu: None, scale, residual: None });
        if let Some(cap) = net.factor("final_logit_softcapping")? {
            net.ops.elementwise(Elementwise::SoftCap { x, cap });
        }

        let mask: u32 = net.file().req("tokenizer.ggml.mask_token_id")?;
        ensure!((mask as usize) < target.0.vocabulary, "its mask is token {mask}, which the model does not have");
        let is_causal = net.opt("attention.causal")?.unwrap_or(false);
        Ok(Traits {
            name: if selector.is_some() { "draft-dflash2" } else { "draft-dflash" },
            taps: vec![tap],
            drafting: Drafting::Block { mask: Token(mask), is_causal, selector },
            longest: net.opt_size("block_size")?.unwrap_or(USUAL_BLOCK) - 1,
            tokens,
            stores_end,
        })
    }
}

impl Context {
    fn new(net: &mut Net, index: usize, fused: View, roles: View) -> Result<Self> {
        let attention = Attention::new(net, Pairing::Halves)?;
        let kv_heads = net.size("attention.head_count_kv")?;
        let cache_layer = net.ops.kv_layer(attention::window(net, index, usize::MAX)?, kv_heads, attention.head_dim);
        let projected = net.project(fused, None, key_parts(net, kv_heads * attention.head_dim)?);
        let [is_context, is_block] = roles.split([1, 1]);
        let context = Self { attention, cache_layer, projected, is_context, is_block };
        let keys = context.keys(net, projected)?;
        store(net, cache_layer, context.attention.rope.clone(), keys);
        Ok(context)
    }

    fn keys(&self, net: &Net, projected: View) -> Result<Store> {
        let KvLayer { kv_heads, head_dim, .. } = net.ops.cache().layers[self.cache_layer];
        let width = kv_heads * head_dim;
        Ok(Store {
            k: projected.columns(0, width),
            v: projected.columns(projected.width - width, width),
            k_norm: Some(net.rms("attn_k_norm", head_dim)?),
            v_norm: (projected.width == width).then(|| net.plain_rms(head_dim)),
        })
    }

    fn layer(&self, net: &mut Net, x: View) -> Result<View> {
        let x = self.block(net, "attn", "post_attention_norm", x, 1.0, |net, x| self.attend(net, x))?;
        let glu = match net.opt::<String>("hidden_activation")?.as_deref() {
            None | Some("silu") => Glu::Silu,
            Some("gelu" | "gelu_pytorch_tanh") => Glu::Gelu,
            Some(other) => bail!("its activation {other:?} is not supported"),
        };
        let scale = net.opt_vector("layer_output_scale.weight", 1)?.map_or(1.0, |scale| scale[0]);
        self.block(net, "ffn", "post_ffw_norm", x, scale, |net, x| {
            FeedForward::gated(glu).dense(net, "", x, None, Join::NONE)
        })
    }

    /// `scale * (x + inner(norm(x)))`, with any convolutions around `inner` and any norm after them.
    fn block(
        &self,
        net: &mut Net,
        name: &str,
        post_norm: &str,
        x: View,
        scale: f32,
        inner: impl FnOnce(&mut Net, View) -> Result<View>,
    ) -> Result<View> {
        let normalised = net.norm(&format!("{name}_norm"), x, None, 1.0)?;
        let y = if net.has(&format!("{name}_conv_proj")) {
            let [before, after] = Convolution::pair(net, name, normalised)?;
            let mixed = before.apply(net, normalised, self.is_block);
            let y = inner(net, mixed)?;
            after.apply(net, y, self.is_block)
        } else {
            inner(net, normalised)?
        };
        if net.has(post_norm) {
            return net.norm(post_norm, y, Some(x), scale);
        }
        ensure!(scale == 1.0, "a layer's scale is not supported without a norm before it");
        Ok(net.ops.elementwise(Elementwise::Add { left: x, right: y }))
    }

    fn attend(&self, net: &mut Net, x: View) -> Result<View> {
        let Attention { head_dim, scale, ref rope, .. } = self.attention;
        let layer = self.cache_layer;
        let kv_heads = net.ops.cache().layers[layer].kv_heads;
        let heads = net.size("attention.head_count")?;
        ensure!(heads % kv_heads == 0, "{heads} heads cannot share {kv_heads} KV heads evenly");
        let mut parts = vec![net.linear("attn_q", net.width, Some(heads * head_dim))?];
        parts.extend(key_parts(net, kv_heads * head_dim)?);
        let [q, own] = net.project(x, None, parts).split([heads * head_dim, self.projected.width]);

        // The target's rows are stored again, as they were.
        let left = net.multiply(self.projected, self.is_context);
        let right = net.multiply(own, self.is_block);
        let either = net.ops.elementwise(Elementwise::Add { left, right });
        let store = Some(self.keys(net, either)?);
        let q_norm = Some(net.rms("attn_q_norm", head_dim)?);
        let rotation =
            RopeStore { q, q_stride: head_dim, heads, q_norm, rope: rope.clone(), temperature: None, layer, store };
        let q = net.ops.push(OpKind::RopeStore(rotation));
        let sinks = net.opt_vector("attn_sinks.weight", heads)?;
        let mixed = net.ops.push(OpKind::Attend(Attend { sinks, ..Attend::new(q, heads, layer, scale) }));
        let scale = net.factor("attention.value_scale")?.unwrap_or(1.0);
        net.join("attn_output", mixed, Join { residual: None, scale })
    }
}

fn key_parts(net: &Net, rows: usize) -> Result<Vec<Linear>> {
    let names = ["attn_k", "attn_v"].into_iter().filter(|&name| name == "attn_k" || net.has(name));
    names.map(|name| net.linear(name, net.width, Some(rows))).collect()
}

/// `y[t] = Σ_j (fixed[j] + varying[t][j]) * x[t - j]` within the block, with one varying weight for a group of channels.
struct Convolution {
    /// `[tap][channel]`
    fixed: Vec<f32>,
    /// `[tap][group]`
    varying: View,
    taps: usize,
}

impl Convolution {
    /// The two around one block, whose varying weights are both projections of its input.
    fn pair(net: &mut Net, name: &str, x: View) -> Result<[Self; 2]> {
        let taps = net.size("conv_kernel_size")?;
        let group = net.size("conv_group_size")?;
        ensure!(
            (2..=MAX_TAPS).contains(&taps),
            "a convolution of {taps} taps is outside the limits of 2 to {MAX_TAPS}"
        );
        ensure!(net.width.is_multiple_of(group), "{} channels make no groups of {group}", net.width);
        let each = taps * net.width / group;
        let projection = net.linear(&format!("{name}_conv_proj"), net.width, Some(2 * each))?;
        let varying = net.project(x, None, vec![projection]);
        let size = taps * net.width;
        let fixed = net.vector(&format!("{name}_conv_base"), 2 * size)?;
        Ok([0, 1].map(|side| Self {
            fixed: fixed[side * size..][..size].to_vec(),
            varying: varying.columns(side * each, each),
            taps,
        }))
    }

    fn apply(&self, net: &mut Net, x: View, is_block: View) -> View {
        let x = net.multiply(x, is_block);
        let groups = self.varying.width / self.taps;
        let mut sum = self.convolve(net, x, |tap, channel| self.fixed[tap * x.width + channel]);
        for age in 0..self.taps {
            let earlier = if age == 0 { x } else { self.convolve(net, x, |tap, _| f32::from(tap == age)) };
            let right = net.multiply(earlier, self.varying.columns(age * groups, groups));
            sum = net.ops.elementwise(Elementwise::Add { left: sum, right });
        }
        sum
    }

    /// `weight` takes how many rows back a tap reads, and a channel. The state starts from zeros in each step.
    fn convolve(&self, net: &mut Net, x: View, weight: impl Fn(usize, usize) -> f32) -> View {
        let taps = self.taps;
        let weight = (0..x.width * taps).map(|index| weight(taps - 1 - index % taps, index / taps)).collect();
        let state = net.ops.state((taps - 1) * x.width);
        let bias = vec![0.0; x.width].into();
        net.ops.push(OpKind::Conv(Conv { x, taps, weight, bias, activation: Activation::Identity, state }))
    }
}
