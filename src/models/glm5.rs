//! GLM-5 Next: Kimi Linear's blocks on four balanced streams. An indexer over pooled keys picks what attention reads.

use super::blocks::feed_forward::FeedForward;
use super::blocks::indexer::{self, Indexer};
use super::blocks::latent::LatentAttention;
use super::blocks::net::{Join, Net};
use super::blocks::{recurrent, rope, streams};
use crate::error::{Context, Result, ensure};
use crate::program::{Norm, OpKind, Rms, Sparse, View};

pub fn build(net: &mut Net) -> Result<()> {
    let x = streams::embed(net)?;
    let mut chosen = None;
    let x = net.stack(x, |net, layer, x| {
        let x = streams::balanced(net, "hc_attn", x, |net, x| {
            if recurrent::has_no_keys(net)? {
                return recurrent::channel_delta_net(net, x, Join::NONE);
            }
            let attention = LatentAttention::new(net)?;
            let projected = attention.project(net, x)?;
            // A layer without an indexer reads what the last one has picked.
            if net.per_layer("attention.indexer.types")?.unwrap_or(true) {
                chosen = Some(select(net, x, projected.reduced.context(|| "the indexer needs attn_q_a")?)?);
            } else {
                ensure!(chosen.is_some(), "layer {layer} has no indexer, nor has any before it");
            }
            let sparse = Sparse { block: net.size("attention.indexer.kpool")?, chosen, compressed: None };
            attention.attend(net, projected, Some(sparse), Join::NONE)
        })?;
        streams::balanced(net, "hc_ffn", x, |net, x| FeedForward::limited(net)?.apply(net, "ffn_norm", x, Join::NONE))
    })?;
    let x = streams::mean(net, x);
    net.head(x, 1.0)
}

/// `reduced` is the queries' low rank, before its norm.
fn select(net: &mut Net, x: View, reduced: View) -> Result<View> {
    let keeps_tail = net.opt("attention.indexer.kpool_select_tail")?.unwrap_or(true);
    ensure!(keeps_tail, "attention that leaves out the last cells (kpool_select_tail) is not supported");
    let block = net.size("attention.indexer.kpool")?;
    let indexer = Indexer::new(net, block)?;
    let dim = indexer.head_dim;
    let shapes = [("indexer.attn_k", dim), ("indexer_compressor_gate", dim), ("indexer.proj", indexer.heads)];
    let [x, scores, weights] = net.project_each(x, Some(net.rms("attn_norm", net.width)?), shapes)?;
    let eps = net.opt("attention.layer_norm_epsilon")?.unwrap_or(1e-6);
    let rms = Rms { eps, ..net.rms("indexer.k_norm", dim)? };
    let bias = net.opt_vector("indexer.k_norm.bias", dim)?;
    let k = net.ops.push(OpKind::Norm(Norm { centred: true, bias, ..Norm::new(x, rms) }));
    let pooled = indexer::compress(net, k, Some((scores, "indexer_compressor_ape.weight")), block, dim)?;
    let layer = indexer::store(net, pooled, block, None, rope::none());
    let norm = Some(net.rms("attn_q_a_norm", reduced.width)?);
    let [q] = net.project_each(reduced, norm, [("indexer.attn_q_b", indexer.query_width())])?;
    Ok(indexer.select(net, q, Some(weights), layer))
}
