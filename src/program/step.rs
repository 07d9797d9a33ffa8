//! What changes from one run of a program to the next.

use std::ops::Range;

use super::{PAGE_CELLS, PageId, Rows};
use crate::Token;

/// A ragged batch. Decode, prefill and any mix of them differ only in the spans' lengths.
///
/// No span reads a cell or a state that another span of the same step writes.
#[derive(Debug, Clone, Default)]
pub struct Step {
    /// One for each row; never empty.
    pub tokens: Vec<Token>,
    /// Each row's position for RoPE, which need not be its cell.
    pub positions: Vec<u32>,
    /// They cover the rows in order, and none is empty.
    pub spans: Vec<Span>,
    /// The rows whose logits are wanted, ascending; perhaps none.
    pub outputs: Vec<u32>,
    /// `[rows][width]` for the program's input op, if it has one: image data, or another device's results.
    pub inputs: Vec<f32>,
    /// Unless it is 0, only each output's `top_k` largest logits are needed, a tie going to the lower token. A GPU then
    /// picks them itself, and gives minus infinity for most of the others instead of sending them.
    pub top_k: usize,
}

impl Step {
    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.tokens.len(),
            Rows::Outputs => self.outputs.len(),
        }
    }

    /// Adds text rows that fill one sequence's cells from `start`, asking for the logits of the last `outputs`.
    pub fn push(
        &mut self,
        tokens: &[Token],
        start: usize,
        tables: Vec<PageTable>,
        state: Option<StateSlots>,
        outputs: usize,
    ) {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.positions.extend((start..start + tokens.len()).map(|cell| cell as u32));
        self.outputs.extend((rows.end - outputs..rows.end).map(|row| row as u32));
        self.spans.push(Span { rows, start, tables, state, bidirectional: false });
    }
}

/// Consecutive tokens of one sequence.
#[derive(Debug, Clone)]
pub struct Span {
    pub rows: Range<usize>,
    /// The cell of the first row, which is the number of cells before it.
    pub start: usize,
    /// One for each group, covering exactly `Group::pages_for` the span's cells. The recurrent group's is empty.
    pub tables: Vec<PageTable>,
    /// Present when the program has a recurrent group.
    pub state: Option<StateSlots>,
    /// Its rows attend to each other both ways, as an image's do.
    pub bidirectional: bool,
}

impl Span {
    /// One past the last cell that the row in `cell` attends to.
    pub fn visible_end(&self, cell: usize) -> usize {
        if self.bidirectional { self.start + self.rows.len() } else { cell + 1 }
    }

    /// Each row with its cell.
    pub fn cells(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        self.rows.clone().zip(self.start..)
    }
}

/// The pages that hold a run of a sequence's cells.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PageTable {
    /// `pages[0]` holds the cells from `first * PAGE_CELLS`.
    pub first: usize,
    pub pages: Vec<PageId>,
}

impl PageTable {
    pub fn page_of(&self, cell: usize) -> PageId {
        self.pages[cell / PAGE_CELLS - self.first]
    }
}

/// The recurrent state before and after a span. `from` stays as it is unless it is also `to`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StateSlots {
    /// `None` starts from zeros.
    pub from: Option<PageId>,
    pub to: PageId,
}
