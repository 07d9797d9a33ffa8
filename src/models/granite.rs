//! Granite: Llama with scale factors in place of special initialisation. In its hybrids most layers are Mamba-2.

use super::blocks::attention::Attention;
use super::blocks::net::{Join, Net};
use super::blocks::{feed_forward, recurrent, rope};
use crate::error::Result;
use crate::program::{Glu, Pairing};

pub fn build(net: &mut Net) -> Result<()> {
    let scale = net.factor("residual_scale")?.unwrap_or(1.0);
    let join = |x| Join { residual: Some(x), scale };
    let x = net.embed("token_embd", net.width, net.factor("embedding_scale")?.unwrap_or(1.0))?;
    let x = net.stack(x, |net, _, x| {
        let x = if recurrent::has_no_keys(net)? {
            recurrent::mamba2(net, x, join(x))?
        } else {
            let mut attention = Attention::new(net, Pairing::Adjacent)?;
            // The format has no key for "no RoPE", so converters borrow this one.
            if net.opt("rope.scaling.finetuned")? == Some(false) {
                attention.rope = rope::none();
            }
            attention.apply(net, x, join(x))?
        };
        feed_forward::block(net, "ffn_norm", x, Glu::Silu, join(x))
    })?;
    net.head(x, net.factor("logit_scale")?.unwrap_or(1.0).recip())
}
