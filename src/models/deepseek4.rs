//! DeepSeek V4, on four balanced streams. All heads attend to one latent: over a window, and in most layers also over the
//! whole context compressed, either 128 times, or 4 times with an indexer. The first layers route by the token alone.

use super::blocks::attention;
use super::blocks::feed_forward::FeedForward;
use super::blocks::indexer::{self, Indexer};
use super::blocks::net::{Join, Net};
use super::blocks::{rope, streams};
use crate::error::{Result, ensure};
use crate::program::*;

pub fn build(net: &mut Net) -> Result<()> {
    let x = streams::embed(net)?;
    let x = net.stack(x, |net, _, x| {
        let x = streams::balanced(net, "hc_attn", x, attend)?;
        streams::balanced(net, "hc_ffn", x, |net, x| FeedForward::limited(net)?.apply(net, "ffn_norm", x, Join::NONE))
    })?;
    let x = streams::read_balanced(net, "output_hc", x)?;
    net.head(x, 1.0)
}

fn attend(net: &mut Net, x: View) -> Result<View> {
    let heads = net.size("attention.head_count")?;
    let dim = attention::head_dim(net, "")?;
    let block = net.opt_size("attention.compress_ratios")?;
    let x = net.norm("attn_norm", x, None, 1.0)?;
    let [reduced, k] =
        net.project_each(x, None, [("attn_q_a", net.size("attention.q_lora_rank")?), ("attn_kv", dim)])?;
    let reduced = net.norm("attn_q_a_norm", reduced, None, 1.0)?;
    let [q] = net.project_each(reduced, None, [("attn_q_b", heads * dim)])?;

    let mut sparse = None;
    if let Some(block) = block {
        let chosen = net.has("indexer.proj").then(|| select(net, x, reduced, block)).transpose()?;
        sparse = Some(Sparse { block, chosen, compressed: Some(compress(net, "attn", x, block, dim)?) });
    }
    let rope = rotation(net, dim, block.is_some())?;
    let layer = net.ops.add_layer(Some(net.size("attention.sliding_window")?), KvLayer::latent(dim, 1));
    let store = Some(Store { k, v: k, k_norm: Some(net.rms("attn_kv_a_norm", dim)?), v_norm: None });
    let q_norm = Some(net.plain_rms(dim));
    let forwards = RopeStore { q, q_stride: dim, heads, q_norm, rope: rope.clone(), temperature: None, layer, store };
    let q = net.ops.push(OpKind::RopeStore(forwards.clone()));
    let sinks = Some(net.vector("attn_sinks.weight", heads)?);
    let scale = (dim as f32).sqrt().recip();
    let q = net.ops.push(OpKind::Attend(Attend { sinks, sparse, ..Attend::new(q, heads, layer, scale) }));
    // The values are the rotated keys, so the result is turned back by the row's own position.
    let rope = Rope { frequencies: rope.frequencies.iter().map(|frequency| -frequency).collect(), ..rope };
    let mixed = net.ops.push(OpKind::RopeStore(RopeStore { q, q_norm: None, rope, store: None, ..forwards }));

    let stack = output_groups(net, mixed.width)?;
    let reduced = net.ops.push(OpKind::HeadMatmul(HeadMatmul { x: mixed, first: 0, stack }));
    net.join("attn_output_b", reduced, Join::NONE)
}

/// It turns the last values of a head. Only layers that compress are scaled, and YaRN's gain is not applied.
fn rotation(net: &Net, head_dim: usize, compresses: bool) -> Result<Rope> {
    let dims = rope::rotated_dims(net, "rope.dimension_count", head_dim)?;
    let scaled = rope::from_base(net, net.req("attention.compress_rope_freq_base")?, dims, Pairing::Adjacent)?;
    let rope = if compresses { scaled } else { rope::unscaled(rope::base(net)?, dims, Pairing::Adjacent) };
    let still = std::iter::repeat_n(0.0, (head_dim - dims) / 2);
    Ok(Rope { frequencies: still.chain(rope.frequencies.iter().copied()).collect(), magnitude: 1.0, ..rope })
}

/// Returns the layer that holds the entries. Blocks overlap in the layers that have an indexer.
fn compress(net: &mut Net, name: &str, x: View, block: usize, dim: usize) -> Result<usize> {
    let width = if net.has("indexer.proj") { 2 * dim } else { dim };
    let [kv, gate, bias, norm] = ["kv", "gate", "ape.weight", "norm"].map(|part| format!("{name}_compressor_{part}"));
    let [kv, scores] = net.project_each(x, None, [(&kv, width), (&gate, width)])?;
    let pooled = indexer::compress(net, kv, Some((scores, &bias)), block, dim)?;
    Ok(indexer::store(net, pooled, block, Some(net.rms(&norm, dim)?), rotation(net, dim, true)?))
}

fn select(net: &mut Net, x: View, reduced: View, block: usize) -> Result<View> {
    let indexer = Indexer::new(net, 1)?;
    let layer = compress(net, "indexer", x, block, indexer.head_dim)?;
    let [weights] = net.project_each(x, None, [("indexer.proj", indexer.heads)])?;
    let [q] = net.project_each(reduced, None, [("indexer.attn_q_b", indexer.query_width())])?;
    let q = indexer.rotate(net, q, None, rotation(net, indexer.head_dim, true)?, layer);
    Ok(indexer.select(net, q, Some(weights), layer))
}

/// A matrix for each group of heads. Most files have them one above the other.
fn output_groups(net: &Net, width: usize) -> Result<Linear> {
    let groups = net.size("attention.output_group_count")?;
    let rank = net.size("attention.output_lora_rank")?;
    ensure!(width.is_multiple_of(groups), "attention's {width} values do not make {groups} groups");
    if net.tensor("attn_output_a.weight")?.dims.len() > 2 {
        return net.stacked("attn_output_a", width / groups, Some(rank), groups);
    }
    let all = net.linear("attn_output_a", width / groups, Some(groups * rank))?;
    Ok(Linear { weight: all.weight.divided(groups), ..all })
}
