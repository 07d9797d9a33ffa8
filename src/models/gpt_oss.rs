//! gpt-oss: window and global layers in turn, attention sinks, and experts with a clamped SwiGLU.

use super::blocks::attention::Attention;
use super::blocks::net::{Join, Net};
use super::blocks::{attention, feed_forward};
use crate::error::Result;
use crate::program::{Glu, Pairing, View};

/// Files do not store these constants.
const GLU: Glu = Glu::Clamped { alpha: 1.702, limit: 7.0 };

pub fn layer(net: &mut Net, layer: usize, x: View) -> Result<View> {
    let window = attention::window(net, layer, 2)?;
    let x = Attention { window, ..Attention::new(net, Pairing::Halves)? }.apply(net, x, Join::to(x))?;
    feed_forward::block(net, "post_attention_norm", x, GLU, Join::to(x))
}
