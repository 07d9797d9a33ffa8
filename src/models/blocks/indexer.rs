//! Pooling each block of cells into one entry, and the indexer, which picks blocks by their entries.

use super::net::Net;
use crate::error::{Result, ensure};
use crate::program::*;

const MAX_BLOCK: usize = 1024;
const MAX_BUDGET: usize = 1 << 16;

pub fn checked_block(block: usize) -> Result<usize> {
    let fits = block.is_power_of_two() && (2..=MAX_BLOCK).contains(&block);
    ensure!(fits, "keys are pooled in blocks of {block}, which is not a power of two from 2 to {MAX_BLOCK}");
    Ok(block)
}

/// Pools `x` to so many columns, which is half of them where blocks overlap. Without weights it takes the mean, and
/// otherwise those are scores with the name of their bias.
pub fn compress(net: &mut Net, x: View, weights: Option<(View, &str)>, block: usize, width: usize) -> Result<View> {
    let (scores, bias) = weights.unzip();
    let length = checked_block(block)? * x.width;
    let bias = bias.map_or_else(|| Ok(vec![0.0; length].into()), |name| net.vector(name, length))?;
    let state = net.ops.state(2 * x.width);
    Ok(net.ops.push(OpKind::Compress(Compress { x, scores, bias, block, overlaps: x.width > width, state })))
}

/// Keeps what [`compress`] gives in a new layer of the cache, and returns that.
pub fn store(net: &mut Net, x: View, block: usize, norm: Option<Rms>, rope: Rope) -> usize {
    let layer = net.ops.add_layer(None, KvLayer::latent(x.width, block));
    net.ops.push(OpKind::StoreBlocks(StoreBlocks { x, norm, rope, layer }));
    layer
}

pub struct Indexer {
    pub heads: usize,
    pub head_dim: usize,
    /// How many blocks it picks.
    count: usize,
}

impl Indexer {
    /// The file counts a block as so many towards the budget.
    pub fn new(net: &Net, block_cost: usize) -> Result<Self> {
        let heads = net.size("attention.indexer.head_count")?;
        let head_dim = net.size("attention.indexer.key_length")?;
        ensure!(
            heads <= MAX_INDEX_HEADS && head_dim <= MAX_INDEX_DIM && head_dim % 16 == 0,
            "the indexer has {heads} heads of {head_dim}: the limits are {MAX_INDEX_HEADS} of {MAX_INDEX_DIM}, in multiples of 16"
        );
        let budget = net.size("attention.indexer.top_k")?;
        ensure!(
            budget % block_cost == 0 && budget <= MAX_BUDGET,
            "the indexer's budget of {budget} is not a multiple of {block_cost} up to {MAX_BUDGET}"
        );
        Ok(Self { heads, head_dim, count: budget / block_cost })
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// Normalises and rotates each head of the queries.
    pub fn rotate(&self, net: &mut Net, q: View, q_norm: Option<Rms>, rope: Rope, layer: usize) -> View {
        let Self { heads, head_dim: q_stride, .. } = *self;
        net.ops.push(OpKind::RopeStore(RopeStore {
            q,
            q_stride,
            heads,
            q_norm,
            rope,
            temperature: None,
            layer,
            store: None,
        }))
    }

    /// The models' positive factors on the scores change no choice, and are left out.
    pub fn select(&self, net: &mut Net, q: View, weights: Option<View>, layer: usize) -> View {
        net.ops.push(OpKind::SelectBlocks(SelectBlocks { q, heads: self.heads, weights, layer, count: self.count }))
    }
}
