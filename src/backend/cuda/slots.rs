//! Sends experts to the slots of an expert cache, on a stream of their own and from pinned memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::driver::{Event, Pinned, Stream};
use super::repack::{Format, GROUP_ROWS};
use super::resources::{Queue, Resources};
use super::stack::{self, Stack};
use crate::backend::expert_cache::{Bus, CacheLayout, Transfer};
use crate::error::Result;
use crate::program::{Experts, Linear};

/// Experts that have no pinned copy are packed into two buffers of about this size, by turns.
const STAGING_BYTES: usize = 32 << 20;
/// The compute stream is made to follow a batch before so many later ones have been sent.
const MOST_UNFOLLOWED: usize = 256;

/// One of the arrays on the card in which each slot has a run.
struct Piece {
    address: u64,
    /// Where the run lies in an expert's image, in words.
    words: Range<usize>,
}

struct Staging {
    memory: Pinned,
    /// The end of the last copy from it.
    is_read: Option<Event>,
}

pub struct SlotBus {
    queue: Arc<Queue>,
    /// It is dropped, and so waited for, before the memory that it reads.
    stream: Stream,
    /// For each pool.
    pieces: Vec<Vec<Piece>>,
    /// For each of the first layers, the images of all its experts.
    images: Vec<Pinned>,
    staging: VecDeque<Staging>,
    staging_words: usize,
    batches: u64,
    /// The ends of the last batches, which the compute stream has yet to follow.
    unfollowed: VecDeque<Event>,
}

/// Calls `each` with an op's matrices, as `Lowering::experts` stacks them.
fn each_stack(op: &Experts, mut each: impl FnMut(Stack)) {
    let parts = op.stacks();
    let paired = op.gate().is_some_and(|gate| Stack::pairs(gate, &op.up));
    let (together, apart) = parts.split_at(if paired { 2 } else { 0 });
    if paired {
        each(Stack { parts: together, paired });
    }
    for parts in apart.chunks(1) {
        each(Stack { parts, paired: false });
    }
}

/// The words of one expert's slabs, headers, scales and bias.
fn piece_words(stack: Stack) -> [usize; 4] {
    let (slab_bytes, header_bytes) = Format::of(stack.dtype()).group_bytes(stack.parts[0].weight.cols);
    let by_row = |has: fn(&&Linear) -> bool| if stack.parts.iter().any(has) { GROUP_ROWS } else { 0 };
    let scales = by_row(|part| part.scales.is_some());
    let bias = by_row(|part| part.bias.is_some());
    [slab_bytes / 4, header_bytes / 4, scales, bias].map(|words| words * stack.groups())
}

/// Writes all that a slot holds of an expert, piece after piece.
fn pack_image(op: &Experts, expert: usize, mut image: &mut [u32]) {
    image.fill(0);
    each_stack(op, |stack| {
        let [slabs, headers, scales, bias] =
            piece_words(stack).map(|words| image.split_off_mut(..words).expect("an image has every piece"));
        let first = expert * stack.groups();
        stack::pack(
            stack,
            first..first + stack.groups(),
            bytemuck::cast_slice_mut(slabs),
            bytemuck::cast_slice_mut(headers),
        );
        let rows = stack.groups() * GROUP_ROWS;
        for (row, scale) in scales.iter_mut().enumerate() {
            *scale = stack.value(expert * rows + row, |part| &part.scales).unwrap_or(1.0).to_bits();
        }
        for (row, bias) in bias.iter_mut().enumerate() {
            *bias = stack.value(expert * rows + row, |part| &part.bias).unwrap_or(0.0).to_bits();
        }
    });
}

fn image_words(pieces: &[Piece]) -> usize {
    pieces.last().map_or(0, |piece| piece.words.end)
}

fn pieces_of(resources: &mut Resources, slots: &Experts) -> Result<Vec<Piece>> {
    let mut matrices = Vec::new();
    each_stack(slots, |stack| matrices.push((resources.matrix(stack), piece_words(stack))));
    let mut pieces = Vec::new();
    for (matrix, lengths) in matrices {
        let matrix = matrix?;
        let addresses = [matrix.slabs, matrix.headers, matrix.scales, matrix.bias];
        for (address, words) in addresses.into_iter().zip(lengths).filter(|&(_, words)| words > 0) {
            let start = image_words(&pieces);
            pieces.push(Piece { address, words: start..start + words });
        }
    }
    Ok(pieces)
}

impl SlotBus {
    /// Pins the images of as many of the first `pinned_layers` as the driver allows.
    pub fn new(resources: &mut Resources, layout: &CacheLayout, pinned_layers: usize) -> Result<Self> {
        let queue = resources.queue.clone();
        let pieces: Vec<_> =
            layout.pools.iter().map(|pool| pieces_of(resources, &pool.stacks)).collect::<Result<_>>()?;
        let mut images = Vec::new();
        for layer in layout.layers.iter().take(pinned_layers) {
            let words = image_words(&pieces[layer.pool]);
            let Ok(mut pinned) = Pinned::new(&queue.stream.context, layer.op.count() * words) else {
                tracing::warn!("the driver pins the experts of only {} layers of {pinned_layers}", images.len());
                break;
            };
            pinned
                .words()
                .par_chunks_mut(words)
                .enumerate()
                .for_each(|(expert, image)| pack_image(&layer.op, expert, image));
            for matrix in layer.op.stacks().into_iter().flat_map(|stack| &stack.weight.matrices) {
                matrix.release();
            }
            images.push(pinned);
        }
        let largest = pieces.iter().map(|pieces| image_words(pieces)).max().unwrap_or(0);
        let most_experts = layout.layers.iter().map(|layer| layer.op.count()).max().unwrap_or(0);
        let staging_words = (STAGING_BYTES / 4).clamp(largest, largest * most_experts);
        let mut staging = VecDeque::new();
        while images.len() < layout.layers.len() && staging.len() < 2 {
            staging.push_back(Staging { memory: Pinned::new(&queue.stream.context, staging_words)?, is_read: None });
        }
        let stream = Stream::new(&queue.stream.context)?;
        Ok(Self { queue, stream, pieces, images, staging, staging_words, batches: 0, unfollowed: VecDeque::new() })
    }

    pub fn pinned_layers(&self) -> usize {
        self.images.len()
    }

    /// # Safety
    /// `from` must be left alone until this bus's stream has made the copies.
    unsafe fn copy(&self, pool: usize, from: &Pinned, image: usize, slot: usize) -> Result<()> {
        let start = image * image_words(&self.pieces[pool]);
        for Piece { address, words } in &self.pieces[pool] {
            let to = address + 4 * (slot * words.len()) as u64;
            // SAFETY: passed on to the caller.
            unsafe { self.stream.upload_part_later(to, from, start + words.start..start + words.end) }?;
        }
        Ok(())
    }

    /// For as many of one layer's experts as a staging buffer holds.
    fn send_packed(&mut self, op: &Experts, pool: usize, transfers: &[Transfer]) -> Result<()> {
        self.staging.rotate_left(1);
        let Staging { memory, is_read } = &mut self.staging[0];
        if let Some(event) = is_read.take() {
            event.wait()?;
        }
        let images = memory.words().par_chunks_exact_mut(image_words(&self.pieces[pool]));
        images.zip(transfers).for_each(|(image, transfer)| pack_image(op, transfer.expert, image));
        for (image, transfer) in transfers.iter().enumerate() {
            // SAFETY: the buffer is written again only after the event below, or once the context has failed.
            unsafe { self.copy(pool, &self.staging[0].memory, image, transfer.slot) }?;
        }
        self.staging[0].is_read = Some(self.stream.mark()?);
        Ok(())
    }
}

impl Bus for SlotBus {
    fn send(&mut self, layout: &CacheLayout, transfers: &[Transfer]) -> Result<()> {
        if self.unfollowed.len() == MOST_UNFOLLOWED {
            self.follow(self.batches + 1 - MOST_UNFOLLOWED as u64)?;
        }
        for transfers in transfers.chunk_by(|a, b| a.layer == b.layer) {
            let layer = &layout.layers[transfers[0].layer];
            if let Some(images) = self.images.get(transfers[0].layer) {
                for transfer in transfers {
                    // SAFETY: the images are never written again.
                    unsafe { self.copy(layer.pool, images, transfer.expert, transfer.slot) }?;
                }
                continue;
            }
            for transfers in transfers.chunks(self.staging_words / image_words(&self.pieces[layer.pool])) {
                self.send_packed(&layer.op, layer.pool, transfers)?;
            }
        }
        self.unfollowed.push_back(self.stream.mark()?);
        self.batches += 1;
        Ok(())
    }

    fn follow(&mut self, batch: u64) -> Result<()> {
        let later = self.batches.saturating_sub(batch) as usize;
        let last = self.unfollowed.drain(..self.unfollowed.len().saturating_sub(later)).next_back();
        last.map_or(Ok(()), |event| self.queue.stream.follow(&event))
    }

    fn finish(&mut self) -> Result<()> {
        self.stream.wait()?;
        self.unfollowed.clear();
        Ok(())
    }
}
