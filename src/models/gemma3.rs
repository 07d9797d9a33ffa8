//! Gemma 3: five window layers to each global one, with a norm on both sides of every block.
//! EmbeddingGemma is the same as an encoder.

use super::blocks::attention::Attention;
use super::blocks::net::{Join, Net};
use super::blocks::{attention, feed_forward};
use crate::error::Result;
use crate::program::{Glu, Pairing};

/// Files do not store that the 27B model, alone, scales scores by its width per head instead of its head size.
const LAYERS_OF_27B: usize = 62;

pub fn build(net: &mut Net) -> Result<()> {
    let x = net.embed("token_embd", net.width, (net.width as f32).sqrt())?;
    let x = net.stack(x, |net, layer, x| {
        let mut attention = match attention::window(net, layer, 6)? {
            Some(window) => Attention::local(net, window)?,
            None => Attention::new(net, Pairing::Halves)?,
        };
        if net.layers == LAYERS_OF_27B {
            attention.scale = (net.size("attention.head_count")? as f32 / net.width as f32).sqrt();
        }
        let y = attention.apply(net, x, Join::NONE)?;
        let x = net.norm("post_attention_norm", y, Some(x), 1.0)?;
        let y = feed_forward::block(net, "ffn_norm", x, Glu::Gelu, Join::NONE)?;
        net.norm("post_ffw_norm", y, Some(x), 1.0)
    })?;
    net.head(x, 1.0)
}
