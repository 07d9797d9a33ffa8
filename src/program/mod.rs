//! A model as data: a flat list of fused ops over f32 activation buffers.
//!
//! Every buffer is a row-major matrix with one row per token of a [`Step`] (or per output row). Exactly one op
//! writes it, in full, and only later ops read it, so an op's output never aliases its inputs.

mod builder;
mod cache;
mod derived;
mod ngrams;
mod op;
mod plan;
mod sampling;
mod sparse;
mod stages;
mod step;
mod streams;
mod vector;

pub use builder::Builder;
pub use cache::{CacheSpec, CacheType, Group, KvLayer, PAGE_CELLS, PageId};
pub use derived::{Recurrences, Tap};
pub use ngrams::*;
pub use op::*;
pub use plan::Plan;
pub use sampling::{MOST_BANNED, MOST_TOP_K, Sampling};
pub use sparse::*;
pub use stages::{IMPORTS, Stage};
pub use step::*;
pub use streams::*;
pub use vector::Vector;

use crate::error::{Context, Result};
use crate::gguf::Bytes;
use crate::quant::DType;

/// Ops to run in order, with the buffers and cache that they use.
#[derive(Clone)]
pub struct Program {
    pub ops: Vec<Op>,
    /// Indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    pub cache: CacheSpec,
    /// What a step returns: the logits. Its rows are [`Rows::Outputs`].
    pub output: BufferId,
    /// What else a step may ask for. Their rows are [`Rows::All`].
    pub hidden: Vec<HiddenOutput>,
    /// Its steps are long and run on a thread of their own, so a device lets other programs' steps pass them.
    pub gives_way: bool,
    /// A step that asks for nothing may end after so many ops: those that follow leave the cache as it is.
    pub stores_end: Option<usize>,
}

#[derive(Debug, Clone, Copy)]
pub struct HiddenOutput {
    pub name: &'static str,
    pub buffer: BufferId,
}

impl Program {
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }

    /// The length of one output row: the vocabulary's size.
    pub fn output_width(&self) -> usize {
        self.buffer(self.output).width
    }

    /// Each input, with the buffer that it fills.
    pub fn inputs(&self) -> impl Iterator<Item = (Input, BufferId)> {
        self.ops.iter().filter_map(|op| if let OpKind::Input(input) = op.kind { Some((input, op.out)) } else { None })
    }

    pub fn input(&self, name: &str) -> Result<BufferId> {
        let found = self.inputs().find(|(input, _)| input.name == name);
        Ok(found.context(|| format!("the program has no input {name:?}"))?.1)
    }

    pub fn hidden_output(&self, name: &str) -> Result<BufferId> {
        let found = self.hidden.iter().find(|output| output.name == name);
        Ok(found.context(|| format!("the program has no output {name:?}"))?.buffer)
    }

    /// The rows that `op` runs on. With no such rows in a step, it is skipped.
    pub fn rows(&self, op: &Op) -> Rows {
        self.buffer(op.out).rows
    }

    /// Whether an op rotates or attends on the output rows, and so sees the step as [`Step::of_outputs`].
    pub fn attends_on_outputs(&self, op: &Op) -> bool {
        self.rows(op) == Rows::Outputs && matches!(op.kind, OpKind::RopeStore(_) | OpKind::Attend(_))
    }

    pub fn has_attention_on_outputs(&self) -> bool {
        self.ops.iter().rev().any(|op| self.attends_on_outputs(op))
    }

    /// Some of its ops, which cannot run but can be measured.
    pub fn only(&self, is_kept: impl Fn(&Op) -> bool) -> Self {
        let mut part = self.clone();
        part.ops.retain(is_kept);
        part
    }

    /// Every weight once, though a tied embedding serves two ops.
    pub fn weights(&self) -> Vec<&Weight> {
        let mut seen = std::collections::HashSet::new();
        self.ops.iter().flat_map(|op| op.kind.weights()).filter(|weight| seen.insert(&weight.name)).collect()
    }

    /// The weights of every product, once for each use. A table that is only looked up is not among them.
    pub fn multiplied(&self) -> impl Iterator<Item = &Weight> {
        self.ops.iter().filter(|op| !matches!(op.kind, OpKind::Embed(_))).flat_map(|op| op.kind.weights())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// Which rows of a step a buffer has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    /// One for each of [`Step::tokens`].
    All,
    /// One for each of [`Step::outputs`].
    Outputs,
}

#[derive(Debug, Clone, Copy)]
pub struct Buffer {
    pub rows: Rows,
    /// Floats in a row, which is also the row stride. It need not be a multiple of anything.
    pub width: usize,
}

/// Columns `offset..offset + width` of every row of a buffer. The offset need not be aligned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct View {
    pub buffer: BufferId,
    pub offset: usize,
    pub width: usize,
}

impl View {
    /// `width` columns of this view, from its column `offset`.
    pub fn columns(self, offset: usize, width: usize) -> Self {
        assert!(offset + width <= self.width, "columns lie outside the view");
        Self { buffer: self.buffer, offset: self.offset + offset, width }
    }

    /// Consecutive runs of columns, from the first.
    pub fn split<const N: usize>(self, widths: [usize; N]) -> [Self; N] {
        let mut offset = 0;
        widths.map(|width| {
            offset += width;
            self.columns(offset - width, width)
        })
    }
}

/// A matrix in its file's own encoding, or a stack of them with one for each expert.
///
/// `cols` is a multiple of the type's block length, so it can be any number for a float type. `rows` is any number.
#[derive(Clone)]
pub struct Weight {
    /// Unique in a program: two weights of one name are the same data.
    pub name: String,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// `rows` rows of `dtype.row_bytes(cols)` bytes each. The bytes have no guaranteed alignment.
    pub matrices: Vec<Bytes>,
}

/// Equal for two weights only if they are the same data, as long as one of them is kept.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WeightId {
    name: String,
    shape: (DType, usize, usize),
    addresses: Vec<usize>,
}

impl Weight {
    /// By this, the programs on a device find the weights that they share.
    pub fn id(&self) -> WeightId {
        let addresses = self.matrices.iter().map(|bytes| bytes.as_ptr() as usize).collect();
        WeightId { name: self.name.clone(), shape: (self.dtype, self.rows, self.cols), addresses }
    }

    /// Whether it has no data: a GPU then holds zeros for it, until an expert cache fills them.
    pub fn is_vacant(&self) -> bool {
        self.matrices.iter().all(|matrix| matrix.is_empty())
    }

    pub fn row(&self, expert: usize, row: usize) -> &[u8] {
        let length = self.dtype.row_bytes(self.cols);
        &self.matrices[expert][row * length..][..length]
    }

    /// One matrix as a stack of so many, which its rows fill in turn.
    pub fn divided(&self, count: usize) -> Self {
        let rows = self.rows / count;
        let bytes = rows * self.dtype.row_bytes(self.cols);
        let matrices = (0..count).map(|index| self.matrices[0].slice(index * bytes..(index + 1) * bytes)).collect();
        Self { rows, matrices, ..self.clone() }
    }

    pub fn bytes(&self) -> usize {
        self.matrices.len() * self.rows * self.dtype.row_bytes(self.cols)
    }
}

/// The shape alone, by which the self-test knows an op that has passed.
impl std::fmt::Debug for Weight {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}x{}x{}", self.dtype, self.matrices.len(), self.rows, self.cols)
    }
}
