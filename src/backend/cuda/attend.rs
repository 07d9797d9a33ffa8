//! Launches for kernels/rope_store.cu, kernels/attend.cu and kernels/attend_decode.cu.

use super::driver::{Module, module};
use super::lower::Lowering;
use super::params::{self, Attention, Heads, Rotation, arguments};
use super::resources::Scratch;
use super::tuning::Knob;
use crate::backend::step_layout::{FEW_ROWS, StepShape, Tiles};
use crate::error::Result;
use crate::program::*;

/// Stands for no window, and leaves room for the kernel's unsigned distances.
const UNBOUNDED: usize = 1 << 30;

/// The queries that an `attend_decode` block serves.
const DECODE_QUERIES: usize = 8;

/// The `attend_decode` module for a layer, with its warps and the blocks that a multiprocessor has registers for.
fn decoder(layer: KvLayer) -> Option<(Module, usize, usize)> {
    match layer.head_dim {
        _ if layer.latent => None,
        64 => Some((module!("attend_decode_64"), 8, 2)),
        128 => Some((module!("attend_decode_128"), 8, 2)),
        256 => Some((module!("attend_decode_256"), 4, 3)),
        512 => Some((module!("attend_decode_512"), 4, 2)),
        _ => None,
    }
}

/// Whether a step launches the same whatever its sequences' lengths.
pub fn ignores_depth(shape: &StepShape, cache: &CacheSpec) -> bool {
    shape.has_few_rows() || shape.only_decodes() && cache.layers.iter().all(|&layer| decoder(layer).is_some())
}

fn reach(op: &Attend) -> u32 {
    op.reach.unwrap_or(UNBOUNDED).min(UNBOUNDED) as u32
}

impl Lowering<'_> {
    pub fn rope_store(&mut self, op: &RopeStore) -> Result<()> {
        let rotation = self.rotation(op)?;
        let head_dim = self.layout.program.cache.layers[op.layer].head_dim;
        let grid = [self.rows, (rotation.q.count + rotation.k.count + rotation.v.count).div_ceil(4) as usize, 1];
        self.launch(
            (module!("rope_store"), "rope_store"),
            grid,
            128,
            0,
            arguments![rotation, self.out, head_dim as u32],
        )
    }

    fn rotation(&mut self, op: &RopeStore) -> Result<Rotation> {
        let layout = self.layout;
        let shape = self.shape;
        let KvLayer { group, kv_heads, head_dim, latent, .. } = layout.program.cache.layers[op.layer];
        let value_heads = if latent { 0 } else { kv_heads };
        let mut heads = |view: View, norm: &Option<Rms>, count: usize, stride: usize| {
            let norm = self.rms(norm.as_ref());
            norm.map(|norm| Heads { from: layout.view(view), norm, count: count as u32, stride: stride as u32 })
        };
        let q = heads(op.q, &op.q_norm, op.heads, op.q_stride)?;
        let [k, v] = match &op.store {
            Some(kv) => [heads(kv.k, &kv.k_norm, kv_heads, head_dim)?, heads(kv.v, &kv.v_norm, value_heads, head_dim)?],
            None => Default::default(),
        };
        let rope = params::Rope {
            slope: op.temperature.map_or(0.0, |temperature| temperature.slope),
            period: op.temperature.map_or(0, |temperature| temperature.period),
            ..self.rope(&op.rope)?
        };
        let [keys, values] = layout.pools.cells(op.layer);
        let [positions, places] = [shape.positions_at(0), shape.places_at(group)].map(|at| self.word(at));
        let axes = self.resources.vector(op.rope.axes.as_ref())?;
        Ok(Rotation { q, k, v, rope, positions, places, axes, keys, values })
    }

    /// Without an attention temperature.
    pub fn rope(&mut self, rope: &Rope) -> Result<params::Rope> {
        Ok(params::Rope {
            frequencies: self.resources.vector(&rope.frequencies)?,
            pairs: rope.frequencies.len() as u32,
            adjacent: (rope.pairing == Pairing::Adjacent).into(),
            magnitude: rope.magnitude,
            ..params::Rope::default()
        })
    }

    pub fn attend(&mut self, op: &Attend) -> Result<()> {
        let layout = self.layout;
        let KvLayer { group, kv_heads, head_dim, .. } = layout.program.cache.layers[op.layer];
        let window = match layout.program.cache.groups[group] {
            Group::Window(window) => window.min(UNBOUNDED),
            _ => UNBOUNDED,
        };
        let common = Attention {
            q: layout.view(op.q),
            gate: layout.view(op.gate.map(|gate| gate.0)),
            out: self.out,
            sinks: self.resources.vector(op.sinks.as_ref())?,
            words: self.word(0),
            group: group as u32,
            window: window as u32,
            dim: head_dim as u32,
            heads: op.heads as u32,
            ratio: (op.heads / kv_heads) as u32,
            gate_stride: op.gate.map_or(0, |gate| gate.1 as u32),
            scale: op.scale,
            cap: op.soft_cap.unwrap_or(0.0),
            ..Attention::default()
        };
        if let Some(sparse) = op.sparse {
            return self.attend_sparse(op, sparse, common);
        }
        let has_row_tiles = self.shape.has_few_rows() || self.shape.only_decodes();
        match decoder(layout.program.cache.layers[op.layer]).filter(|_| has_row_tiles) {
            Some(decoder) => self.attend_decode(op, common, decoder),
            None => self.attend_tiles(op, common),
        }
    }

    fn attend_decode(
        &mut self,
        op: &Attend,
        common: Attention,
        (module, warps, resident): (Module, usize, usize),
    ) -> Result<()> {
        let layout = self.layout;
        let head_dim = common.dim as usize;
        let ratio = common.ratio as usize;
        let rotation = match self.put_off_writer(op.q).map(|op| &op.kind) {
            Some(OpKind::RopeStore(rope)) => self.rotation(rope)?,
            _ => {
                let q = Heads { from: common.q, count: common.heads, stride: common.dim, ..Heads::default() };
                let [keys, values] = layout.pools.cells(op.layer);
                let any = self.word(0);
                Rotation { q, keys, values, positions: any, places: any, ..Rotation::default() }
            }
        };
        let partial_bytes = 4 * DECODE_QUERIES * (head_dim + 4);
        let card = self.card();
        let footprint = warps * partial_bytes + DECODE_QUERIES * (2 * head_dim + 64) + 1024;
        let full_card =
            card.multiprocessors * layout.tuning.share_of((card.shared_memory / footprint).clamp(1, resident));
        let runs = ratio.div_ceil(DECODE_QUERIES);
        let least_items = warps * layout.tuning[Knob::AttendPasses];
        let across = op.heads / ratio * runs;
        let most_items = layout.limits.max_cells.min(common.window as usize).div_ceil(16) + 1;
        // Few rows are each split as if they were alone, which gives them the same bits.
        let sharing = if self.shape.has_few_rows() { 1 } else { self.rows };
        let splits = (full_card / (across * sharing)).clamp(1, most_items.div_ceil(least_items));
        let most_blocks = full_card * self.max_rows.min(FEW_ROWS);
        let attention = Attention {
            tiles: self.word(self.shape.row_tiles_at()),
            partials: self.resources.scratch(Scratch::Partials, most_blocks * partial_bytes)?,
            splits: splits as u32,
            ..common
        };
        let arrivals = self.resources.counters(most_blocks)?;
        let arguments = arguments![attention, rotation, arrivals, least_items as u32, runs as u32, reach(op)];
        self.launch(
            (module, "attend_decode"),
            [across, self.rows, splits],
            32 * warps,
            warps * partial_bytes,
            arguments,
        )?;
        self.look_ahead();
        Ok(())
    }

    fn attend_tiles(&mut self, op: &Attend, common: Attention) -> Result<()> {
        let layout = self.layout;
        let shape = self.shape;
        let window = common.window as usize;
        let KvLayer { kv_heads, head_dim, .. } = layout.program.cache.layers[op.layer];
        let (module, padded) = match head_dim {
            ..=64 => (module!("attend_64"), 64),
            65..=128 => (module!("attend_128"), 128),
            129..=256 => (module!("attend_256"), 256),
            257..=512 => (module!("attend_512"), 512),
            _ => (module!("attend_576"), 576_usize),
        };
        let columns = if padded.is_multiple_of(128) { 128 } else { 64 };
        let ratio = op.heads / kv_heads;
        // Two pages of K and V, in rows with a gap of 16 bytes.
        let shared = 2 * PAGE_CELLS * (2 * (padded + columns) + 32);
        // Splitting stops when the card is full: of blocks of one warp for short spans, and of 64 queries for long ones.
        let card = self.card();
        let resident = |most: usize| card.multiprocessors * (card.shared_memory / (shared + 1024)).clamp(1, most);
        let decode_blocks = resident(8);
        let prefill_blocks = resident(2);
        let partial_queries = (16 * decode_blocks).max(64 * prefill_blocks) / (padded / columns);

        let [keys, values] = layout.pools.cells(op.layer);
        let decode = if shape.has_few_rows() {
            // Each row is a tile, and is split as if it were alone, which gives it the same bits.
            let tiles = Tiles { count: shape.rows, rows: 1, pages: layout.limits.max_cells.div_ceil(PAGE_CELLS) };
            (tiles, shape.row_tiles_at(), 1, decode_blocks * shape.rows, 2)
        } else {
            (shape.narrow, shape.narrow_at(), 1, decode_blocks, 2)
        };
        let prefill = (shape.wide, shape.wide_at(), 4, prefill_blocks, 8);
        for (tiles, at, warps, full_card, pages_each) in [decode, prefill].into_iter().filter(|kind| kind.0.count > 0) {
            let x = tiles.count * (tiles.rows * ratio).div_ceil(16 * warps);
            let y = kv_heads * padded / columns;
            let pages = tiles.pages.min(window.div_ceil(PAGE_CELLS) + 1);
            let splits = (pages / pages_each).min(full_card / (x * y)).max(1);
            let few_queries = if shape.has_few_rows() { self.max_rows.min(FEW_ROWS) * op.heads * splits } else { 0 };
            let partial_bytes = 4 * partial_queries.max(few_queries) * (head_dim + 2);
            let partials = self.resources.scratch(Scratch::Partials, partial_bytes)?;
            let attention = Attention {
                tiles: self.word(at),
                partials,
                tile_rows: tiles.rows as u32,
                splits: splits as u32,
                ..common
            };
            self.launch(
                (module, "attend"),
                [x, y, splits],
                32 * warps,
                shared,
                arguments![attention, keys, values, reach(op), pages_each as u32],
            )?;
            if splits > 1 {
                let grid = [tiles.count * tiles.rows, op.heads, head_dim.div_ceil(32)];
                self.launch(
                    (module, "merge"),
                    grid,
                    32 * splits.div_ceil(4).min(8),
                    0,
                    arguments![attention, pages_each as u32],
                )?;
            }
        }
        Ok(())
    }
}
