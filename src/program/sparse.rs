//! The ops of sparse attention. A *block* is a run of a sequence's cells: block `j` starts at cell `j * block`, and a
//! row sees it once it is complete. A compressed layer has one *entry* for each block.

use std::ops::Range;

use super::{Group, Rms, Rope, Vector, View};

/// For each column, the mean of `x` over the rows of the block so far, weighted by a softmax of `scores + bias`.
///
/// The state is that mean, then the logarithm of the sum of its weights, and if blocks overlap the same for the next one.
#[derive(Debug, Clone)]
pub struct Compress {
    pub x: View,
    /// As wide as `x`. Without them, zeros.
    pub scores: Option<View>,
    /// `[block][x.width]`, by the row's place in its block.
    pub bias: Vector,
    pub block: usize,
    /// The first half of the columns counts towards the next block, and the second half towards the row's own.
    pub overlaps: bool,
    /// Index into `CacheSpec::states`.
    pub state: usize,
}

impl Compress {
    pub fn width(&self) -> usize {
        if self.overlaps { self.x.width / 2 } else { self.x.width }
    }
}

/// Normalises `x`, and rotates it as if its position were the first cell of its block. A row that ends a block or a page
/// also writes the result to its entry in a compressed layer.
#[derive(Debug, Clone)]
pub struct StoreBlocks {
    pub x: View,
    pub norm: Option<Rms>,
    /// It has no axes.
    pub rope: Rope,
    pub layer: usize,
}

/// The `count` complete blocks with the best scores, a tie going to the lower one. They are listed in ascending order,
/// and -1 fills the list if there are fewer. A score is `Σ weights[h] max(q[h]·entry, 0)` over the heads.
#[derive(Debug, Clone)]
pub struct SelectBlocks {
    /// `[heads][head_dim]`, at most [`MAX_INDEX_HEADS`] by [`MAX_INDEX_DIM`].
    pub q: View,
    pub heads: usize,
    /// Without them, ones.
    pub weights: Option<View>,
    /// A compressed layer.
    pub layer: usize,
    pub count: usize,
}

pub const MAX_INDEX_HEADS: usize = 64;
pub const MAX_INDEX_DIM: usize = 128;

impl SelectBlocks {
    /// How many rows' scores a backend holds at a time, where a row may have so many.
    pub fn rows_at_once(most_blocks: usize) -> usize {
        ((8 << 20) / most_blocks.max(1)).clamp(1, 128)
    }
}

/// What an [`super::Attend`] reads in place of all earlier cells: some complete blocks, and then the nearest cells.
#[derive(Debug, Clone, Copy)]
pub struct Sparse {
    pub block: usize,
    /// The output of a [`SelectBlocks`]. Without it, every complete block is read.
    pub chosen: Option<View>,
    /// A layer whose entry stands for each block, as a key and as a value. The nearest cells are then the attended
    /// layer's window. Without one, a block's own cells are read, and the nearest are those after the last complete block.
    pub compressed: Option<usize>,
}

impl Sparse {
    pub fn complete(&self, cell: usize) -> usize {
        (cell + 1) / self.block
    }

    /// How many blocks the row in `cell` reads.
    pub fn blocks(&self, cell: usize) -> usize {
        self.complete(cell).min(self.chosen.map_or(usize::MAX, |chosen| chosen.width))
    }

    /// The cells or entries that it reads of each.
    pub fn per_block(&self) -> usize {
        if self.compressed.is_some() { 1 } else { self.block }
    }

    pub fn nearest(&self, group: Group, cell: usize) -> Range<usize> {
        let first =
            if self.compressed.is_some() { group.first_visible(cell) } else { self.complete(cell) * self.block };
        first..cell + 1
    }

    /// How many cells and entries the row in `cell` reads.
    pub fn reads(&self, group: Group, cell: usize) -> usize {
        self.blocks(cell) * self.per_block() + self.nearest(group, cell).len()
    }

    /// No row up to `cell` reads more.
    pub fn most_reads(&self, group: Group, cell: usize) -> usize {
        let nearest = if self.compressed.is_some() { self.nearest(group, cell).len() } else { self.block };
        self.blocks(cell) * self.per_block() + nearest
    }

    /// The block in one place of a row's list. Whatever the list holds, it is a complete one.
    pub fn listed(&self, list: Option<&[f32]>, place: usize, cell: usize) -> usize {
        list.map_or(place, |list| (list[place] as usize).min(self.complete(cell) - 1))
    }
}
