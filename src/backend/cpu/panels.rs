//! Weights as the kernels read them: the file's own bytes, with the rows of a panel interleaved field by field.
//!
//! A field is four bytes, or one scale. Field `at` of a panel's row `r` lies at `at * rows + r * size`, so one load
//! fetches the same field of as many rows as a vector has lanes, and no product needs a horizontal sum. Nothing
//! is expanded, and the file's pages are dropped as they are copied.

use std::collections::HashMap;

use memmap2::MmapMut;

use super::memory::{self, Shared};
use super::team::Team;
use crate::error::Result;
use crate::program::{OpKind, Program, Weight};
use crate::quant::DType;

/// Rows of floats are padded with zeros to a multiple of this many columns.
pub const FLOAT_BLOCK: usize = 8;

/// About how many bytes are copied before their pages of the file are dropped.
const COPY_BYTES: usize = 1 << 20;

/// The offset and size of each field of a block.
fn fields(dtype: DType) -> impl Iterator<Item = (usize, usize)> + Clone {
    use DType::*;
    let (head, tail): (&[usize], &[usize]) = match dtype {
        F32 | IQ1_M => (&[], &[]),
        MXFP4 => (&[1], &[]),
        F16 | BF16 | Q4_0 | Q5_0 | Q8_0 | IQ4_NL | IQ1_S | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => (&[2], &[]),
        Q4_1 | Q5_1 | Q4_K | Q5_K | IQ4_XS => (&[2, 2], &[]),
        Q3_K | Q6_K | TQ1_0 | TQ2_0 => (&[], &[2]),
        Q2_K => (&[], &[2, 2]),
    };
    let dwords = (dtype.block_bytes() - head.iter().chain(tail).sum::<usize>()) / 4;
    let sizes = head.iter().copied().chain(std::iter::repeat_n(4, dwords)).chain(tail.iter().copied());
    sizes.scan(0, |at, size| Some((std::mem::replace(at, *at + size), size)))
}

/// Where a weight lies in [`Weights`].
#[derive(Clone, Copy)]
pub struct Packed {
    pub dtype: DType,
    pub rows: usize,
    /// Panels in each expert's matrix. Rows of zeros fill the last.
    pub panels: usize,
    panel_rows: usize,
    panel_bytes: usize,
    start: usize,
}

impl Packed {
    fn offset(&self, expert: usize, panel: usize) -> usize {
        self.start + (expert * self.panels + panel) * self.panel_bytes
    }
}

/// Every weight that a program multiplies by.
pub struct Weights {
    memory: MmapMut,
    by_name: HashMap<String, Packed>,
}

impl Weights {
    pub fn pack(program: &Program, panel_rows: usize, team: &Team) -> Result<Self> {
        let multiplied = program.ops.iter().filter(|op| !matches!(op.kind, OpKind::Embed(_)));
        let (mut by_name, mut copies, mut end) = (HashMap::new(), Vec::new(), 0);
        for weight in multiplied.flat_map(|op| op.kind.weights()) {
            by_name.entry(weight.name.clone()).or_insert_with(|| {
                let &Weight { dtype, rows, cols, .. } = weight;
                let (panels, panel_bytes) =
                    (rows.div_ceil(panel_rows), panel_rows * dtype.row_bytes(cols.next_multiple_of(FLOAT_BLOCK)));
                let packed = Packed { dtype, rows, panels, panel_rows, panel_bytes, start: end };
                let run = COPY_BYTES.div_ceil(panel_bytes.max(1));
                for expert in 0..weight.matrices.len() {
                    copies
                        .extend((0..panels).step_by(run).map(|at| (weight, packed, expert, at..panels.min(at + run))));
                }
                end = packed.offset(weight.matrices.len(), 0).next_multiple_of(64);
                packed
            });
        }

        let mut memory = memory::reserve(end, "the weights")?;
        let all = Shared::new(&mut memory);
        team.run(copies.len(), &|task, _| {
            let (weight, packed, expert, ref panels) = copies[task];
            let (row_bytes, fields) = (weight.dtype.row_bytes(weight.cols), fields(weight.dtype).collect::<Vec<_>>());
            let rows = panels.start * panel_rows..weight.rows.min(panels.end * panel_rows);
            let source = weight.matrices[expert].slice(rows.start * row_bytes..rows.end * row_bytes);
            for (panel, rows) in panels.clone().zip(source.chunks(panel_rows * row_bytes)) {
                // SAFETY: each panel is in one task.
                let to = unsafe { all.write(packed.offset(expert, panel), packed.panel_bytes) };
                interleave(rows, panel_rows, row_bytes, weight.dtype.block_bytes(), &fields, to);
            }
            source.release();
        });
        // A fault maps its neighbours too, some of which were already dropped.
        program.weights().iter().flat_map(|weight| &weight.matrices).for_each(|matrix| matrix.release());
        Ok(Self { memory, by_name })
    }

    /// `None` for an embedding table that is only looked up, which stays in the file.
    pub fn find(&self, weight: &Weight) -> Option<Packed> {
        self.by_name.get(&weight.name).copied()
    }

    pub fn panel(&self, packed: &Packed, expert: usize, panel: usize) -> &[u8] {
        &self.memory[packed.offset(expert, panel)..][..packed.panel_bytes]
    }

    /// Recovers a row as the file holds it.
    pub fn row(&self, packed: &Packed, row: usize, out: &mut [u8]) {
        let (rows, bytes) = (packed.panel_rows, packed.dtype.block_bytes());
        let (blocks, fields) = (self.panel(packed, 0, row / rows).chunks(rows * bytes), fields(packed.dtype));
        for (out, block) in out.chunks_mut(bytes).zip(blocks) {
            for (at, size) in fields.clone() {
                out[at..at + size].copy_from_slice(&block[at * rows + row % rows * size..][..size]);
            }
        }
    }
}

fn interleave(rows: &[u8], panel_rows: usize, stride: usize, block: usize, fields: &[(usize, usize)], to: &mut [u8]) {
    #[inline(always)]
    fn column<const SIZE: usize>(from: &[u8], stride: usize, to: &mut [u8]) {
        let to = to.as_chunks_mut::<SIZE>().0;
        assert!(from.len() >= (to.len() - 1) * stride + SIZE);
        for (row, to) in to.iter_mut().enumerate() {
            // SAFETY: the last row's field was just checked.
            *to = unsafe { from.as_ptr().add(row * stride).cast::<[u8; SIZE]>().read() };
        }
    }
    let count = rows.len() / stride;
    for (start, to) in (0..stride).step_by(block).zip(to.chunks_mut(panel_rows * block)) {
        for &(at, size) in fields {
            let (from, to) = (&rows[start + at..], &mut to[at * panel_rows..][..count * size]);
            match size {
                1 => column::<1>(from, stride, to),
                2 => column::<2>(from, stride, to),
                _ => column::<4>(from, stride, to),
            }
        }
    }
}
