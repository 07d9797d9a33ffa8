//! Gemma 4: as Gemma 3, with late layers that reuse earlier keys, an embedding for each layer, and in the MoE
//! variant experts beside the dense block.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use super::blocks::attention::{self, Attention};
use super::blocks::feed_forward::FeedForward;
use super::blocks::net::{Join, Net, repeat};
use crate::error::{Context, Result};
use crate::program::*;

pub fn build(net: &mut Net) -> Result<()> {
    let size = net.opt_size("embedding_length_per_layer_input")?;
    // E2B and E4B, which have those embeddings, take an image as they take text.
    net.images_see_ahead = net.takes_images && size.is_none();
    let looked_up = size.map(|size| look_up_layer_inputs(net, size)).transpose()?;
    let x = net.embed("token_embd", net.width, (net.width as f32).sqrt())?;
    let extra = looked_up.map(|looked_up| layer_inputs(net, x, looked_up)).transpose()?;
    let first_shared = net.layers.saturating_sub(net.opt_size("attention.shared_kv_layers")?.unwrap_or(0));
    let mut last_of_kind = HashMap::new();
    let x = net.stack(x, |net, layer, x| {
        let window = attention::window(net, layer, 6)?;
        let is_always_causal = window.is_none() || !net.images_see_ahead;
        let plain = Attention::within(net, window, 10_000.0)?;
        let mut attention = Attention { scale: 1.0, normalised_v: true, is_always_causal, ..plain };
        if layer < first_shared {
            last_of_kind.insert(window, net.ops.cache().layers.len());
        } else {
            let source = last_of_kind.get(&window).context(|| format!("layer {layer} has no keys to share"))?;
            attention.shared_layer = Some(*source);
        }
        let y = attention.apply(net, x, Join::NONE)?;
        let x = net.norm("post_attention_norm", y, Some(x), 1.0)?;

        let mut y =
            FeedForward::gated(Glu::Gelu).dense(net, "", x, Some(net.rms("ffn_norm", net.width)?), Join::NONE)?;
        if net.has("ffn_gate_inp") {
            y = add_experts(net, x, y)?;
        }
        let scale = net.opt_vector("layer_output_scale.weight", 1)?.map_or(1.0, |scale| scale[0]);
        let Some(extra) = extra else { return net.norm("post_ffw_norm", y, Some(x), scale) };
        let x = net.norm("post_ffw_norm", y, Some(x), 1.0)?;

        let size = extra.width / net.layers;
        let gate = net.project(x, None, vec![net.linear("inp_gate", net.width, Some(size))?]);
        let up = extra.columns(layer * size, size);
        let y = net.ops.push(OpKind::Elementwise(Elementwise::Glu { glu: Glu::Gelu, gate, up }));
        let y = net.join("proj", y, Join::NONE)?;
        net.norm("post_norm", y, Some(x), scale)
    })?;
    net.head(x, 1.0)
}

/// The table is as large as the rest of the model. It comes first, so that the host has one turn in a step.
fn look_up_layer_inputs(net: &mut Net, size: usize) -> Result<View> {
    let op = net.lookup("per_layer_token_embd", size * net.layers, (size as f32).sqrt())?;
    net.adapters.embed(&mut net.ops, Embed { stays_on_host: true, ..op })
}

/// Every layer's extra input, side by side: a second embedding plus a projection of the first.
fn layer_inputs(net: &mut Net, x: View, looked_up: View) -> Result<View> {
    let width = looked_up.width;
    let size = width / net.layers;
    let residual = Some(looked_up);
    let parts = vec![net.linear("per_layer_model_proj", net.width, Some(width))?];
    let scale = (net.width as f32).sqrt().recip();
    let x = net.matmul(Matmul { x, norm: None, parts, glu: None, scale, residual: None });
    let rms = repeat(net.rms("per_layer_proj_norm", size)?, net.layers);
    Ok(net.ops.push(OpKind::Norm(Norm { group: size, residual, scale: FRAC_1_SQRT_2, ..Norm::new(x, rms) })))
}

fn add_experts(net: &mut Net, x: View, dense: View) -> Result<View> {
    let dense = net.norm("post_ffw_norm_1", dense, None, 1.0)?;
    let root = (net.width as f32).sqrt();
    let weight = net.vector("ffn_gate_inp.scale", net.width)?.iter().map(|scale| scale / root).collect();
    let normalised = net.norm("pre_ffw_norm_2", x, None, 1.0)?;
    let route = FeedForward::gated(Glu::Gelu).route(net, x, Some(Rms { weight, eps: net.eps }))?;
    let routed = FeedForward::gated(Glu::Gelu).experts(net, normalised, route, Join::NONE)?;
    net.norm("post_ffw_norm_2", routed, Some(dense), 1.0)
}
