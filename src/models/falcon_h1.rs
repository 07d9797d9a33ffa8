//! Falcon-H1: attention and Mamba-2 side by side in every layer. The converter folds its scales into the weights.

use super::blocks::attention::Attention;
use super::blocks::net::{Join, Net};
use super::blocks::{feed_forward, recurrent};
use crate::error::Result;
use crate::program::{Glu, Pairing, View};

pub fn layer(net: &mut Net, _: usize, x: View) -> Result<View> {
    let attended = Attention::new(net, Pairing::Halves)?.apply(net, x, Join::to(x))?;
    let x = recurrent::mamba2(net, x, Join::to(attended))?;
    feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::to(x))
}
