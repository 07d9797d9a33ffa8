//! LFM2 and LFM3: gated short convolutions with a few attention layers. LFM3 adds windows, a gate on each head and norms
//! after the blocks.

use super::blocks::attention::{self, Attention};
use super::blocks::feed_forward::{self, FeedForward};
use super::blocks::net::{Join, Net};
use super::blocks::recurrent;
use crate::error::Result;
use crate::program::{Activation, Glu, Pairing, View};

pub fn lfm2(net: &mut Net) -> Result<()> {
    let x = net.embed("token_embd", net.width, 1.0)?;
    let x = net.stack(x, |net, _, x| {
        let x = if recurrent::has_no_keys(net)? {
            recurrent::short_conv(net, x, Join::to(x))?
        } else {
            let window = net.opt_size("attention.sliding_window")?;
            Attention { window, ..Attention::new(net, Pairing::Halves)? }.apply(net, x, Join::to(x))?
        };
        FeedForward { sigmoid: true, ..FeedForward::gated(Glu::Silu) }.apply(net, "ffn_norm", x, Join::to(x))
    })?;
    // The final norm has the name that transformers gives it.
    net.logits(x, Some(net.rms("token_embd_norm", net.width)?), 1.0)
}

pub fn lfm3(net: &mut Net, layer: usize, x: View) -> Result<View> {
    let mix = |net: &mut Net, join| {
        if recurrent::has_no_keys(net)? {
            return recurrent::short_conv(net, x, join);
        }
        let attention = Attention::within(net, attention::window(net, layer, 2)?, 10_000.0)?;
        Attention { projected_gate: Some(Activation::Sigmoid), ..attention }.apply(net, x, join)
    };
    if !net.has("post_attention_norm") {
        let x = mix(net, Join::to(x))?;
        return feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::to(x));
    }
    let y = mix(net, Join::NONE)?;
    let x = net.norm("post_attention_norm", y, Some(x), 1.0)?;
    let y = feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::NONE)?;
    net.norm("post_ffw_norm", y, Some(x), 1.0)
}
