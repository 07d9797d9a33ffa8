//! Qwen3-Next and Qwen3.5: three gated DeltaNet layers to each gated attention layer.

use super::blocks::attention::Attention;
use super::blocks::net::{Join, Net};
use super::blocks::rope::{self, Sections};
use super::blocks::{feed_forward, recurrent};
use crate::error::Result;
use crate::program::{Glu, Pairing, View};

pub fn qwen3next(net: &mut Net, index: usize, x: View) -> Result<View> {
    layer(net, index, x, false)
}

pub fn qwen35(net: &mut Net, index: usize, x: View) -> Result<View> {
    layer(net, index, x, true)
}

fn layer(net: &mut Net, index: usize, x: View, tiled_groups: bool) -> Result<View> {
    let period = net.opt_size("full_attention_interval")?.unwrap_or(4);
    let is_usually_recurrent = !(index + 1).is_multiple_of(period);
    // A draft head's layer always attends.
    let x = if index < net.layers && net.per_layer("attention.recurrent_layers")?.unwrap_or(is_usually_recurrent) {
        recurrent::delta_net(net, x, net.opt("ssm.v_head_reordered")?.unwrap_or(tiled_groups), Join::to(x))?
    } else {
        let mut attention = Attention { gated: true, ..Attention::new(net, Pairing::Halves)? };
        attention.rope = rope::with_axes(net, attention.rope, Sections::Interleaved)?;
        attention.apply(net, x, Join::to(x))?
    };
    feed_forward::block(net, "post_attention_norm", x, Glu::Silu, Join::to(x))
}
