//! What changes from one run of a program to the next.

use std::any::Any;
use std::borrow::Cow;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use super::{Embed, Lookup, OpKind, PAGE_CELLS, PageId, Program, Rows, Sampling};
use crate::Token;
use crate::error::Result;

pub const AXES: usize = 3;
/// Text has the same position on every axis. An image's cells differ by row and column, and an encoder's by segment.
pub type Position = [u32; AXES];

/// The input from which a program with adapters reads each row's scale for each of them.
pub const ADAPTER_SCALES: &str = "adapter_scales";

/// The logits in each of [`Step::logit_blocks`].
pub const LOGIT_BLOCK: usize = 64;

/// A ragged batch. Decode, prefill and any mix of them differ only in the spans' lengths.
///
/// No span reads a cell or a state that another span of the same step writes.
#[derive(Debug, Clone, Default)]
pub struct Step {
    /// One for each row; never empty.
    pub tokens: Vec<Token>,
    /// Each row's position, which need not be its cell.
    pub positions: Vec<Position>,
    /// They cover the rows in order, and none is empty.
    pub spans: Vec<Span>,
    /// The rows whose logits are computed, in any order; perhaps none.
    pub outputs: Vec<u32>,
    /// What the host needs of each of `outputs`. Where the list ends, it needs all the logits.
    pub wants: Vec<Want>,
    /// One for each output, or none. Each summary then holds only the token that is drawn, from the shortlist.
    pub samplings: Vec<Sampling>,
    /// The blocks of logits that are enough for a guess, in rising order. A backend may give minus infinity for others.
    pub logit_blocks: Option<Vec<usize>>,
    pub hidden: Vec<HiddenRows>,
    pub inputs: Vec<InputRows>,
    pub chained: Vec<ChainedToken>,
    /// The spans whose last rows may turn out wrong, so that the backend is asked to rewind them.
    pub tentative: Vec<usize>,
}

/// What the host needs of one output. A GPU sends little more than that, and gives minus infinity for other logits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Want {
    Logits,
    /// So many of the largest logits, a tie going to the lower token.
    Shortlist(usize),
    /// The token with the largest logit, in the output's summary.
    Token,
    /// One token's log-probability, in the output's summary, and a shortlist that may be empty.
    Score {
        token: Token,
        shortlist: usize,
    },
}

impl Want {
    /// How many of the largest logits are needed, unless all are.
    pub fn shortlist(self) -> Option<usize> {
        match self {
            Self::Logits => None,
            Self::Token => Some(0),
            Self::Shortlist(length) | Self::Score { shortlist: length, .. } => Some(length),
        }
    }

    pub fn scored(self) -> Option<Token> {
        if let Self::Score { token, .. } = self { Some(token) } else { None }
    }
}

/// Asks for some rows of one of the program's hidden outputs.
#[derive(Debug, Clone)]
pub struct HiddenRows {
    pub name: &'static str,
    pub rows: Range<usize>,
}

/// Consecutive rows of one of the program's inputs.
#[derive(Debug, Clone)]
pub struct InputRows {
    pub name: &'static str,
    pub first_row: usize,
    pub rows: Arc<dyn RowBlock>,
}

/// Rows of floats, on the host or on a device. A device takes its own without a trip through the host.
pub trait RowBlock: Any + Debug + Send + Sync {
    fn floats(&self) -> usize;

    fn to_host(&self) -> Result<Cow<'_, [f32]>>;
}

impl RowBlock for Vec<f32> {
    fn floats(&self) -> usize {
        self.len()
    }

    fn to_host(&self) -> Result<Cow<'_, [f32]>> {
        Ok(Cow::Borrowed(self))
    }
}

/// Some of the floats of other rows, where those are.
#[derive(Debug)]
pub struct PartOfRows {
    pub whole: Arc<dyn RowBlock>,
    pub floats: Range<usize>,
}

impl RowBlock for PartOfRows {
    fn floats(&self) -> usize {
        self.floats.len()
    }

    fn to_host(&self) -> Result<Cow<'_, [f32]>> {
        Ok(match self.whole.to_host()? {
            Cow::Borrowed(whole) => Cow::Borrowed(&whole[self.floats.clone()]),
            Cow::Owned(whole) => Cow::Owned(whole[self.floats.clone()].to_vec()),
        })
    }
}

impl dyn RowBlock {
    /// The block of this type that holds these rows, and the float at which they start in it.
    pub fn within<T: RowBlock>(&self) -> Option<(&T, usize)> {
        let rows: &dyn Any = self;
        match rows.downcast_ref::<PartOfRows>() {
            Some(part) => part.whole.within().map(|(block, start)| (block, start + part.floats.start)),
            None => Some((rows.downcast_ref()?, 0)),
        }
    }
}

/// Replaces a row's token by one that the host need not have seen: the one in a summary of the step before.
#[derive(Debug, Clone, Copy)]
pub struct ChainedToken {
    pub row: usize,
    pub output: usize,
}

impl Step {
    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.tokens.len(),
            Rows::Outputs => self.outputs.len(),
        }
    }

    /// A row's span and cell.
    pub fn locate(&self, row: usize) -> (&Span, usize) {
        let span = &self.spans[self.spans.partition_point(|span| span.rows.end <= row)];
        (span, span.start + row - span.rows.start)
    }

    /// The output rows as a step of their own, for causal attention. Its page tables may list more than it needs.
    pub fn of_outputs(&self) -> Self {
        let mut own = Self::default();
        let mut next_in_run = None;
        for (output, &row) in self.outputs.iter().enumerate() {
            let row = row as usize;
            let (span, cell) = self.locate(row);
            own.tokens.push(self.tokens[row]);
            own.positions.push(self.positions[row]);
            match own.spans.last_mut() {
                Some(last) if next_in_run == Some(row) => last.rows.end += 1,
                _ => {
                    own.spans.push(Span { rows: output..output + 1, start: cell, bidirectional: false, ..span.clone() })
                }
            }
            next_in_run = Some(row + 1).filter(|next| span.rows.contains(next));
        }
        own
    }

    pub fn want(&self, output: usize) -> Want {
        self.wants.get(output).copied().unwrap_or(Want::Logits)
    }

    pub fn want_of_all(&mut self, want: Want) {
        self.wants = vec![want; self.outputs.len()];
    }

    pub fn wants_summaries(&self) -> bool {
        !self.samplings.is_empty() || self.wants.iter().any(|want| matches!(want, Want::Token | Want::Score { .. }))
    }

    /// Gives every row of an input.
    pub fn set_input(&mut self, name: &'static str, values: Vec<f32>) {
        self.inputs.retain(|input| input.name != name);
        self.inputs.push(InputRows { name, first_row: 0, rows: Arc::new(values) });
    }

    /// Makes up every input that a program has, and keeps the positions within its tables: for a check or a timing.
    pub fn make_up_inputs(&mut self, program: &Program, mut value: impl FnMut() -> f32) {
        for (input, _) in program.inputs() {
            let values = std::iter::repeat_with(&mut value).take(self.tokens.len() * input.width).collect();
            self.set_input(input.name, values);
        }
        for op in &program.ops {
            if let OpKind::Embed(Embed { table, index: Lookup::Position(axis), .. }) = &op.kind {
                for position in &mut self.positions {
                    position[*axis] %= table.rows as u32;
                }
            }
        }
    }

    /// Gives each span, in order, its scale for each of the program's adapters, if it has any.
    pub fn set_adapters<'a>(&mut self, scales: impl IntoIterator<Item = &'a [f32]>) {
        let rows = self.spans.iter().zip(scales).flat_map(|(span, scales)| scales.repeat(span.rows.len()));
        let values: Vec<f32> = rows.collect();
        if !values.is_empty() {
            self.set_input(ADAPTER_SCALES, values);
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
        self.positions.extend((start..start + tokens.len()).map(|cell| [cell as u32; AXES]));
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
