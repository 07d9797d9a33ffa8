//! OLMo 2 and 3: a norm after each block and none before. OLMo 3 has three window layers to each global one.

use super::blocks::attention::{self, Attention};
use super::blocks::feed_forward::FeedForward;
use super::blocks::net::{Join, Net};
use super::blocks::rope;
use crate::error::Result;
use crate::program::{Glu, View};

pub fn layer(net: &mut Net, layer: usize, x: View) -> Result<View> {
    let attention = Attention::within(net, attention::window(net, layer, 4)?, rope::base(net)?)?;
    let y = attention.apply_after(net, x, None, Join::NONE)?;
    let x = net.norm("post_attention_norm", y, Some(x), 1.0)?;
    let y = FeedForward::gated(Glu::Silu).dense(net, "", x, None, Join::NONE)?;
    net.norm("post_ffw_norm", y, Some(x), 1.0)
}
