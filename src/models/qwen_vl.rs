//! The text side of Qwen2.5-VL and Qwen3-VL: Qwen with positions on three axes. In Qwen3-VL an image also brings
//! rows from inside its tower, which are added after the first layers.

use super::blocks::attention::Attention;
use super::blocks::feed_forward;
use super::blocks::net::{Join, Net};
use super::blocks::rope::{self, Sections};
use crate::error::Result;
use crate::program::*;

pub fn qwen2vl(net: &mut Net) -> Result<()> {
    build(net, Sections::Consecutive)
}

pub fn qwen3vl(net: &mut Net) -> Result<()> {
    build(net, Sections::Interleaved)
}

fn build(net: &mut Net, sections: Sections) -> Result<()> {
    let x = net.embed("token_embd", net.width, 1.0)?;
    let deep = deep_rows(net)?;
    let x = net.stack(x, |net, layer, x| {
        let mut attention = Attention::new(net, Pairing::Halves)?;
        attention.rope = rope::with_axes(net, attention.rope, sections)?;
        let x = attention.apply(net, x, Join::to(x))?;
        let x = feed_forward::block(net, "ffn_norm", x, Glu::Silu, Join::to(x))?;
        Ok(deep.get(layer).map_or(x, |&right| net.ops.elementwise(Elementwise::Add { left: x, right })))
    })?;
    net.head(x, 1.0)
}

/// What each of the first layers adds: for text, zeros.
fn deep_rows(net: &mut Net) -> Result<Vec<View>> {
    let Some(media) = net.media else { return Ok(Vec::new()) };
    let zeros = net.lookup("token_embd", net.width, 0.0)?;
    let width = net.width;
    let from = |first| OpKind::Embed(Embed { media: Some(media.columns(first, width)), ..zeros.clone() });
    Ok((width..media.width).step_by(width).map(|first| net.ops.push(from(first))).collect())
}
