//! Qwen's n-gram embeddings: rows of a huge table, found by hashing the last tokens, and offered to each stream.

use super::net::Net;
use super::{recurrent, streams};
use crate::error::{Result, ensure};
use crate::program::*;
use crate::quant::DType;

/// Every head's row, side by side. The table stays on the host, so this should come first in a program.
pub fn look_up(net: &mut Net) -> Result<View> {
    let order = net.size("ple.ngram_size")?;
    let heads = (order - 1) * net.size("ple.heads_per_ngram")?;
    ensure!(
        (2..=MAX_NGRAM).contains(&order) && heads <= MAX_NGRAM_HEADS,
        "the model has {heads} heads for n-grams of {order}: the limits are {MAX_NGRAM_HEADS} heads, and 2 to {MAX_NGRAM} tokens"
    );
    let integers = |key: &str, count: usize| {
        let values: Vec<u64> = net.req(key)?;
        ensure!(values.len() == count, "{key} has {} values where {count} are needed", values.len());
        Ok(values)
    };
    let multipliers = integers("ple.layer_multipliers", order)?;
    let sizes = integers("ple.head_vocab_sizes", heads)?;
    let offsets = integers("ple.head_offsets", heads)?;
    let table = net.weight("per_layer_token_embd", net.size("embedding_length_per_layer_input")?, None, 1)?;
    let rows = table.rows.min(i32::MAX as usize) as u64;
    let fits = sizes.iter().zip(&offsets).all(|(&size, &offset)| size > 0 && offset.saturating_add(size) <= rows);
    ensure!(fits, "ple.head_offsets and ple.head_vocab_sizes do not fit the {rows} rows of tensor {}", table.name);
    let scale = net.opt_vector("per_layer_token_embd.scale", 1)?.map_or(1.0, |scale| scale[0]);

    // A recurrence is run again from its inputs alone, so the token has to be one.
    let ids: Vec<f32> = (0..net.weight("token_embd", net.width, None, 1)?.rows).map(|id| id as f32).collect();
    let ids = net.derived("token_ids", DType::F32, [1, 1], &ids)?.weight;
    let op = Ngrams {
        tokens: net.ops.push(OpKind::Embed(Embed { stays_on_host: true, ..Embed::new(ids, 1.0) })),
        multipliers: Integers::new(&multipliers),
        sizes: Integers::new(&sizes),
        offsets: Integers::new(&offsets),
        boundary: net.req("ple.eos_token_id")?,
        state: net.ops.state(order - 1),
    };
    let index = Lookup::Listed(net.ops.push(OpKind::Ngrams(op)));
    Ok(net.ops.push(OpKind::Embed(Embed { index, stays_on_host: true, ..Embed::new(table, scale) })))
}

/// Adds to each stream as much of the embeddings' value as their key agrees with it, and a convolution of that.
pub fn add(net: &mut Net, x: View, embeddings: View) -> Result<View> {
    let [keys, value] = net.project_each(embeddings, None, [("ple_key", x.width), ("ple_value", net.width)])?;
    let keys = streams::norm(net, "ple_norm_key", keys)?;
    let queries = streams::norm(net, "ple_norm_query", x)?;
    let offered = net.ops.push(OpKind::Streams(Streams::Offer { keys, queries, value }));
    let normalised = streams::norm(net, "ple_norm_conv", offered)?;
    let taps = net.size("ple.conv_kernel")?;
    let convolved = recurrent::dilated_conv(net, "ple_conv1d", normalised, taps, net.size("ple.ngram_size")?)?;
    let right = net.ops.elementwise(Elementwise::Add { left: offered, right: convolved });
    Ok(net.ops.elementwise(Elementwise::Add { left: x, right }))
}
