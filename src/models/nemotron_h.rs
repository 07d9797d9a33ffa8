//! Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, of attention without positions, or of squared ReLU,
//! dense or routed.

use super::blocks::attention::Attention;
use super::blocks::feed_forward::{FeedForward, Unit};
use super::blocks::net::{Join, Net};
use super::blocks::recurrent;
use crate::error::Result;
use crate::program::{Activation, View};

pub fn layer(net: &mut Net, _: usize, x: View) -> Result<View> {
    let feed_forward = FeedForward::with_sigmoids(Unit::Plain(Activation::ReluSquared));
    if net.has("ssm_in") {
        return recurrent::mamba2(net, x, Join::to(x));
    }
    if !net.has("attn_output") {
        return feed_forward.apply(net, "attn_norm", x, Join::to(x));
    }
    let x = Attention::unrotated(net)?.apply(net, x, Join::to(x))?;
    // A draft head's layer has both blocks.
    if net.has("post_attention_norm") { feed_forward.apply(net, "post_attention_norm", x, Join::to(x)) } else { Ok(x) }
}
