//! Several weights as one packed matrix, and its way to the device.

use std::ops::Range;

use rayon::prelude::*;

use super::driver::Stream;
use super::repack::{Format, GROUP_ROWS};
use crate::error::Result;
use crate::program::{Linear, Vector};
use crate::quant::DType;

/// How much of a matrix is repacked on the host at a time.
const UPLOAD_BYTES: usize = 16 << 20;

/// Parts of one type as one matrix: one below the other, or if `paired`, 8 rows of each by turns.
#[derive(Clone, Copy)]
pub struct Stack<'a> {
    pub parts: &'a [&'a Linear],
    pub paired: bool,
}

impl Stack<'_> {
    /// Whether a gate and its values are packed as one paired matrix.
    pub fn pairs(gate: &Linear, up: &Linear) -> bool {
        gate.weight.dtype == up.weight.dtype
    }

    pub fn dtype(&self) -> DType {
        self.parts[0].weight.dtype
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.weight.rows).sum::<usize>() >> usize::from(self.paired)
    }

    pub fn groups(&self) -> usize {
        self.outputs().div_ceil(GROUP_ROWS) << usize::from(self.paired)
    }

    /// A part's scale or bias for a packed row, counted through all the experts.
    pub fn value(&self, at: usize, of: fn(&Linear) -> &Option<Vector>) -> Option<f32> {
        let rows = self.groups() * GROUP_ROWS;
        let (part, row) = self.source(at % rows)?;
        Some(of(part).as_ref()?[at / rows * part.weight.rows + row])
    }

    /// The part and the row that a packed row holds, unless it is padding.
    pub fn source(&self, mut row: usize) -> Option<(&Linear, usize)> {
        if self.paired {
            let own = row / (2 * GROUP_ROWS) * GROUP_ROWS + row % GROUP_ROWS;
            return (own < self.outputs()).then(|| (self.parts[row / GROUP_ROWS % 2], own));
        }
        self.parts.iter().find_map(|&part| {
            let own = row;
            row = row.wrapping_sub(part.weight.rows);
            (own < part.weight.rows).then_some((part, own))
        })
    }
}

/// Repacks some groups, counted through all the experts, into memory that is zero.
pub fn pack(stack: Stack, groups: Range<usize>, slabs: &mut [u8], headers: &mut [u8]) {
    let format = Format::of(stack.dtype());
    let each = stack.groups();
    let (slab_bytes, header_bytes) = format.group_bytes(stack.parts[0].weight.cols);
    // Chunks cannot be empty, so a type without headers gets a byte for each group, which is never written.
    let mut unused = vec![0; groups.len()];
    let headers = if header_bytes == 0 { &mut unused } else { headers };
    let places = slabs.par_chunks_mut(slab_bytes).zip(headers.par_chunks_mut(header_bytes.max(1)));
    places.zip(groups).for_each(|((slabs, headers), group)| {
        for index in 0..GROUP_ROWS {
            if let Some((part, row)) = stack.source(group % each * GROUP_ROWS + index) {
                format.pack_row(part.weight.row(group / each, row), index, slabs, headers);
            }
        }
    });
}

/// Repacks every expert's groups, and writes all their slabs, then all their headers.
pub fn upload(stream: &Stream, to: u64, stack: Stack) -> Result<()> {
    let first = &stack.parts[0].weight;
    let format = Format::of(first.dtype);
    let each = stack.groups();
    let groups = first.matrices.len() * each;
    let (slab_bytes, header_bytes) = format.group_bytes(first.cols);
    if first.is_vacant() {
        return stream.fill(to, groups * (slab_bytes + header_bytes), 0);
    }
    let at_once = UPLOAD_BYTES.div_ceil(slab_bytes);
    for start in (0..groups).step_by(at_once) {
        let count = at_once.min(groups - start);
        let mut slabs = vec![0; count * slab_bytes];
        let mut headers = vec![0; count * header_bytes];
        pack(stack, start..start + count, &mut slabs, &mut headers);
        stream.upload(to + (start * slab_bytes) as u64, &slabs)?;
        stream.upload(to + (groups * slab_bytes + start * header_bytes) as u64, &headers)?;
    }
    stack.parts.iter().flat_map(|part| &part.weight.matrices).for_each(|bytes| bytes.release());
    Ok(())
}
