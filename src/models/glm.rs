//! GLM-4, with a norm on both sides of every block, and GLM-4.5 to 4.7, with sigmoid-routed experts.

use super::blocks::attention::Attention;
use super::blocks::feed_forward::{self, FeedForward, Unit};
use super::blocks::net::{Join, Net};
use crate::error::Result;
use crate::program::{Glu, Pairing, View};

pub fn glm4(net: &mut Net, _: usize, x: View) -> Result<View> {
    // The converter reorders the heads of the variants that see.
    let sees = net.opt::<Vec<u32>>("rope.dimension_sections")?.is_some_and(|sizes| sizes.iter().any(|&size| size > 0));
    let y = Attention::new(net, if sees { Pairing::Halves } else { Pairing::Adjacent })?.apply(net, x, Join::NONE)?;
    let x = net.norm("post_attention_norm", y, Some(x), 1.0)?;
    let y = feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::NONE)?;
    net.norm("post_ffw_norm", y, Some(x), 1.0)
}

pub fn glm4moe(net: &mut Net, _: usize, x: View) -> Result<View> {
    let x = Attention::new(net, Pairing::Halves)?.apply(net, x, Join::to(x))?;
    FeedForward::with_sigmoids(Unit::Gated(Glu::Silu)).apply(net, "post_attention_norm", x, Join::to(x))
}
