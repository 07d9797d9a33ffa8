//! Launches for kernels/ngrams.cu.

use super::driver::{Module, module};
use super::lower::{Lowering, threads_for};
use super::params::arguments;
use super::resources::Scratch;
use crate::error::Result;
use crate::program::{MAX_NGRAM_HEADS, Ngrams, View};

const NGRAMS: Module = module!("ngrams");

impl Lowering<'_> {
    pub fn ngrams(&mut self, op: &Ngrams) -> Result<()> {
        let Self { layout, shape, out, .. } = *self;
        let arguments = arguments![
            out,
            layout.view(op.tokens),
            self.resources.vector(&op.multipliers.0)?,
            self.resources.vector(&op.sizes.0)?,
            self.resources.vector(&op.offsets.0)?,
            layout.word(shape.narrow_at()),
            layout.pools.states(op.state),
            op.order() as u32,
            op.boundary
        ];
        let grid = [shape.narrow.count + shape.wide.count, 1, 1];
        self.launch((NGRAMS, "ngrams"), grid, threads_for(op.heads(), MAX_NGRAM_HEADS), 0, arguments)
    }

    /// Leaves as words the rows that `list` names of a table of so many, and returns their address.
    pub fn table_rows(&mut self, list: View, rows: usize) -> Result<u64> {
        let indices = self.resources.scratch(Scratch::Order, 4 * self.max_rows * list.width / 2)?;
        let arguments = arguments![indices, self.layout.view(list), rows as u32];
        self.launch((NGRAMS, "table_rows"), [self.rows, 1, 1], 32, 0, arguments)?;
        Ok(indices)
    }
}
