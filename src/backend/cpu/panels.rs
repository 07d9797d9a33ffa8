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
use super::simd::{FAR_AHEAD, MAX_LANES, STRIPS, prefetch};
use super::team::Team;
use super::transpose::transpose;
use crate::error::Result;
use crate::program::{Weight, WeightId};
use crate::quant::DType;

/// About how many bytes are copied before their pages of the file are dropped.
const COPY_BYTES: usize = 1 << 20;

/// The bytes of a block. BF16 is multiplied two columns at a time, so two make its block, and a zero ends an odd row.
fn block_bytes(dtype: DType) -> usize {
    if dtype == DType::BF16 { 4 } else { dtype.block_bytes() }
}

/// The sizes of the fields of a block that come before and after those of four bytes.
fn short_fields(dtype: DType) -> (&'static [usize], &'static [usize]) {
    use DType::*;
    match dtype {
        F32 | BF16 | IQ1_M | NVFP4 => (&[], &[]),
        MXFP4 => (&[1], &[]),
        F16 | Q4_0 | Q5_0 | Q8_0 | IQ4_NL | IQ1_S | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => (&[2], &[]),
        Q1_0 | Q2_0 => (&[2], &[]),
        Q4_1 | Q5_1 | Q4_K | Q5_K | IQ4_XS => (&[2, 2], &[]),
        Q3_K | Q6_K | TQ1_0 | TQ2_0 => (&[], &[2]),
        Q2_K => (&[], &[2, 2]),
    }
}

/// The offset and size of each field of a block.
fn fields(dtype: DType) -> impl Iterator<Item = (usize, usize)> + Clone {
    let (head, tail) = short_fields(dtype);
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
    /// Its shape, as if it were the first of a pack.
    pub fn new(weight: &Weight, lanes: usize) -> Self {
        let &Weight { dtype, rows, cols, .. } = weight;
        let strip_bytes = lanes * dtype.row_bytes(cols).next_multiple_of(block_bytes(dtype));
        Self { dtype, rows, panels: rows.div_ceil(STRIPS * lanes), strip_bytes, start: 0 }
    }

    pub fn panel_bytes(&self) -> usize {
        STRIPS * self.strip_bytes
    }

    /// Makes one panel, in `room`, of a weight that stays in its file.
    pub fn gather<'a>(
        &self,
        weight: &Weight,
        expert: usize,
        panel: usize,
        lanes: usize,
        room: &'a mut [u8],
    ) -> Panel<'a> {
        let strip_bytes = self.strip_bytes;
        let source_bytes = lanes * weight.dtype.row_bytes(weight.cols);
        let source = &weight.matrices[expert][panel * STRIPS * source_bytes..];
        let mut strips = source.chunks(source_bytes);
        let room = &mut room[..self.panel_bytes()];
        for to in room.chunks_exact_mut(strip_bytes) {
            interleave(weight, lanes, strips.next().unwrap_or_default(), to);
        }
        // The kernel's requests start a block into each strip.
        let next = source.as_ptr().wrapping_add(STRIPS * source_bytes).wrapping_sub(lanes * block_bytes(self.dtype));
        Panel { bytes: room, spacing: strip_bytes, strip_bytes, ahead: next }
    }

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
    /// What is read later, and is requested at the pace at which `bytes` is read.
    pub ahead: *const u8,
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
        let mut contents = HashMap::new();
        let mut copies = Vec::new();
        let mut end = 0;
        for &weight in weights {
            contents.entry(weight.id()).or_insert_with(|| {
                let packed = Packed { start: end, ..Packed::new(weight, lanes) };
                let Packed { panels, strip_bytes, .. } = packed;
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
        let all = Shared::new(&mut memory);
        team.run(copies.len(), &|task, _| {
            let (weight, packed, expert, ref panels) = copies[task];
            let row_bytes = weight.dtype.row_bytes(weight.cols);
            let rows = panels.start * STRIPS * lanes..weight.rows.min(panels.end * STRIPS * lanes);
            let source = weight.matrices[expert].slice(rows.start * row_bytes..rows.end * row_bytes);
            for (strip, rows) in source.chunks(lanes * row_bytes).enumerate() {
                let start = strip % STRIPS * spacing + packed.offset(expert, panels.start + strip / STRIPS);
                // SAFETY: each panel is in one task.
                let to = unsafe { all.write(start, packed.strip_bytes) };
                interleave(weight, lanes, rows, to);
            }
            source.release();
        });
        Ok(Self { memory, lanes, spacing, contents })
    }

    /// Keeps it from being swapped out, or says why not.
    pub fn lock(&self) {
        #[cfg(unix)]
        let outcome = self.memory.lock();
        #[cfg(not(unix))]
        let outcome: std::io::Result<()> = Err(std::io::ErrorKind::Unsupported.into());
        if let Err(cause) = outcome {
            tracing::warn!("cannot lock {} MiB of weights in RAM ({cause}): raise ulimit -l", self.memory.len() >> 20);
        }
    }

    pub fn find(&self, weight: &Weight) -> Option<Packed> {
        self.contents.get(&weight.id()).map(|(packed, _)| *packed)
    }

    pub fn panel(&self, packed: &Packed, expert: usize, panel: usize) -> Panel<'_> {
        let spacing = self.spacing;
        let strip_bytes = packed.strip_bytes;
        let bytes = &self.memory[packed.offset(expert, panel)..][..(STRIPS - 1) * spacing + strip_bytes];
        Panel { bytes, spacing, strip_bytes, ahead: bytes.as_ptr().wrapping_add(FAR_AHEAD) }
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
fn interleave(weight: &Weight, lanes: usize, rows: &[u8], to: &mut [u8]) {
    let mut rows = Cow::Borrowed(rows);
    if rows.len() < to.len() {
        let row_bytes = weight.dtype.row_bytes(weight.cols);
        let mut padded = vec![0; to.len()];
        for (padded, row) in padded.chunks_mut(to.len() / lanes).zip(rows.chunks(row_bytes)) {
            padded[..row_bytes].copy_from_slice(row);
        }
        rows = Cow::Owned(padded);
    }
    match lanes {
        4 => interleave_whole::<4>(weight.dtype, &rows, to),
        8 => interleave_whole::<8>(weight.dtype, &rows, to),
        _ => interleave_whole::<MAX_LANES>(weight.dtype, &rows, to),
    }
}

fn interleave_whole<const LANES: usize>(dtype: DType, rows: &[u8], to: &mut [u8]) {
    let stride = to.len() / LANES;
    let (head, tail) = short_fields(dtype);
    // Without short fields, the blocks of a row are one run.
    let block = if head.is_empty() && tail.is_empty() { stride } else { block_bytes(dtype) };
    let run = head.iter().sum::<usize>()..block - tail.iter().sum::<usize>();
    let next = rows.as_ptr_range().end;
    for (start, to) in (0..stride).step_by(block).zip(to.chunks_exact_mut(LANES * block)) {
        let from = &rows[start..][..(LANES - 1) * stride + block];
        for (mut at, sizes) in [(0, head), (run.end, tail)] {
            for &size in sizes {
                match size {
                    2 => copy_field::<LANES, 2>(&from[at..], stride, &mut to[at * LANES..]),
                    _ => copy_field::<LANES, 1>(&from[at..], stride, &mut to[at * LANES..]),
                }
                at += size;
            }
        }
        if run.len() < 16 {
            for at in run.clone().step_by(4) {
                copy_field::<LANES, 4>(&from[at..], stride, &mut to[at * LANES..]);
            }
            continue;
        }
        let mut at = run.start;
        while at < run.end {
            for line in 0..LANES / 4 {
                prefetch::<2>(next.wrapping_add((start + at) * LANES + 64 * line));
            }
            // The last four fields may overlap those before them.
            at = at.min(run.end - 16);
            // SAFETY: these 16 bytes lie in the block, of which `from` has one in each row, and `to` as many.
            unsafe { copy_four_fields::<LANES>(from.as_ptr().add(at), stride, to.as_mut_ptr().add(at * LANES)) };
            at += 16;
        }
    }
}

#[inline(always)]
fn copy_field<const LANES: usize, const SIZE: usize>(from: &[u8], stride: usize, to: &mut [u8]) {
    assert!(from.len() >= (LANES - 1) * stride + SIZE);
    for (row, to) in to[..LANES * SIZE].as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
        // SAFETY: the last row's field was just checked.
        *to = unsafe { from.as_ptr().add(row * stride).cast::<[u8; SIZE]>().read() };
    }
}

/// # Safety
/// `from` must have 16 bytes in each of `LANES` rows that are `stride` apart, and `to` room for them all.
#[inline(always)]
unsafe fn copy_four_fields<const LANES: usize>(from: *const u8, stride: usize, to: *mut u8) {
    for first in (0..LANES / 4).map(|quarter| 4 * quarter) {
        // SAFETY: passed on to the caller.
        unsafe {
            let read = |row: usize| from.add((first + row) * stride).cast::<[u8; 16]>().read();
            let fields = transpose([read(0), read(1), read(2), read(3)]);
            for field in 0..4 {
                to.add(4 * (field * LANES + first)).cast::<[u8; 16]>().write(fields[field]);
            }
        }
    }
}
