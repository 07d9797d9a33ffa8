//! Llama, Mistral, Mixtral and the plain Qwens: pre-norm attention, then a dense or routed SwiGLU.

use super::blocks::attention::Attention;
use super::blocks::feed_forward;
use super::blocks::net::{Join, Net};
use crate::error::Result;
use crate::program::{Glu, Pairing};

pub fn llama(net: &mut Net) -> Result<()> {
    build(net, Pairing::Adjacent)
}

pub fn qwen(net: &mut Net) -> Result<()> {
    build(net, Pairing::Halves)
}

fn build(net: &mut Net, pairing: Pairing) -> Result<()> {
    let x = net.embed("token_embd", net.width, 1.0)?;
    let x = net.stack(x, |net, _, x| {
        let mut attention = Attention::new(net, pairing)?;
        attention.scale = net.factor("attention.scale")?.unwrap_or(attention.scale);
        let x = attention.apply(net, x, Join::to(x))?;
        feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::to(x))
    })?;
    net.head(x, 1.0)
}
