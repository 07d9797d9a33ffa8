//! Gemma 2 and 3: window layers between global ones, with a norm on both sides of every block.
//! EmbeddingGemma is Gemma 3 as an encoder.

use super::blocks::attention::{self, Attention};
use super::blocks::feed_forward;
use super::blocks::net::{Join, Net};
use crate::error::Result;
use crate::program::{Glu, Pairing};

pub fn gemma2(net: &mut Net) -> Result<()> {
    build(net, 46, |net, layer| {
        // Early files do not store the window.
        let usual = (net.opt::<usize>("attention.sliding_window")?.is_none() && layer % 2 == 0).then_some(4096);
        Ok(Attention { window: attention::window(net, layer, 2)?.or(usual), ..Attention::new(net, Pairing::Halves)? })
    })
}

pub fn gemma3(net: &mut Net) -> Result<()> {
    net.images_see_ahead = true;
    build(net, 62, |net, layer| Attention::within(net, attention::window(net, layer, 6)?, 10_000.0))
}

/// Files do not store that the 27B model, alone, scales scores by its width per head instead of its head size.
fn build(net: &mut Net, layers_of_27b: usize, attention: fn(&Net, usize) -> Result<Attention>) -> Result<()> {
    let x = net.embed("token_embd", net.width, (net.width as f32).sqrt())?;
    let x = net.stack(x, |net, layer, x| {
        let mut attention = attention(net, layer)?;
        if net.layers == layers_of_27b && net.factor("attention.scale")?.is_none() {
            attention.scale = (net.size("attention.head_count")? as f32 / net.width as f32).sqrt();
        }
        let y = attention.apply(net, x, Join::NONE)?;
        let x = net.norm("post_attention_norm", y, Some(x), 1.0)?;
        let y = feed_forward::block(net, "ffn_norm", x, Glu::Gelu, Join::NONE)?;
        net.norm("post_ffw_norm", y, Some(x), 1.0)
    })?;
    net.head(x, 1.0)
}
