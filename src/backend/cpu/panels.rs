//! Weights as the kernels read them: the file's own bytes, with the rows of a strip interleaved field by field.
//!
//! A strip has as many rows as a vector has lanes, and a field is four bytes, one scale or one F16. Field `at` of row `r` lies
//! at `at * lanes + r * size`, so one load fetches it for the whole strip and no product needs a horizontal sum.
//!
//! A panel is four strips, one in each quarter of the memory: a core's prefetchers draw half as much again from four
//! streams as from one. Nothing is expanded, and the file's pages are dropped as they are copied.

use std::borrow::Cow;
use std::collections::HashMap;

use memmap2::MmapMut;

use super::memory::{self, Shared};
use super::simd::{MAX_LANES, STRIPS, prefetch};
use super::team::Team;
use crate::error::Result;
use crate::program::{Weight, WeightId};
use crate::quant::DType;

/// About how many bytes are copied before their pages of the file are dropped.
const COPY_BYTES: usize = 1 << 20;

/// The bytes of a block. BF16 is multiplied two columns at a time, so two make its block, and a zero ends an odd row.
fn block_bytes(dtype: DType) -> usize {
    if dtype == DType::BF16 { 4 } else { dtype.block_bytes() }
}

/// The offset and size of each field of a block.
fn fields(dtype: DType) -> impl Iterator<Item = (usize, usize)> + Clone {
    use DType::*;
    let (head, tail): (&[usize], &[usize]) = match dtype {
        F32 | BF16 | IQ1_M | NVFP4 => (&[], &[]),
        MXFP4 => (&[1], &[]),
        F16 | Q4_0 | Q5_0 | Q8_0 | IQ4_NL | IQ1_S | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => (&[2], &[]),
        Q1_0 | Q2_0 => (&[2], &[]),
        Q4_1 | Q5_1 | Q4_K | Q5_K | IQ4_XS => (&[2, 2], &[]),
        Q3_K | Q6_K | TQ1_0 | TQ2_0 => (&[], &[2]),
        Q2_K => (&[], &[2, 2]),
    };
    let dwords = (block_bytes(dtype) - head.iter().chain(tail).sum::<usize>()) / 4;
    let sizes = head.iter().copied().chain(std::iter::repeat_n(4, dwords)).chain(tail.iter().copied());
    sizes.scan(0, |at, size| Some((std::mem::replace(at, *at + size), size)))
}

/// Where a weight lies in a [`Pack`].
#[derive(Clone, Copy)]
pub struct Packed {
    pub dtype: DType,
    pub rows: usize,
    /// Panels in each expert's matrix. Rows of zeros fill the last.
    pub panels: usize,
    strip_bytes: usize,
    start: usize,
}

impl Packed {
    /// Within a quarter.
    fn offset(&self, expert: usize, panel: usize) -> usize {
        self.start + (expert * self.panels + panel) * self.strip_bytes
    }
}

#[derive(Clone, Copy)]
pub struct Panel<'a> {
    /// From the start of the first strip to the end of the last.
    pub bytes: &'a [u8],
    /// From one strip to the next.
    pub spacing: usize,
    pub strip_bytes: usize,
}

/// Weights that were packed together, in one piece of memory.
pub struct Pack {
    memory: MmapMut,
    pub lanes: usize,
    /// The size of a quarter.
    spacing: usize,
    /// Each with its source, whose id stays its own for as long as it is held here.
    contents: HashMap<WeightId, (Packed, Weight)>,
}

impl Pack {
    pub fn new(weights: &[&Weight], lanes: usize, team: &Team) -> Result<Self> {
        let (mut contents, mut copies, mut end) = (HashMap::new(), Vec::new(), 0);
        for &weight in weights {
            contents.entry(weight.id()).or_insert_with(|| {
                let &Weight { dtype, rows, cols, .. } = weight;
                let panels = rows.div_ceil(STRIPS * lanes);
                let strip_bytes = lanes * dtype.row_bytes(cols).next_multiple_of(block_bytes(dtype));
                let packed = Packed { dtype, rows, panels, strip_bytes, start: end };
                let run = COPY_BYTES.div_ceil(STRIPS * strip_bytes.max(1));
                for expert in 0..weight.matrices.len() {
                    copies
                        .extend((0..panels).step_by(run).map(|at| (weight, packed, expert, at..panels.min(at + run))));
                }
                end = packed.offset(weight.matrices.len(), 0).next_multiple_of(64);
                (packed, weight.clone())
            });
        }

        // A quarter of a page more keeps the four streams in different sets of the L1 cache.
        let spacing = end.next_multiple_of(4096) + 1024;
        let mut memory = memory::reserve(STRIPS * spacing, "the weights")?;
        let interleave = match lanes {
            4 => interleave::<4>,
            8 => interleave::<8>,
            _ => interleave::<MAX_LANES>,
        };
        let all = Shared::new(&mut memory);
        team.run(copies.len(), &|task, _| {
            let (weight, packed, expert, ref panels) = copies[task];
            let (row_bytes, fields) = (weight.dtype.row_bytes(weight.cols), fields(weight.dtype).collect::<Vec<_>>());
            let rows = panels.start * STRIPS * lanes..weight.rows.min(panels.end * STRIPS * lanes);
            let source = weight.matrices[expert].slice(rows.start * row_bytes..rows.end * row_bytes);
            for (strip, rows) in source.chunks(lanes * row_bytes).enumerate() {
                let start = strip % STRIPS * spacing + packed.offset(expert, panels.start + strip / STRIPS);
                // SAFETY: each panel is in one task.
                let to = unsafe { all.write(start, packed.strip_bytes) };
                interleave(rows, row_bytes, block_bytes(weight.dtype), &fields, to);
            }
            source.release();
        });
        Ok(Self { memory, lanes, spacing, contents })
    }

    pub fn find(&self, weight: &Weight) -> Option<Packed> {
        self.contents.get(&weight.id()).map(|(packed, _)| *packed)
    }

    pub fn panel(&self, packed: &Packed, expert: usize, panel: usize) -> Panel<'_> {
        let (spacing, strip_bytes) = (self.spacing, packed.strip_bytes);
        let bytes = &self.memory[packed.offset(expert, panel)..][..(STRIPS - 1) * spacing + strip_bytes];
        Panel { bytes, spacing, strip_bytes }
    }

    /// Recovers a row as the file holds it.
    pub fn row(&self, packed: &Packed, row: usize, out: &mut [u8]) {
        let Self { lanes, spacing, .. } = *self;
        let bytes = block_bytes(packed.dtype);
        let strip = &self.panel(packed, 0, row / lanes / STRIPS).bytes[row / lanes % STRIPS * spacing..];
        let fields = fields(packed.dtype);
        for (out, block) in out.chunks_mut(bytes).zip(strip.chunks(lanes * bytes)) {
            for (at, size) in fields.clone() {
                let kept = size.min(out.len() - at);
                out[at..at + kept].copy_from_slice(&block[at * lanes + row % lanes * size..][..kept]);
            }
        }
    }
}

/// Fills a strip from its rows. Zeros stand in for any rows or columns that are lacking.
fn interleave<const LANES: usize>(
    rows: &[u8],
    row_bytes: usize,
    block: usize,
    fields: &[(usize, usize)],
    to: &mut [u8],
) {
    #[inline(always)]
    fn field<const LANES: usize, const SIZE: usize>(from: &[u8], stride: usize, to: &mut [u8]) {
        assert!(from.len() >= (LANES - 1) * stride + SIZE);
        for (row, to) in to[..LANES * SIZE].as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
            // SAFETY: the last row's field was just checked.
            *to = unsafe { from.as_ptr().add(row * stride).cast::<[u8; SIZE]>().read() };
        }
    }
    let (stride, mut rows) = (to.len() / LANES, Cow::Borrowed(rows));
    if rows.len() < to.len() {
        let mut padded = vec![0; to.len()];
        for (padded, row) in padded.chunks_mut(stride).zip(rows.chunks(row_bytes)) {
            padded[..row_bytes].copy_from_slice(row);
        }
        rows = Cow::Owned(padded);
    }
    let (rows, next) = (&*rows, rows.as_ptr_range().end);
    for (start, to) in (0..stride).step_by(block).zip(to.chunks_exact_mut(LANES * block)) {
        for &(at, size) in fields {
            prefetch::<2>(next.wrapping_add((start + at) * LANES));
            let (from, to) = (&rows[start + at..], &mut to[at * LANES..]);
            match size {
                4 => field::<LANES, 4>(from, stride, to),
                2 => field::<LANES, 2>(from, stride, to),
                _ => field::<LANES, 1>(from, stride, to),
            }
        }
    }
}
