//! The ops that make and choose the blocks of sparse attention.

use super::dispatch::{Compiler, LANES, Params, shader};
use crate::backend::Limits;
use crate::program::{BufferId, CacheSpec, Compress, KvLayer, SelectBlocks, Step, StoreBlocks};

/// The most rows whose scores are held at a time, and the most blocks that one has.
pub fn score_shape(op: &SelectBlocks, cache: &CacheSpec, limits: &Limits) -> [usize; 2] {
    let most = limits.max_cells / cache.layers[op.layer].block;
    [SelectBlocks::rows_at_once(most).min(limits.max_rows), most]
}

impl Compiler<'_> {
    /// What shaders/entries.wgsl needs.
    fn entries(&self, out: BufferId, layer: usize) -> Params {
        let KvLayer { group, block, head_dim, .. } = self.program.cache.layers[layer];
        self.params(out).int("entry_group", group).int("block", block).size("DIM", head_dim)
    }

    pub fn compress(&mut self, op: &Compress, out: BufferId) {
        let params = self
            .params(out)
            .pool(&self.pools.state(op.state)[0].buffer)
            .view("x", self.place(op.x))
            .view("scores", self.places(op.scores))
            .vector("bias", Some(&op.bias))
            .int("inputs", op.x.width)
            .int("block", op.block);
        let groups = op.width().div_ceil(LANES);
        let grid = move |step: &Step| [groups, step.spans.len(), 1];
        self.add(&self.bind(params), "main", &[shader!(self.gpu, "compress")], grid);
    }

    pub fn store_blocks(&mut self, op: &StoreBlocks, out: BufferId) {
        let params = self
            .entries(out, op.layer)
            .pool(&self.pools.layer(op.layer)[0].buffer)
            .view("x", self.place(op.x))
            .vector("norm", op.norm.as_ref().map(|norm| &*norm.weight))
            .float("eps", op.norm.as_ref().map_or(1.0, |norm| norm.eps))
            .rope(&op.rope);
        let source = [shader!(self.gpu, "entries"), shader!(self.gpu, "rotation"), shader!(self.gpu, "store_blocks")];
        self.add(&self.bind(params), "main", &source, |step| [step.tokens.len(), 1, 1]);
    }

    pub fn select_blocks(&mut self, op: &SelectBlocks, out: BufferId) {
        let [at_once, most] = score_shape(op, &self.program.cache, self.limits);
        let block = self.program.cache.layers[op.layer].block;
        let count = op.count;
        for first in (0..self.limits.max_rows).step_by(at_once) {
            let mut params = self
                .entries(out, op.layer)
                .view("q", self.place(op.q))
                .view("weights", self.places(op.weights))
                .view("scores", [self.scratch(), most])
                .int("heads", op.heads)
                .int("first_row", first);
            params.weights[0] = Some(self.pools.layer(op.layer)[0].buffer.clone());
            let bound = self.bind(params);
            let source = [shader!(self.gpu, "entries"), shader!(self.gpu, "select_blocks")];
            let rows = move |step: &Step| step.tokens.len().saturating_sub(first).min(at_once);
            self.add(&bound, "score", &source, move |step| {
                let complete = step.spans.iter().map(|span| (span.start + span.rows.len()) / block).max().unwrap_or(0);
                [complete.div_ceil(LANES), rows(step), usize::from(complete > count)]
            });
            self.add(&bound, "pick", &source, move |step| [rows(step), 1, 1]);
        }
    }
}
