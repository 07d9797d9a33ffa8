//! Qwen3-Next and Qwen3.5: three gated DeltaNet layers to each gated attention layer.

use super::blocks::attention::Attention;
use super::blocks::net::{Join, Net};
use super::blocks::{feed_forward, recurrent};
use crate::error::Result;
use crate::program::{Glu, Pairing};

pub fn qwen3next(net: &mut Net) -> Result<()> {
    build(net, false)
}

pub fn qwen35(net: &mut Net) -> Result<()> {
    build(net, true)
}

fn build(net: &mut Net, tiled_groups: bool) -> Result<()> {
    let period = net.opt_size("full_attention_interval")?.unwrap_or(4);
    let x = net.embed("token_embd", net.width, 1.0)?;
    let x = net.stack(x, |net, layer, x| {
        let x = if net.per_layer("attention.recurrent_layers")?.unwrap_or((layer + 1) % period != 0) {
            recurrent::delta_net(net, x, tiled_groups, Join::to(x))?
        } else {
            Attention { gated: true, ..Attention::new(net, Pairing::Halves)? }.apply(net, x, Join::to(x))?
        };
        feed_forward::block(net, "post_attention_norm", x, Glu::Silu, Join::to(x))
    })?;
    net.head(x, 1.0)
}
