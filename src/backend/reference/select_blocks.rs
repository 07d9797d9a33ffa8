//! The indexer: which blocks each row attends to.

use super::experts::best;
use super::{Activations, Pools, dot};
use crate::program::{KvLayer, SelectBlocks, Span};

pub fn run(op: &SelectBlocks, all: &Activations, span: &Span, pools: &mut Pools) -> Vec<Vec<f32>> {
    let KvLayer { head_dim, block, .. } = pools.spec.layers[op.layer];
    let complete = (span.start + span.rows.len()) / block;
    let entries: Vec<_> = (0..complete).map(|index| pools.entry(span, op.layer, index)).collect();
    let select = |(row, cell): (usize, usize)| {
        let weight = |head: usize| op.weights.map_or(1.0, |weights| all.row(weights, row)[head]);
        let score = |entry: &Vec<f32>| {
            let heads = all.row(op.q, row).chunks(head_dim).enumerate();
            heads.map(|(head, q)| f64::from(weight(head) * dot(q, entry).max(0.0))).sum::<f64>() as f32
        };
        let scores: Vec<f32> = entries[..(cell + 1) / block].iter().map(score).collect();
        let mut chosen = best(&scores, op.count);
        chosen.sort_unstable();
        (0..op.count).map(|place| chosen.get(place).map_or(-1.0, |&index| index as f32)).collect()
    };
    span.cells().map(select).collect()
}
