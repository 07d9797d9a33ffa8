//! The layout of a scan's state in the cache, which puts its lines along the lanes.

use crate::program::{Scan, ScanKind};

/// Vectors of lines in a tile, but for Mamba, which has one.
pub const VECTORS: usize = 2;

/// Each run of `lines` lines is cut into tiles of up to `tile`, and each tile is
/// transposed to `[state_dim][line]`.
#[derive(Clone, Copy)]
pub struct Layout {
    lines: usize,
    tile: usize,
    state_dim: usize,
}

impl Layout {
    pub fn of(op: &Scan, lanes: usize) -> Self {
        match op.kind {
            ScanKind::Mamba { .. } => Self { lines: op.heads, tile: lanes, state_dim: op.state_dim },
            _ => Self { lines: op.head_dim, tile: VECTORS * lanes, state_dim: op.state_dim },
        }
    }

    /// Copies a state to or from its portable form.
    pub fn convert<const TO_PORTABLE: bool>(self, from: &[[u8; 4]], to: &mut [[u8; 4]]) {
        let run = self.lines * self.state_dim;
        let tile = self.tile * self.state_dim;
        let tiles = from.chunks(run).flat_map(|run| run.chunks(tile));
        for (from, to) in tiles.zip(to.chunks_mut(run).flat_map(|run| run.chunks_mut(tile))) {
            let width = if TO_PORTABLE { self.state_dim } else { from.len() / self.state_dim };
            let height = from.len() / width;
            for (row, to) in to.chunks_exact_mut(width).enumerate() {
                for (to, from) in to.iter_mut().zip(from.chunks_exact(height)) {
                    *to = from[row];
                }
            }
        }
    }
}
