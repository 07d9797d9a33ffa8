//! Muse Glimmer: gated attention, a norm on both sides of every block, and RoPE on the window layers alone.

use super::blocks::attention::{self, Attention};
use super::blocks::net::{Join, Net};
use super::blocks::{feed_forward, rope};
use crate::error::Result;
use crate::program::*;

/// Files do not store that of the norms after the blocks.
const POST_NORM_EPS: f32 = 1e-8;

pub fn build(net: &mut Net) -> Result<()> {
    let x = net.embed("token_embd", net.width, 1.0)?;
    let x = net.ops.push(OpKind::Norm(Norm::new(x, net.plain_rms(net.width))));
    let x = net.stack(x, |net, layer, x| {
        let mut attention = match attention::window(net, layer, 4)? {
            Some(window) => Attention::local(net, window, rope::base(net)?)?,
            None => Attention::unrotated(net)?,
        };
        attention.rope.pairing = Pairing::Adjacent;
        attention.projected_gate = Some(Activation::Sigmoid);
        let y = attention.apply(net, x, Join::NONE)?;
        let x = add_normalised(net, "post_attention_norm", y, x)?;
        let y = feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::NONE)?;
        add_normalised(net, "post_ffw_norm", y, x)
    })?;
    net.head(x, net.factor("logit_scale")?.unwrap_or(1.0))
}

fn add_normalised(net: &mut Net, name: &str, y: View, residual: View) -> Result<View> {
    let rms = Rms { eps: net.factor("post_norm_epsilon")?.unwrap_or(POST_NORM_EPS), ..net.rms(name, net.width)? };
    Ok(net.ops.push(OpKind::Norm(Norm { residual: Some(residual), ..Norm::new(y, rms) })))
}
