//! The indexer. A task scores a run of blocks for as many rows of a span as fill the lanes with their heads, and then a
//! task for each row picks the best. A score is the same chain of multiply-adds in any task.

use std::ops::Range;

use super::Context;
use super::cells::{Scorer, decode_values};
use super::memory::{Output, Scratch, Shared};
use super::pools::{KEYS, Layer};
use super::simd::{MAX_LANES, Simd};
use crate::program::{KvLayer, PAGE_CELLS, SelectBlocks};

/// Blocks in a task.
const RUN: usize = 512;

pub fn run<S: Simd>(cx: Context<S>, op: &SelectBlocks, layer: Layer, room: &mut Scratch, out: Output) {
    let step = cx.step;
    let block = layer.shape.block;
    let most = step.spans.iter().map(|span| (span.start + span.rows.len()) / block).max().unwrap_or(0);
    let at_once = SelectBlocks::rows_at_once(most).min(cx.rows);
    for first in (0..cx.rows).step_by(at_once) {
        let rows = first..cx.rows.min(first + at_once);
        let scores = room.items(at_once * most);
        score(cx, op, layer, rows.clone(), Output { values: Shared::new(scores), width: most });
        cx.each_light(rows.len(), 4 * most, |index, scratch| {
            let complete = (step.locate(first + index).1 + 1) / block;
            // SAFETY: each row is in one task.
            pick(&scores[index * most..][..complete], scratch, unsafe { out.part(first + index, 0, op.count) });
        });
    }
}

/// Fills a row of `scores` for each of these rows that has a choice to make.
fn score<S: Simd>(cx: Context<S>, op: &SelectBlocks, layer: Layer, rows: Range<usize>, scores: Output) {
    let Context { s, step, .. } = cx;
    let KvLayer { head_dim, block, .. } = layer.shape;
    let q = cx.input(op.q);
    let weights = op.weights.map(|view| cx.input(view));
    let mut tasks = Vec::new();
    let mut row = rows.start;
    while row < rows.end {
        let (span, cell) = step.locate(row);
        let tile = row..rows.end.min(span.rows.end).min(row + (MAX_LANES / op.heads).max(1));
        let complete = (cell + tile.len()) / block;
        let firsts = (0..complete).step_by(RUN).filter(|_| complete > op.count);
        tasks.extend(firsts.map(|first| (span, tile.clone(), first..complete.min(first + RUN))));
        row = tile.end;
    }
    cx.each(
        tasks.len(),
        #[inline(always)]
        |task, scratch| {
            let (span, tile, blocks) = tasks[task].clone();
            let [room, decoded] =
                scratch.floats([Scorer::floats(tile.len() * op.heads, head_dim), PAGE_CELLS * head_dim]);
            let mut scorer =
                Scorer::new(tile.clone().flat_map(|row| q.row(row).chunks_exact(head_dim)), head_dim, room);
            // SAFETY: nothing writes the cache during this op.
            let entry = |index: usize| unsafe { layer.read(span, KEYS, 0, (index + 1) * block - 1) };
            for first in blocks.clone().step_by(PAGE_CELLS) {
                let keys = &mut decoded[..PAGE_CELLS.min(blocks.end - first) * head_dim];
                for (index, key) in (first..).zip(keys.chunks_exact_mut(head_dim)) {
                    let next = entry((index + PAGE_CELLS).min(blocks.end - 1));
                    decode_values(s, layer.dtypes[KEYS], entry(index), next, key);
                }
                for (index, products) in (first..).zip(scorer.score(s, keys)) {
                    for (row, products) in tile.clone().zip(products.chunks_exact(op.heads)) {
                        let sum = total!(s, op.heads, |i, sum| {
                            let weights = weights.map_or(s.splat(1.0), |weights| s.load_some(&weights.row(row)[i..]));
                            s.fma(s.max(s.splat(0.0), s.load_some(&products[i..])), weights, sum)
                        });
                        // SAFETY: one task has this row and block.
                        unsafe { scores.part(row - rows.start, index, 1)[0] = sum };
                    }
                }
            }
        },
    );
}

/// Lists the blocks with the best scores.
fn pick(scores: &[f32], scratch: &mut Scratch, out: &mut [f32]) {
    let order = scratch.items::<u32>(scores.len());
    for (index, place) in order.iter_mut().enumerate() {
        *place = index as u32;
    }
    let count = out.len().min(scores.len());
    if count < scores.len() {
        // Adding zero makes -0 and 0 a tie.
        let score = |index: &u32| scores[*index as usize] + 0.0;
        order.select_nth_unstable_by(count, |a, b| score(b).total_cmp(&score(a)).then(a.cmp(b)));
        order[..count].sort_unstable();
    }
    out.fill(-1.0);
    for (out, &index) in out.iter_mut().zip(&*order) {
        *out = index as f32;
    }
}
