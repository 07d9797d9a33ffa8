//! The ops that write and read keys and values. Each part of a layer's cache has its own dispatches.

use super::dispatch::{Compiler, Params, shader};
use super::pools::Shard;
use crate::backend::step_layout::FEW_ROWS;
use crate::program::{Attend, BufferId, CacheType, Group, KvLayer, Rms, RopeStore, Span, Sparse, Step};

const MAX_SPLITS: usize = 64;
/// The most floats in a row's partial results. Heads that need more fill the device with fewer splits.
const MAX_PARTIALS: usize = 3 << 18;
/// A step of more rows fills the device without splitting.
const SPLIT_ROWS: usize = 16;
const LEAST_SPLIT_CELLS: usize = 128;
/// The queries of a workgroup.
const QUERIES: usize = 8;

/// The floats of one split's result for a row.
fn partial_floats(op: &Attend) -> usize {
    op.q.width + 2 * op.heads
}

fn max_splits(op: &Attend) -> usize {
    (MAX_PARTIALS / partial_floats(op)).clamp(1, MAX_SPLITS)
}

/// Into how many parts a span's cells are divided. In a step of few rows, that is for its last row, which has the most.
/// Sparse attention may use fewer.
fn splits(step: &Step, span: &Span, group: Group, sparse: Option<Sparse>, most: usize) -> usize {
    let end = span.start + span.rows.len();
    let first = if step.tokens.len() <= FEW_ROWS { end - 1 } else { span.start };
    let cells = sparse.map_or(end - group.first_visible(first), |sparse| sparse.most_reads(group, end - 1));
    if step.tokens.len() > SPLIT_ROWS { 1 } else { cells.div_ceil(LEAST_SPLIT_CELLS).min(most) }
}

/// The floats of partial results that an op needs.
pub fn scratch(op: &Attend, max_rows: usize) -> usize {
    max_rows.min(SPLIT_ROWS) * max_splits(op) * partial_floats(op)
}

impl Compiler<'_> {
    /// What shaders/cells.wgsl needs.
    fn cells(&self, out: BufferId, layer: KvLayer, shard: &Shard) -> Params {
        let [keys, values] = layer.dtypes(self.limits.cache_type);
        self.params(out)
            .pool(&shard.buffer)
            .int("group", layer.group)
            .int("first_kv_head", shard.heads.start)
            .int("kv_heads", shard.heads.len())
            .size("DIM", layer.head_dim)
            .size("K_KIND", CacheType::number_of(keys))
            .size("V_KIND", CacheType::number_of(values))
            .flag("LATENT", layer.latent)
    }

    pub fn rope_store(&mut self, op: &RopeStore, out: BufferId) {
        let layer = self.program.cache.layers[op.layer];
        let store = op.store.as_ref();
        let ratio = op.heads / layer.kv_heads;
        for shard in self.pools.layer(op.layer) {
            let heads = ratio * shard.heads.len();
            let mut params = self
                .cells(out, layer, shard)
                .view("q", self.place(op.q))
                .view("k", self.places(store.map(|store| store.k)))
                .view("v", self.places(store.map(|store| store.v)))
                .int("q_stride", op.q_stride)
                .int("first_head", ratio * shard.heads.start)
                .int("heads", heads)
                .rope(&op.rope)
                .vector("axes", op.rope.axes.as_deref())
                .float("slope", op.temperature.map_or(0.0, |temperature| temperature.slope))
                .int("period", op.temperature.map_or(1, |temperature| temperature.period as usize));
            let norms: [Option<&Rms>; 3] = [
                op.q_norm.as_ref(),
                store.and_then(|store| store.k_norm.as_ref()),
                store.and_then(|store| store.v_norm.as_ref()),
            ];
            for (name, norm) in ["q", "k", "v"].into_iter().zip(norms) {
                params = params.vector(&format!("{name}_norm"), norm.map(|norm| &*norm.weight));
                params = params.float(&format!("{name}_eps"), norm.map_or(1.0, |norm| norm.eps));
            }
            let halves = if layer.latent { 1 } else { 2 };
            let all = heads + store.map_or(0, |_| halves * shard.heads.len());
            let source = [shader!(self.gpu, "cells"), shader!(self.gpu, "rotation"), shader!(self.gpu, "rope_store")];
            self.add(&self.bind(params), "main", &source, move |step| [all, step.tokens.len(), 1]);
        }
    }

    /// Adds what shaders/attend_sparse.wgsl needs.
    fn listing(&self, mut params: Params, sparse: Sparse) -> Params {
        params.weights[0] = sparse.compressed.map(|layer| self.pools.layer(layer)[0].buffer.clone());
        params
            .view("chosen", self.places(sparse.chosen))
            .int("most_blocks", sparse.chosen.map_or(usize::MAX, |chosen| chosen.width))
            .int("block", sparse.block)
            .int("entry_group", sparse.compressed.map_or(0, |layer| self.program.cache.layers[layer].group))
            .flag("COMPRESSED", sparse.compressed.is_some())
    }

    pub fn attend(&mut self, op: &Attend, out: BufferId) {
        let layer = self.program.cache.layers[op.layer];
        let (group, ratio, (gate, gate_stride)) =
            (self.program.cache.groups[layer.group], op.heads / layer.kv_heads, op.gate.unzip());
        let limit = max_splits(op);
        let sparse = op.sparse;
        let most_splits = move |step: &Step| {
            step.spans.iter().map(|span| splits(step, span, group, sparse, limit)).max().unwrap_or(0)
        };
        for shard in self.pools.layer(op.layer) {
            let mut params = self
                .cells(out, layer, shard)
                .view("q", self.place(op.q))
                .view("gate", self.places(gate))
                .int("gate_stride", gate_stride.unwrap_or(0))
                .int("heads", op.heads)
                .int("ratio", ratio)
                .int("window", if let Group::Window(window) = group { window } else { usize::MAX })
                .int("reach", op.reach.unwrap_or(usize::MAX).min(self.limits.max_rows))
                .int("partials", self.scratch())
                .vector("sinks", op.sinks.as_deref())
                .float("scale", op.scale)
                .float("cap", op.soft_cap.unwrap_or(0.0))
                .size("MAX_SPLITS", limit)
                .size("FEW_ROWS", FEW_ROWS)
                .size("SPLIT_ROWS", SPLIT_ROWS)
                .size("LEAST_SPLIT_CELLS", LEAST_SPLIT_CELLS);
            let mut source = vec![shader!(self.gpu, "cells"), shader!(self.gpu, "attend")];
            if let Some(sparse) = sparse {
                params = self.listing(params, sparse);
                source.extend([shader!(self.gpu, "entries"), shader!(self.gpu, "attend_sparse")]);
            } else {
                source.push(shader!(self.gpu, "attend_dense"));
            }
            let bound = self.bind(params);
            let kv_heads = shard.heads.len();
            self.add(&bound, "main", &source, move |step| {
                if sparse.is_some() || step.tokens.len() <= FEW_ROWS {
                    return [ratio.div_ceil(QUERIES), step.tokens.len() * kv_heads, most_splits(step)];
                }
                let longest = step.spans.iter().map(|span| span.rows.len()).max().unwrap_or(0);
                [(longest * ratio).div_ceil(QUERIES), step.spans.len() * kv_heads, most_splits(step)]
            });
            let grid = move |step: &Step| [kv_heads * ratio, step.tokens.len(), usize::from(most_splits(step) > 1)];
            self.add(&bound, "merge", &source, grid);
        }
    }
}
