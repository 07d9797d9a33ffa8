//! Qwen3.8-Flash-Next: Qwen3.5's blocks on four gated streams. An indexer picks what attention reads, and one layer adds
//! n-gram embeddings.

use super::blocks::attention::Attention;
use super::blocks::feed_forward::FeedForward;
use super::blocks::indexer::{self, Indexer};
use super::blocks::net::{Join, Net};
use super::blocks::recurrent::{self, DeltaNet};
use super::blocks::{ngrams, rope, streams};
use crate::error::{Result, ensure};
use crate::program::{Glu, Pairing, Sparse, View};

pub fn build(net: &mut Net) -> Result<()> {
    let with_ngrams: Vec<usize> = net.opt("ple.layers")?.unwrap_or_default();
    let is_known = with_ngrams.len() <= 1 && with_ngrams.iter().all(|&layer| layer < net.layers);
    ensure!(is_known, "ple.layers is {with_ngrams:?}: only one of the model's layers can have n-gram embeddings");
    let embeddings = if with_ngrams.is_empty() { None } else { Some(ngrams::look_up(net)?) };
    let x = streams::embed(net)?;
    let x = net.stack(x, |net, layer, mut x| {
        if let Some(embeddings) = embeddings.filter(|_| with_ngrams.contains(&layer)) {
            x = ngrams::add(net, x, embeddings)?;
        }
        let x = streams::gated(net, "hc_attn", x, |net, x| {
            if recurrent::is_between_attention(net, layer)? {
                DeltaNet { tiled_groups: true, sigmoid_gate: true }.apply(net, x, None, Join::NONE)
            } else {
                attend(net, x)
            }
        })?;
        streams::gated(net, "hc_ffn", x, |net, x| FeedForward::gated(Glu::Silu).mixture(net, x, Join::NONE))
    })?;
    let (x, _) = streams::read_gated(net, "output_hc", x, 0)?;
    net.logits(x, None, 1.0)
}

fn attend(net: &mut Net, x: View) -> Result<View> {
    let block = net.size("attention.compress_ratios")?;
    let indexer = Indexer::new(net, block)?;
    let dim = indexer.head_dim;
    let rope = rope::scaled(net, dim, Pairing::Halves)?;
    let [q, k] = net.project_each(x, None, [("indexer.q_proj", indexer.query_width()), ("indexer.k_proj", dim)])?;
    let pooled = indexer::compress(net, k, None, block, dim)?;
    let layer = indexer::store(net, pooled, block, Some(net.rms("indexer.k_norm", dim)?), rope.clone());
    let q = indexer.rotate(net, q, Some(net.rms("indexer.q_norm", dim)?), rope, layer);
    let chosen = Some(indexer.select(net, q, None, layer));

    let sparse = Some(Sparse { block, chosen, compressed: None });
    Attention { gated: true, sparse, ..Attention::new(net, Pairing::Halves)? }.apply_after(net, x, None, Join::NONE)
}
