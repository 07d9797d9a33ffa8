//! Launches for kernels/rope_store.cu and kernels/attend.cu.

use super::driver::module;
use super::lower::Lowering;
use super::params::{self, Attention, Heads, arguments};
use super::resources::Scratch;
use crate::error::Result;
use crate::program::*;

/// Stands for no window, and leaves room for the kernel's unsigned distances.
const UNBOUNDED: usize = 1 << 30;

impl Lowering<'_> {
    pub fn rope_store(&mut self, op: &RopeStore) -> Result<()> {
        let (layout, shape) = (self.layout, self.shape);
        let KvLayer { group, kv_heads, head_dim } = layout.program.cache.layers[op.layer];
        let mut heads = |view: View, norm: &Option<Rms>, count: usize, stride: usize| {
            let norm = self.rms(norm.as_ref());
            norm.map(|norm| Heads { from: layout.view(view), norm, count: count as u32, stride: stride as u32 })
        };
        let q = heads(op.q, &op.q_norm, op.heads, op.q_stride)?;
        let [k, v] = match &op.store {
            Some(kv) => [heads(kv.k, &kv.k_norm, kv_heads, head_dim)?, heads(kv.v, &kv.v_norm, kv_heads, head_dim)?],
            None => Default::default(),
        };
        let rope = params::Rope {
            frequencies: self.resources.vector(&op.rope.frequencies)?,
            pairs: op.rope.frequencies.len() as u32,
            adjacent: (op.rope.pairing == Pairing::Adjacent).into(),
            magnitude: op.rope.magnitude,
            unused: 0,
        };
        let [keys, values] = layout.pools.cells(op.layer);
        let [positions, places] = [shape.positions_at(), shape.places_at(group)].map(|at| layout.word(at));
        let arguments = arguments![q, k, v, rope, keys, values, positions, places, self.out, head_dim as u32];
        let grid = [self.rows, (q.count + k.count + v.count).div_ceil(4) as usize, 1];
        self.launch((module!("rope_store"), "rope_store"), grid, 128, 0, arguments)
    }

    pub fn attend(&mut self, op: &Attend) -> Result<()> {
        let (layout, shape) = (self.layout, self.shape);
        let KvLayer { group, kv_heads, head_dim } = layout.program.cache.layers[op.layer];
        let (module, padded) = match head_dim {
            ..=64 => (module!("attend_64"), 64),
            65..=128 => (module!("attend_128"), 128),
            129..=256 => (module!("attend_256"), 256),
            _ => (module!("attend_512"), 512_usize),
        };
        let (columns, ratio) = (padded.min(128), op.heads / kv_heads);
        // Two pages of K and V, in rows with a gap of 16 bytes.
        let shared = 2 * PAGE_CELLS * (2 * (padded + columns) + 32);
        let window = match layout.program.cache.groups[group] {
            Group::Window(window) => window.min(UNBOUNDED),
            _ => UNBOUNDED,
        };
        // Splitting stops when the card is full: of blocks of one warp in decode, and of 64 queries in prefill.
        let card = self.card();
        let resident = |most: usize| card.multiprocessors * (card.shared_memory / (shared + 1024)).clamp(1, most);
        let (decode_blocks, prefill_blocks) = (resident(8), resident(2));
        let partial_queries = (16 * decode_blocks).max(64 * prefill_blocks) / (padded / columns);

        let common = Attention {
            q: layout.view(op.q),
            gate: layout.view(op.gate.map(|gate| gate.0)),
            out: self.out,
            sinks: self.resources.vector(op.sinks.as_ref())?,
            words: layout.word(0),
            partials: self.resources.scratch(Scratch::Partials, 4 * partial_queries * (head_dim + 2))?,
            group: group as u32,
            window: window as u32,
            dim: head_dim as u32,
            heads: op.heads as u32,
            ratio: ratio as u32,
            gate_stride: op.gate.map_or(0, |gate| gate.1 as u32),
            scale: op.scale,
            cap: op.soft_cap.unwrap_or(0.0),
            ..Attention::default()
        };
        let [keys, values] = layout.pools.cells(op.layer);
        let decode = (shape.narrow, shape.narrow_at(), 1, decode_blocks, 2);
        let prefill = (shape.wide, shape.wide_at(), 4, prefill_blocks, 8);
        for (tiles, at, warps, full_card, pages_each) in [decode, prefill].into_iter().filter(|kind| kind.0.count > 0) {
            let (x, y) = (tiles.count * (tiles.rows * ratio).div_ceil(16 * warps), kv_heads * padded / columns);
            let pages = tiles.pages.min(window.div_ceil(PAGE_CELLS) + 1);
            let splits = (pages / pages_each).min(full_card / (x * y)).max(1);
            let attention =
                Attention { tiles: layout.word(at), tile_rows: tiles.rows as u32, splits: splits as u32, ..common };
            self.launch((module, "attend"), [x, y, splits], 32 * warps, shared, arguments![attention, keys, values])?;
            if splits > 1 {
                let grid = [tiles.count * tiles.rows, op.heads, head_dim.div_ceil(32)];
                self.launch((module, "merge"), grid, 32 * splits.div_ceil(4).min(8), 0, arguments![attention])?;
            }
        }
        Ok(())
    }
}
