//! Llama and its near relatives: pre-norm attention, then a dense or routed SwiGLU.

use super::blocks::attention::Attention;
use super::blocks::feed_forward::{self, FeedForward};
use super::blocks::net::{Join, Net};
use crate::error::Result;
use crate::program::{Glu, Pairing, View};

pub fn llama(net: &mut Net, _: usize, x: View) -> Result<View> {
    let x = Attention::new(net, Pairing::Adjacent)?.apply(net, x, Join::to(x))?;
    feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::to(x))
}

/// MiniMax M2 is the same, with a sigmoid router and norms over all heads, which its file shows.
pub fn qwen(net: &mut Net, _: usize, x: View) -> Result<View> {
    let x = Attention::new(net, Pairing::Halves)?.apply(net, x, Join::to(x))?;
    feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::to(x))
}

pub fn qwen2moe(net: &mut Net, _: usize, x: View) -> Result<View> {
    let x = Attention::new(net, Pairing::Halves)?.apply(net, x, Join::to(x))?;
    FeedForward { normalised: false, ..FeedForward::gated(Glu::Silu) }.apply(net, "ffn_norm", x, Join::to(x))
}

pub fn seed_oss(net: &mut Net, _: usize, x: View) -> Result<View> {
    let x = Attention::new(net, Pairing::Halves)?.apply(net, x, Join::to(x))?;
    feed_forward::block(net, "post_attention_norm", x, Glu::Silu, Join::to(x))
}

/// Every fourth layer has no RoPE, unless the file lists them.
pub fn smollm3(net: &mut Net, layer: usize, x: View) -> Result<View> {
    let is_rotated = net.per_layer("attention.rope_pattern")?.unwrap_or(layer % 4 != 3);
    let attention = if is_rotated { Attention::new(net, Pairing::Adjacent)? } else { Attention::unrotated(net)? };
    let x = attention.apply(net, x, Join::to(x))?;
    feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::to(x))
}

/// A window, if it has one, is on every layer.
pub fn phi3(net: &mut Net, _: usize, x: View) -> Result<View> {
    let context = net.size("context_length")?;
    let window = net.opt_size("attention.sliding_window")?.filter(|&window| window < context);
    let x = Attention { window, ..Attention::new(net, Pairing::Halves)? }.apply(net, x, Join::to(x))?;
    feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::to(x))
}
