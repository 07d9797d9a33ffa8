//! Kimi Linear: three DeltaNet layers with a decay for each channel to each layer of latent attention without RoPE.

use super::blocks::feed_forward::{FeedForward, Unit};
use super::blocks::latent::LatentAttention;
use super::blocks::net::{Join, Net};
use super::blocks::recurrent;
use crate::error::Result;
use crate::program::{Glu, View};

pub fn layer(net: &mut Net, _: usize, x: View) -> Result<View> {
    let x = if recurrent::has_no_keys(net)? {
        recurrent::channel_delta_net(net, x, Join::to(x))?
    } else {
        LatentAttention::new(net)?.apply(net, x, Join::to(x))?
    };
    FeedForward { sigmoid: true, ..FeedForward::new(Unit::Gated(Glu::Silu)) }.apply(net, "ffn_norm", x, Join::to(x))
}
