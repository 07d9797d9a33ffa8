//! Attention over the cells that a row lists. A page's worth of them at a time is decoded into one run.

use std::ops::Range;

use super::{Attention, STRIDE, Task, Workspace};
use crate::backend::cpu::cells::{Scorer, decode_values};
use crate::backend::cpu::gemm::Gemm;
use crate::backend::cpu::pools::{KEYS, VALUES};
use crate::backend::cpu::simd::{MAX_LANES, Simd};
use crate::program::{PAGE_CELLS, Sparse};
use crate::quant::DType;

/// A cell's key and value as they are stored.
type Stored<'a> = [(DType, &'a [u8]); 2];

/// Decodes one half of the first page's worth of `cells`, and requests that of the following ones from memory.
#[inline(always)]
fn gather<'d, S: Simd>(s: S, cells: &[Stored], half: usize, decoded: &'d mut [f32]) -> &'d [f32] {
    let head_dim = decoded.len() / PAGE_CELLS;
    for (index, (cell, out)) in cells.iter().zip(decoded.chunks_exact_mut(head_dim)).enumerate() {
        let (dtype, bytes) = cell[half];
        let (_, next) = cells.get(index + PAGE_CELLS).map_or(cells[index][VALUES], |later| later[half]);
        decode_values(s, dtype, bytes, next, out);
    }
    &decoded[..cells.len().min(PAGE_CELLS) * head_dim]
}

impl<'a, S: Simd> Attention<'a, S> {
    /// What the task's row reads in one place of its list.
    #[inline(always)]
    fn listed(&self, sparse: &Sparse, task: &Task, place: usize) -> Stored<'a> {
        let span = &self.spans[task.span];
        let own = span.start + task.rows.start - span.rows.start;
        let list = self.chosen.map(|chosen| chosen.row(task.rows.start));
        let first_cell = |place: usize| sparse.listed(list, place, own) * sparse.block;
        let (layer, head, cell) = match (place.checked_sub(sparse.blocks(own) * sparse.per_block()), &self.compressed) {
            (Some(near), _) => (&self.layer, task.kv_head, sparse.nearest(self.layer.group, own).start + near),
            (None, Some(compressed)) => (compressed, 0, first_cell(place) + sparse.block - 1),
            (None, None) => (&self.layer, task.kv_head, first_cell(place / sparse.block) + place % sparse.block),
        };
        // SAFETY: nothing writes the cache during this op.
        each!(half in [0 1] => (layer.dtypes[half], unsafe { layer.read(span, half, head, cell) }))
    }

    /// Takes empty `states` through some places of one segment.
    #[inline(always)]
    pub(super) fn walk_listed(
        &self,
        sparse: &Sparse,
        task: &Task,
        places: Range<usize>,
        work: &mut Workspace,
        states: &mut [f32],
    ) {
        let Self { s, head_dim, ratio, state_len, .. } = *self;
        let Workspace { q, scores, decoded, by_dimension } = work;
        let mut scorer = Scorer::new(q.chunks_exact(head_dim), head_dim, by_dimension);
        let mut cells: [Stored; STRIDE] = [[(DType::F16, &[]); 2]; STRIDE];
        for start in places.clone().step_by(STRIDE) {
            let count = STRIDE.min(places.end - start);
            for (index, cell) in cells[..count].iter_mut().enumerate() {
                *cell = self.listed(sparse, task, start + index);
            }
            for first in (0..count).step_by(PAGE_CELLS) {
                let keys = gather(s, &cells[first..count], KEYS, decoded);
                for (index, by_query) in scorer.score(s, keys).enumerate() {
                    for (scores, &score) in scores.chunks_exact_mut(STRIDE).zip(by_query) {
                        scores[first + index] = score;
                    }
                }
            }
            for (scores, state) in scores.chunks_exact_mut(STRIDE).zip(states.chunks_exact_mut(state_len)) {
                self.weigh(&mut scores[..count.next_multiple_of(MAX_LANES)], 0..count, state);
            }
            for first in (0..count).step_by(PAGE_CELLS) {
                let values = gather(s, &cells[first..count], VALUES, decoded);
                let gemm = Gemm { adds: true, ..Gemm::new(ratio, values.len() / head_dim, head_dim) };
                gemm.run(s, (&scores[first..], STRIDE), (values, head_dim), (&mut *states, state_len));
            }
        }
    }
}
