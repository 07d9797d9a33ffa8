//! Laguna: a global layer before each three with windows, a softplus gate on attention, and sigmoid-routed experts.

use super::blocks::attention::{self, Attention};
use super::blocks::feed_forward::{FeedForward, Unit};
use super::blocks::net::{Join, Net};
use super::blocks::rope;
use crate::error::Result;
use crate::program::{Activation, Glu, View};

pub fn layer(net: &mut Net, layer: usize, x: View) -> Result<View> {
    let attention = Attention::within(net, attention::window_after_global(net, layer, 4)?, rope::base(net)?)?;
    let x = Attention { projected_gate: Some(Activation::Softplus), ..attention }.apply(net, x, Join::to(x))?;
    FeedForward::with_sigmoids(Unit::Gated(Glu::Silu)).apply(net, "ffn_norm", x, Join::to(x))
}
