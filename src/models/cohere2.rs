//! Command R7B and Command A: attention and the feed-forward block side by side after one LayerNorm. Only the window
//! layers have RoPE.

use super::blocks::attention::{self, Attention};
use super::blocks::feed_forward::FeedForward;
use super::blocks::net::{Join, Net};
use crate::error::Result;
use crate::program::{Glu, Pairing};

pub fn build(net: &mut Net) -> Result<()> {
    let x = net.embed("token_embd", net.width, 1.0)?;
    let x = net.stack(x, |net, layer, x| {
        let attention = match attention::window(net, layer, 4)? {
            None => Attention::unrotated(net)?,
            window => Attention { window, ..Attention::new(net, Pairing::Adjacent)? },
        };
        let normalised = net.layer_norm("attn_norm", x)?;
        let x = attention.apply_after(net, normalised, None, Join::to(x))?;
        FeedForward::gated(Glu::Silu).dense(net, "", normalised, None, Join::to(x))
    })?;
    let x = net.layer_norm("output_norm", x)?;
    net.logits(x, None, net.factor("logit_scale")?.unwrap_or(1.0))
}
