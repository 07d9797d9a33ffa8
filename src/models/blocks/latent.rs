//! Multi-head latent attention. A cell holds one vector for all heads: a rotated part, then the latent. Each head's key
//! matrix is applied to its query, and its value matrix to its result, so heads are never expanded.

use super::net::{Join, Net, select_rows};
use super::rope;
use crate::error::{Result, ensure};
use crate::program::*;
use crate::quant::DType;

pub struct LatentAttention {
    heads: usize,
    latent: usize,
    /// The elements of a query or key that are not made from the latent, and those that are.
    rotated: usize,
    unrotated: usize,
    pub rope: Rope,
    pub scale: f32,
}

/// What the block's input is projected to.
pub struct Projected {
    /// In a buffer of their own.
    queries: View,
    /// The latent beside the rotated part of the key.
    compressed: View,
    /// The low rank that the queries are made from, before its norm.
    pub reduced: Option<View>,
}

impl LatentAttention {
    /// Without rotation.
    pub fn new(net: &Net) -> Result<Self> {
        let heads = net.size("attention.head_count")?;
        let latent = net.size("attention.kv_lora_rank")?;
        let rotated = net.opt_size("rope.dimension_count")?.unwrap_or(0);
        let cell = rotated + latent;
        let most = KvLayer::MAX_HEAD_DIM;
        ensure!(cell <= most && cell % 16 == 0, "a latent of {cell} values is not a multiple of 16 up to {most}");
        // Files disagree on which key has the size of a query, so it is taken from its matrix.
        let queries = net.tensor(if net.has("attn_q_b") { "attn_q_b.weight" } else { "attn_q.weight" })?;
        let query = queries.dims.get(1).map_or(0, |rows| rows / heads);
        net.opt_size("attention.key_length_mla")?;
        ensure!(query > rotated, "tensor {} is too small for {heads} heads that rotate {rotated} values", queries.name);
        let scale = (query as f32).sqrt().recip();
        Ok(Self { heads, latent, rotated, unrotated: query - rotated, rope: rope::none(), scale })
    }

    pub fn apply(self, net: &mut Net, x: View, join: Join) -> Result<View> {
        let projected = self.project(net, x)?;
        self.attend(net, projected, None, join)
    }

    pub fn attend(self, net: &mut Net, projected: Projected, sparse: Option<Sparse>, join: Join) -> Result<View> {
        let Self { heads, latent, rotated, unrotated, .. } = self;
        let cell = rotated + latent;
        let [keys, values] = self.expansions(net)?;
        let Projected { queries, compressed, .. } = projected;

        let mut q = net.ops.push(OpKind::HeadMatmul(HeadMatmul { x: queries, first: 0, stack: keys }));
        let [unnormalised, left] = compressed.split([latent, rotated]);
        let mut k = net.norm("attn_kv_a_norm", unnormalised, None, 1.0)?;
        if rotated > 0 {
            let of_head = |head: usize| {
                let end = (head + 1) * (unrotated + rotated);
                (end - rotated..end).chain(queries.width + head * latent..queries.width + (head + 1) * latent)
            };
            let columns = (0..heads).flat_map(of_head).map(|column| column as f32).collect();
            q = net.ops.elementwise(Elementwise::Pick { left: queries, right: q, columns });
            k = net.ops.elementwise(Elementwise::Concat { left, right: k });
        }

        let layer = net.ops.add_layer(None, KvLayer::latent(cell, 1));
        let store = Some(Store { k, v: k, k_norm: None, v_norm: None });
        let temperature = rope::temperature(net)?;
        let rotation = RopeStore { q, q_stride: cell, heads, q_norm: None, rope: self.rope, temperature, layer, store };
        let q = net.ops.push(OpKind::RopeStore(rotation));
        let mixed = net.ops.push(OpKind::Attend(Attend { sparse, ..Attend::new(q, heads, layer, self.scale) }));
        let expanded = net.ops.push(OpKind::HeadMatmul(HeadMatmul { x: mixed, first: rotated, stack: values }));
        net.join("attn_output", expanded, join)
    }

    pub fn project(&self, net: &mut Net, x: View) -> Result<Projected> {
        let norm = Some(net.rms("attn_norm", net.width)?);
        let q_width = Some(self.heads * (self.unrotated + self.rotated));
        let compress = net.linear("attn_kv_a_mqa", net.width, Some(self.latent + self.rotated))?;
        if !net.has("attn_q_b") {
            let queries = net.project(x, norm.clone(), vec![net.linear("attn_q", net.width, q_width)?]);
            return Ok(Projected { queries, compressed: net.project(x, norm, vec![compress]), reduced: None });
        }
        let reduce = net.linear("attn_q_a", net.width, None)?;
        let widths = [reduce.weight.rows, compress.weight.rows];
        let [reduced, compressed] = net.project(x, norm, vec![reduce, compress]).split(widths);
        let norm = Some(net.rms("attn_q_a_norm", reduced.width)?);
        let queries = net.project(reduced, norm, vec![net.linear("attn_q_b", reduced.width, q_width)?]);
        Ok(Projected { queries, compressed, reduced: Some(reduced) })
    }

    /// For each head, the matrix from its query to the latent's space, and that from the latent to its value.
    fn expansions(&self, net: &Net) -> Result<[Linear; 2]> {
        let Self { heads, latent, unrotated, .. } = *self;
        if net.has("attn_k_b") {
            net.ignore(&["attn_kv_b.weight"]);
            let keys = net.stacked("attn_k_b", unrotated, Some(latent), heads)?;
            return Ok([keys, net.stacked("attn_v_b", latent, None, heads)?]);
        }
        // Early files have only one matrix, with each head's keys above its values.
        let mut both = Linear::new(net.weight("attn_kv_b", latent, None, 1)?);
        let each = both.weight.rows / heads;
        let is_plain = each > unrotated && each * heads == both.weight.rows;
        ensure!(is_plain, "tensor {} does not hold keys and values for {heads} heads", both.weight.name);
        both.weight = both.weight.divided(heads);

        let mut transposed = Vec::new();
        for head in net.tensor("attn_kv_b.weight")?.floats().chunks(each * latent) {
            transposed
                .extend((0..latent).flat_map(|column| (0..unrotated).map(move |row| head[row * latent + column])));
        }
        let keys = net.derived("attn_k_b", DType::F16, [unrotated, heads], &transposed)?;
        Ok([keys, select_rows(&both, std::slice::from_ref(&(unrotated..each)))])
    }
}
