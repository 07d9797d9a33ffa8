//! BERT, with XLM-RoBERTa, and Nomic's, which has RoPE and SwiGLU: a LayerNorm after each block's residual.

use super::blocks::attention::{self, Attention};
use super::blocks::feed_forward::FeedForward;
use super::blocks::net::{HIDDEN, Join, Net};
use super::blocks::rope;
use crate::error::Result;
use crate::program::*;

/// The axis of a row's position that says which of two texts it belongs to.
pub const SEGMENT_AXIS: usize = 1;

pub fn bert(net: &mut Net) -> Result<()> {
    let x = net.embed("token_embd", net.width, 1.0)?;
    let positions = net.linear("position_embd", net.width, Some(net.size("context_length")?))?;
    let x = add_lookup(net, x, positions, 0);
    let attention = |net: &Net| Ok(Attention::with(attention::head_dim(net, "")?, rope::none()));
    stack(net, x, attention, |net, x| {
        let up = net.project(x, None, vec![net.linear("ffn_up", net.width, None)?]);
        let hidden = net.activate(up, Activation::GeluErf);
        net.join("ffn_down", hidden, Join::to(x))
    })
}

pub fn nomic(net: &mut Net) -> Result<()> {
    let x = net.embed("token_embd", net.width, 1.0)?;
    let attention = |net: &Net| Attention::new(net, Pairing::Halves);
    stack(net, x, attention, |net, x| FeedForward::gated(Glu::Silu).dense(net, "", x, None, Join::to(x)))
}

fn add_lookup(net: &mut Net, left: View, table: Linear, axis: usize) -> View {
    let right = net.ops.push(OpKind::Embed(Embed { index: Lookup::Position(axis), ..Embed::new(table.weight, 1.0) }));
    net.ops.push(OpKind::Elementwise(Elementwise::Add { left, right }))
}

fn stack(
    net: &mut Net,
    mut x: View,
    attention: impl Fn(&Net) -> Result<Attention>,
    feed_forward: impl Fn(&mut Net, View) -> Result<View>,
) -> Result<()> {
    if net.has("token_types") {
        let segments = net.linear("token_types", net.width, None)?;
        x = add_lookup(net, x, segments, SEGMENT_AXIS);
    }
    let x = net.layer_norm("token_embd_norm", x)?;
    let x = net.stack(x, |net, _, x| {
        let x = attention(net)?.apply_after(net, x, None, Join::to(x))?;
        let x = net.layer_norm("attn_output_norm", x)?;
        let x = feed_forward(net, x)?;
        net.layer_norm("layer_output_norm", x)
    })?;
    net.ops.expose(HIDDEN, x);
    Ok(())
}
