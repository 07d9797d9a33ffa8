//! Attention: over paged keys and values, or within a span.

use super::elementwise::{sigmoid, soft_cap};
use super::rope_store::rotate;
use super::{Activations, Half, Pools, dot, norm};
use crate::program::{Attend, KvLayer, SelfAttend, Span, Sparse, Step, View};

/// A key and its value.
type Cell = [Vec<f32>; 2];

fn read(pools: &mut Pools, span: &Span, layer: usize, head: usize, cell: usize) -> Cell {
    [Half::K, Half::V].map(|half| pools.read(span, layer, half, head, cell))
}

pub fn run(op: &Attend, all: &Activations, span: &Span, pools: &mut Pools) -> Vec<Vec<f32>> {
    if let Some(sparse) = &op.sparse {
        return span.cells().map(|at| sparse_row(op, sparse, all, span, at, pools)).collect();
    }
    let KvLayer { group, kv_heads, .. } = pools.spec.layers[op.layer];
    let group = pools.spec.groups[group];
    let first = group.first_visible(span.start);
    let of_head = |head: usize| -> Vec<Cell> {
        (first..span.start + span.rows.len()).map(|cell| read(pools, span, op.layer, head, cell)).collect()
    };
    let cached: Vec<_> = (0..kv_heads).map(of_head).collect();

    let mut out = Vec::new();
    for (row, cell) in span.cells() {
        let visible = group.first_visible(cell) - first..op.visible_end(span, cell) - first;
        for head in 0..op.heads {
            out.push(mix(op, all, row, head, &cached[head / (op.heads / kv_heads)][visible.clone()]));
        }
    }
    out
}

fn sparse_row(
    op: &Attend,
    sparse: &Sparse,
    all: &Activations,
    span: &Span,
    (row, cell): (usize, usize),
    pools: &mut Pools,
) -> Vec<f32> {
    let KvLayer { group, kv_heads, .. } = pools.spec.layers[op.layer];
    let list = sparse.chosen.map(|chosen| all.row(chosen, row));
    let ratio = op.heads / kv_heads;
    let mut out = Vec::new();
    for kv_head in 0..kv_heads {
        let mut cells = Vec::new();
        let mut own = Vec::new();
        for block in (0..sparse.blocks(cell)).map(|place| sparse.listed(list, place, cell)) {
            match sparse.compressed {
                Some(layer) => cells.push([(); 2].map(|()| pools.entry(span, layer, block))),
                None => own.extend(block * sparse.block..(block + 1) * sparse.block),
            }
        }
        own.extend(sparse.nearest(pools.spec.groups[group], cell));
        cells.extend(own.into_iter().map(|cell| read(pools, span, op.layer, kv_head, cell)));
        out.extend((kv_head * ratio..(kv_head + 1) * ratio).flat_map(|head| mix(op, all, row, head, &cells)));
    }
    out
}

/// One head's result over these cells.
fn mix(op: &Attend, all: &Activations, row: usize, head: usize, cells: &[Cell]) -> Vec<f32> {
    let head_dim = op.q.width / op.heads;
    let q = &all.row(op.q, row)[head * head_dim..][..head_dim];
    let mut scores: Vec<f32> = cells.iter().map(|[key, _]| op.scale * dot(q, key)).collect();
    if let Some(cap) = op.soft_cap {
        for score in scores.iter_mut() {
            *score = soft_cap(*score, cap);
        }
    }
    scores.extend(op.sinks.as_ref().map(|sinks| sinks[head]));
    let mut sum = vec![0.0; head_dim];
    for (share, [_, value]) in softmax(&scores).into_iter().zip(cells) {
        for (sum, &value) in sum.iter_mut().zip(value) {
            *sum += f64::from(share * value);
        }
    }
    let gate = |i| op.gate.map_or(1.0, |(view, stride)| sigmoid(all.row(view, row)[head * stride + i]));
    sum.iter().enumerate().map(|(i, &sum)| sum as f32 * gate(i)).collect()
}

pub fn within(op: &SelfAttend, all: &Activations, step: &Step, span: &Span) -> Vec<Vec<f32>> {
    let dim = op.head_dim;
    let head_of = |view: View, row: usize, head: usize| &all.row(view, row)[head * dim..][..dim];
    let rotated = |values: Vec<f32>, row: usize| rotate(&op.rope, values, step.positions[row]);
    let of_head = |head: usize| -> Vec<_> {
        let key = |row| rotated(norm::rms(op.keys.k_norm.as_ref(), head_of(op.keys.k, row, head)), row);
        let value = |row| norm::rms(op.keys.v_norm.as_ref(), head_of(op.keys.v, row, head));
        span.rows.clone().map(|row| (row, key(row), value(row))).collect()
    };
    let cells: Vec<_> = (0..op.kv_heads()).map(of_head).collect();

    let mut out = Vec::new();
    for row in span.rows.clone() {
        for head in 0..op.heads() {
            let q = rotated(norm::rms(op.q_norm.as_ref(), head_of(op.q, row, head)), row);
            let is_visible = |other: usize| op.reach.is_none_or(|reach| row.abs_diff(other) <= reach);
            let visible = || cells[head / (op.heads() / op.kv_heads())].iter().filter(|cell| is_visible(cell.0));
            let scores: Vec<f32> = visible().map(|(_, key, _)| op.scale * dot(&q, key)).collect();
            let mut sums = vec![0.0; dim];
            for (share, (_, _, value)) in softmax(&scores).into_iter().zip(visible()) {
                for (sum, value) in sums.iter_mut().zip(value) {
                    *sum += f64::from(share * value);
                }
            }
            out.push(sums.into_iter().map(|sum| sum as f32).collect());
        }
    }
    out
}

pub fn softmax(scores: &[f32]) -> Vec<f32> {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = scores.iter().map(|score| f64::from((score - max).exp())).sum();
    scores.iter().map(|score| (score - max).exp() / total as f32).collect()
}
