//! Qwen3-Next and Qwen3.5: three gated DeltaNet layers to each gated attention layer.

use super::blocks::attention::Attention;
use super::blocks::feed_forward;
use super::blocks::net::{Join, Net};
use super::blocks::recurrent::{self, DeltaNet};
use super::blocks::rope::{self, Sections};
use crate::error::Result;
use crate::program::{Glu, Pairing, View};

pub fn qwen3next(net: &mut Net, index: usize, x: View) -> Result<View> {
    layer(net, index, x, false)
}

pub fn qwen35(net: &mut Net, index: usize, x: View) -> Result<View> {
    layer(net, index, x, true)
}

fn layer(net: &mut Net, index: usize, x: View, tiled_groups: bool) -> Result<View> {
    // A draft head's layer always attends.
    let x = if index < net.layers && recurrent::is_between_attention(net, index)? {
        let norm = Some(net.rms("attn_norm", net.width)?);
        DeltaNet { tiled_groups, sigmoid_gate: false }.apply(net, x, norm, Join::to(x))?
    } else {
        let mut attention = Attention { gated: true, ..Attention::new(net, Pairing::Halves)? };
        attention.rope = rope::with_axes(net, attention.rope, Sections::Interleaved)?;
        attention.apply(net, x, Join::to(x))?
    };
    feed_forward::block(net, "post_attention_norm", x, Glu::Silu, Join::to(x))
}
