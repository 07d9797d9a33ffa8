//! Causal attention over paged keys and values, with a running softmax.
//!
//! A task takes one KV head and a few rows, so that all their query heads share each read of K and V. Cells are cut
//! into segments at fixed positions. Each segment is walked from an empty state, a few pages at a time, and the states
//! are merged from first to last. A span of few rows gives too few tasks, so each of its segments is a task, and a second
//! round merges them. The arithmetic is the same both ways, and cells that a row does not see add exact zeros, so a
//! row's bits do not depend on its span. Decoding is bound by memory, prefill by the multipliers.
//!
//! In sparse attention a task has one row, and its cells are places in the list of what that row reads.

mod sparse;

use std::ops::Range;

use half::f16;

use super::cells::{Scorer, decode_keys, decode_latents, decode_values};
use super::gemm::Gemm;
use super::memory::{Input, Output, Scratch, Shared};
use super::pools::{KEYS, Layer, Pools, VALUES};
use super::simd::{MAX_LANES, Simd, prefetch};
use super::{Context, math};
use crate::program::{Attend, Group, PAGE_CELLS, Span};
use crate::quant::DType;

/// Query heads in a task, over all its rows.
const QUERIES: usize = 48;
/// Cells scored between updates of the softmax.
const STRIDE: usize = 4 * PAGE_CELLS;
/// Spans up to this long are split by cells.
const SPLIT_ROWS: usize = 8;
/// Cells in the shortest segment.
const SEGMENT: usize = 2 * STRIDE;
/// Far into a context segments grow, so that each doubling of it adds only so many.
const SEGMENTS_PER_DOUBLING: usize = 8;

#[derive(Clone)]
struct Task {
    span: usize,
    kv_head: usize,
    rows: Range<usize>,
    cells: Range<usize>,
    /// Where in [`Tasks::partials`] the result goes, if other tasks have other cells of these rows.
    partial: Option<usize>,
}

#[derive(Default)]
pub struct Tasks {
    tasks: Vec<Task>,
    /// The runs of tasks to merge.
    merges: Vec<Range<usize>>,
    partials: Scratch,
}

/// A task's scaled queries, and room for its scores and for a decoded page.
struct Workspace<'a> {
    q: &'a [f32],
    scores: &'a mut [f32],
    decoded: &'a mut [f32],
    /// A latent page as it is stored, or what sparse attention transposes.
    by_dimension: &'a mut [f32],
}

struct Attention<'a, S> {
    s: S,
    op: &'a Attend,
    layer: Layer<'a>,
    compressed: Option<Layer<'a>>,
    chosen: Option<Input<'a>>,
    spans: &'a [Span],
    q: Input<'a>,
    gate: Option<(Input<'a>, usize)>,
    out: Output<'a>,
    head_dim: usize,
    /// Query heads for each KV head.
    ratio: usize,
    /// Floats in a query's running state: the weighted sum of values, then the greatest score and the sum of weights.
    state_len: usize,
}

pub fn run<S: Simd>(cx: Context<S>, op: &Attend, pools: &mut Pools, work: &mut Tasks, out: Output) {
    let (layer, compressed) = pools.layers(op.layer, op.sparse.and_then(|sparse| sparse.compressed));
    let chosen = op.sparse.and_then(|sparse| sparse.chosen).map(|view| cx.input(view));
    let head_dim = layer.shape.head_dim;
    let ratio = op.heads / layer.shape.kv_heads;
    let q = cx.input(op.q);
    let gate = op.gate.map(|(view, stride)| (cx.input(view), stride));
    let spans = &cx.step.spans[..];
    let state_len = head_dim + MAX_LANES;
    let attention =
        Attention { s: cx.s, op, layer, compressed, chosen, spans, q, gate, out, head_dim, ratio, state_len };
    let floats = attention.plan(work);
    let Tasks { tasks, merges, partials } = work;
    let partials = Shared::new(partials.items::<f32>(floats));
    cx.each(
        tasks.len(),
        #[inline(always)]
        |task, scratch| {
            let task = &tasks[task];
            let states = attention.fold(task, scratch);
            match task.partial {
                // SAFETY: the plan gives each task its own room.
                Some(at) => unsafe { partials.write(at, states.len()) }.copy_from_slice(states),
                None => attention.finish(task, states),
            }
        },
    );
    cx.each_light(
        merges.len(),
        floats / merges.len().max(1) / 4,
        #[inline(always)]
        |merge, _| {
            let tasks = &tasks[merges[merge].clone()];
            let len = tasks[0].rows.len() * ratio * state_len;
            // SAFETY: the results of one merge's tasks are consecutive, and in no other merge.
            let all = unsafe { partials.write(tasks[0].partial.unwrap_or_default(), tasks.len() * len) };
            let (states, others) = all.split_at_mut(len);
            for others in others.chunks_exact(len) {
                attention.merge(states, others);
            }
            attention.finish(&tasks[0], states);
        },
    );
}

impl<S: Simd> Attention<'_, S> {
    /// Lists the tasks and returns the size of their partial results. The thread count has no part in it.
    fn plan(&self, Tasks { tasks, merges, .. }: &mut Tasks) -> usize {
        tasks.clear();
        merges.clear();
        let tile = if self.op.sparse.is_some() { 1 } else { (QUERIES / self.ratio).max(1) };
        let mut floats = 0;
        for (index, span) in self.spans.iter().enumerate() {
            for kv_head in 0..self.layer.shape.kv_heads {
                for (row, cell) in span.cells().step_by(tile) {
                    let rows = row..span.rows.end.min(row + tile);
                    let cells = match self.op.sparse {
                        Some(sparse) => 0..sparse.reads(self.layer.group, cell),
                        None => self.layer.group.first_visible(cell)..self.op.visible_end(span, cell + rows.len() - 1),
                    };
                    let task = Task { span: index, kv_head, rows, cells: cells.clone(), partial: None };
                    if span.rows.len() > SPLIT_ROWS || self.segments(cells.clone()).nth(1).is_none() {
                        tasks.push(task);
                        continue;
                    }
                    let first = tasks.len();
                    for cells in self.segments(cells) {
                        tasks.push(Task { cells, partial: Some(floats), ..task.clone() });
                        floats += task.rows.len() * self.ratio * self.state_len;
                    }
                    merges.push(first..tasks.len());
                }
            }
        }
        floats
    }

    /// The parts of some cells that lie in each segment. A window's segments never grow.
    fn segments(&self, mut cells: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let grows = self.layer.group == Group::Full;
        std::iter::from_fn(move || {
            let grown = (cells.start + 1).next_power_of_two() / (2 * SEGMENTS_PER_DOUBLING);
            let size = if grows { grown.max(SEGMENT) } else { SEGMENT };
            let segment = cells.start..cells.end.min((cells.start + 1).next_multiple_of(size));
            cells.start = segment.end;
            Some(segment).filter(|segment| !segment.is_empty())
        })
    }

    /// The state of each of a task's queries after its cells.
    #[inline(always)]
    fn fold<'s>(&self, task: &Task, scratch: &'s mut Scratch) -> &'s mut [f32] {
        let Self { s, head_dim, ratio, state_len, layer, .. } = *self;
        let queries = task.rows.len() * ratio;
        let page_floats = PAGE_CELLS * head_dim;
        let transposed_floats = match self.op.sparse {
            Some(_) => Scorer::floats(queries, head_dim),
            None => usize::from(layer.shape.latent) * page_floats,
        };
        let [states, later, q, scores, decoded, by_dimension] = scratch.floats([
            queries * state_len,
            queries * state_len,
            queries * head_dim,
            queries * STRIDE,
            page_floats,
            transposed_floats,
        ]);
        for (row, q) in task.rows.clone().zip(q.chunks_exact_mut(ratio * head_dim)) {
            let heads = &self.q.row(row)[task.kv_head * ratio * head_dim..];
            update!(s, q, |i, _| s.load(&heads[i..]) * s.splat(self.op.scale));
        }
        let mut work = Workspace { q, scores, decoded, by_dimension };
        for (index, cells) in self.segments(task.cells.clone()).enumerate() {
            let fresh = if index == 0 { &mut *states } else { &mut *later };
            fresh.fill(0.0);
            for state in fresh.chunks_exact_mut(state_len) {
                state[head_dim] = f32::MIN;
            }
            match &self.op.sparse {
                Some(sparse) => self.walk_listed(sparse, task, cells, &mut work, fresh),
                None => self.walk(task, cells, &mut work, fresh),
            }
            if index > 0 {
                self.merge(states, later);
            }
        }
        states
    }

    /// Takes empty `states` through some cells of one segment.
    #[inline(always)]
    fn walk(&self, task: &Task, cells: Range<usize>, work: &mut Workspace, states: &mut [f32]) {
        let Self { s, head_dim, ratio, state_len, layer, .. } = *self;
        let Workspace { q, scores, decoded, by_dimension } = work;
        let span = &self.spans[task.span];
        let queries = task.rows.len() * ratio;

        // SAFETY: nothing writes the cache during this op.
        let page = |half: usize, cell: usize| unsafe {
            layer.head(span, half, task.kv_head, cell).read(0, layer.head_bytes[half])
        };
        for stride in (cells.start / STRIDE * STRIDE..cells.end).step_by(STRIDE) {
            let start = stride.max(cells.start / PAGE_CELLS * PAGE_CELLS);
            let end = cells.end.min(stride + STRIDE);
            // Pages lie far apart, so each needs an address translation, and those overlap only if begun together.
            for cell in (end..task.cells.end.min(end + STRIDE)).step_by(PAGE_CELLS) {
                for line in page(KEYS, cell).chunks(4096).chain(page(VALUES, cell).chunks(4096)) {
                    prefetch::<2>(line.as_ptr());
                }
            }
            for cell in (start..end).step_by(PAGE_CELLS) {
                let keys = page(KEYS, cell);
                let next = if cell + PAGE_CELLS < end { page(KEYS, cell + PAGE_CELLS) } else { page(VALUES, start) };
                let gemm = Gemm { next: Some(next.as_ptr()), ..Gemm::new(queries, head_dim, PAGE_CELLS) };
                let q = (*q, head_dim);
                let scores = (&mut scores[cell - start..], STRIDE);
                if layer.dtypes[KEYS] == DType::F16 {
                    gemm.run::<S, f16>(s, q, (bytemuck::cast_slice(keys), PAGE_CELLS), scores);
                } else {
                    decode_keys(s, layer.dtypes[KEYS], keys, next, decoded);
                    Gemm { next: None, ..gemm }.run(s, q, (decoded, PAGE_CELLS), scores);
                }
            }
            for (query, (scores, state)) in
                scores.chunks_exact_mut(STRIDE).zip(states.chunks_exact_mut(state_len)).enumerate()
            {
                let cell = span.start + task.rows.start + query / ratio - span.rows.start;
                let [from, to] = [layer.group.first_visible(cell), self.op.visible_end(span, cell)];
                let visible = from.clamp(start, end) - start..to.clamp(start, end) - start;
                self.weigh(&mut scores[..(end - start).next_multiple_of(MAX_LANES)], visible, state);
            }
            for cell in (start..end).step_by(PAGE_CELLS) {
                // Cells outside the task's may hold NaN, which a weight of zero would not hide.
                let used = task.cells.start.saturating_sub(cell)..PAGE_CELLS.min(end - cell);
                let values = page(VALUES, cell);
                let after = cell + PAGE_CELLS;
                let next =
                    if after < task.cells.end { page(if after < end { VALUES } else { KEYS }, after) } else { values };
                let gemm = Gemm { adds: true, next: Some(next.as_ptr()), ..Gemm::new(queries, used.len(), head_dim) };
                let weights = (&scores[cell - start + used.start..], STRIDE);
                let sums = (&mut *states, state_len);
                if layer.dtypes[VALUES] == DType::F16 && !layer.shape.latent {
                    gemm.run::<S, f16>(
                        s,
                        weights,
                        (&bytemuck::cast_slice(values)[used.start * head_dim..], head_dim),
                        sums,
                    );
                } else {
                    if layer.shape.latent {
                        decode_latents(s, layer.dtypes[KEYS], values, by_dimension, decoded);
                    } else {
                        decode_values(s, layer.dtypes[VALUES], values, next, decoded);
                    }
                    Gemm { next: None, ..gemm }.run(s, weights, (&decoded[used.start * head_dim..], head_dim), sums);
                }
            }
        }
    }

    /// Turns scores into weights, zero outside `visible`, and brings `state` to their scale.
    #[inline(always)]
    fn weigh(&self, scores: &mut [f32], visible: Range<usize>, state: &mut [f32]) {
        let s = self.s;
        let (sums, stats) = state.split_at_mut(self.head_dim);
        if let Some(cap) = self.op.soft_cap {
            update!(s, scores, |_, score| math::soft_cap(s, score, cap));
        }
        if visible.len() < scores.len() {
            scores[..visible.start].fill(f32::NEG_INFINITY);
            scores[visible.end..].fill(f32::NEG_INFINITY);
        }
        let mut max = s.splat(stats[0]);
        for scores in scores.chunks_exact(S::LANES) {
            max = s.max(max, s.load(scores));
        }
        let max = s.max_lane(max);
        let total = total!(s, scores.len(), |i, sum| {
            let weights = math::exp(s, s.load(&scores[i..]) - s.splat(max));
            s.store(&mut scores[i..], weights);
            sum + weights
        });
        if max > stats[0] {
            let shrink = math::exp(s, s.splat(stats[0] - max));
            update!(s, sums, |_, sum| sum * shrink);
            (stats[0], stats[1]) = (max, stats[1] * s.max_lane(shrink));
        }
        stats[1] += total;
    }

    #[inline(always)]
    fn merge(&self, states: &mut [f32], others: &[f32]) {
        let Self { s, head_dim, state_len, .. } = *self;
        for (state, other) in states.chunks_exact_mut(state_len).zip(others.chunks_exact(state_len)) {
            let (sums, stats) = state.split_at_mut(head_dim);
            let max = stats[0].max(other[head_dim]);
            let own = (stats[0] - max).exp();
            let theirs = (other[head_dim] - max).exp();
            update!(s, sums, |i, sum| s.fma(sum, s.splat(own), s.load(&other[i..]) * s.splat(theirs)));
            stats[0] = max;
            stats[1] = stats[1] * own + other[head_dim + 1] * theirs;
        }
    }

    /// Writes the output of a task's queries from their final states.
    #[inline(always)]
    fn finish(&self, task: &Task, states: &[f32]) {
        let Self { s, head_dim, ratio, .. } = *self;
        for (query, state) in states.chunks_exact(self.state_len).enumerate() {
            let row = task.rows.start + query / ratio;
            let head = task.kv_head * ratio + query % ratio;
            let sink = self.op.sinks.as_ref().map_or(0.0, |sinks| (sinks[head] - state[head_dim]).exp());
            let scale = s.splat((state[head_dim + 1] + sink).recip());
            // SAFETY: one task or merge has this row and head.
            let out = unsafe { self.out.part(row, head * head_dim, head_dim) };
            update!(s, out, |i, _| s.load(&state[i..]) * scale);
            if let Some((gate, stride)) = self.gate {
                update!(s, out, |i, y| math::gated(s, y, s.load(&gate.row(row)[head * stride + i..])));
            }
        }
    }
}
