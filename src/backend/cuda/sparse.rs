//! Launches for kernels/compress.cu, store_blocks.cu, select_blocks.cu and attend_sparse.cu.

use super::driver::{Module, module};
use super::lower::{Lowering, threads_for};
use super::params::{self, Attention, Entries, Listing, StepRows, arguments};
use super::resources::Scratch;
use crate::backend::step_layout::FEW_ROWS;
use crate::error::Result;
use crate::program::*;

const SELECT: Module = module!("select_blocks");
const ATTEND: Module = module!("attend_sparse");
/// The heads that a block of `attend_sparse` serves, and the cells that it holds at a time.
const QUERIES: usize = 16;
const CELLS: usize = 32;
const MAX_SPLITS: usize = 32;
/// The entries that a block of `score_blocks` takes at a time.
const SCORED: usize = 128;

impl Lowering<'_> {
    fn step_rows(&self) -> StepRows {
        StepRows { words: self.word(0), first_tiles: self.word(self.shape.first_tiles_at()) }
    }

    fn entries(&self, layer: usize) -> Entries {
        let KvLayer { group, block, .. } = self.layout.program.cache.layers[layer];
        Entries { cells: self.layout.pools.cells(layer)[0], group: group as u32, block: block as u32 }
    }

    pub fn compress(&mut self, op: &Compress) -> Result<()> {
        let Self { layout, shape, out, .. } = *self;
        let bias = self.resources.vector(&op.bias)?;
        let tiles = layout.word(shape.narrow_at());
        let states = layout.pools.states(op.state);
        let arguments =
            arguments![out, layout.view(op.x), layout.view(op.scores), bias, tiles, states, op.block as u32];
        let grid = [shape.narrow.count + shape.wide.count, op.width().div_ceil(128), 1];
        self.launch((module!("compress"), "compress"), grid, threads_for(op.width(), 128), 0, arguments)
    }

    pub fn store_blocks(&mut self, op: &StoreBlocks) -> Result<()> {
        let norm = self.rms(op.norm.as_ref())?;
        let rope = self.rope(&op.rope)?;
        let arguments =
            arguments![self.out, self.layout.view(op.x), norm, rope, self.step_rows(), self.entries(op.layer)];
        let threads = threads_for(op.x.width / 2, KvLayer::MAX_HEAD_DIM / 2);
        self.launch((module!("store_blocks"), "store_blocks"), [self.rows, 1, 1], threads, 0, arguments)
    }

    pub fn select_blocks(&mut self, op: &SelectBlocks) -> Result<()> {
        let layout = self.layout;
        let entries = self.entries(op.layer);
        let step = self.step_rows();
        let most = (layout.limits.max_cells / entries.block as usize).max(1);
        let at_once = SelectBlocks::rows_at_once(most).min(self.max_rows);
        let scores = params::View::dense(self.resources.scratch(Scratch::BlockScores, 4 * at_once * most)?, most);
        for first in (0..self.rows).step_by(at_once) {
            let rows = at_once.min(self.rows - first);
            let splits = (4 * self.card().multiprocessors).div_ceil(rows).min(most.div_ceil(SCORED));
            let sizes = [first, op.heads, op.count].map(|size| size as u32);
            let arguments = arguments![scores, layout.view(op.q), layout.view(op.weights), step, entries, sizes];
            self.launch((SELECT, "score_blocks"), [splits, rows, 1], 256, 0, arguments)?;
            let arguments = arguments![self.out, scores, step, entries.block, first as u32];
            self.launch((SELECT, "pick_blocks"), [rows, 1, 1], 256, 0, arguments)?;
        }
        Ok(())
    }

    pub fn attend_sparse(&mut self, op: &Attend, sparse: Sparse, common: Attention) -> Result<()> {
        let layout = self.layout;
        let KvLayer { group, kv_heads, head_dim, latent, .. } = layout.program.cache.layers[op.layer];
        let reads = sparse.most_reads(layout.program.cache.groups[group], layout.limits.max_cells);
        let most_splits = reads.div_ceil(2 * CELLS).min(MAX_SPLITS);
        // Few rows are each split as if they were alone, which gives them the same bits.
        let splits = (most_splits * FEW_ROWS / self.rows).clamp(1, most_splits);
        let partial_bytes = 4 * FEW_ROWS * most_splits * op.heads * (head_dim + 2);
        let partials = self.resources.scratch(Scratch::Partials, partial_bytes)?;
        let attention = Attention { partials, splits: splits as u32, ..common };
        let no_entries = Entries { block: sparse.block as u32, ..Entries::default() };
        let entries = sparse.compressed.map_or(no_entries, |layer| self.entries(layer));
        let listing = Listing { step: self.step_rows(), chosen: layout.view(sparse.chosen), entries };
        let [keys, values] = layout.pools.cells(op.layer);
        let shared = (QUERIES + if latent { CELLS } else { 2 * CELLS }) * (2 * head_dim + 16);
        let grid = [self.rows, kv_heads * (op.heads / kv_heads).div_ceil(QUERIES), splits];
        self.launch((ATTEND, "attend_sparse"), grid, 128, shared, arguments![attention, keys, values, listing])?;
        let grid = [self.rows, op.heads, usize::from(splits > 1)];
        self.launch((ATTEND, "merge_sparse"), grid, head_dim.next_multiple_of(32), 0, arguments![attention])
    }
}
