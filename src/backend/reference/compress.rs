//! Pooling the rows of each block, with a running softmax.

use super::elementwise::{sigmoid, softplus};
use super::{Activations, Pools};
use crate::program::{Compress, Span};

/// Adds a row to `state`, which is the means and then the logarithms of their weights' sums, or starts it anew.
fn add(state: &mut [f32], x: &[f32], scores: &[f32], is_first: bool) {
    let (means, totals) = state.split_at_mut(x.len());
    if is_first {
        means.copy_from_slice(x);
        totals.copy_from_slice(scores);
        return;
    }
    for column in 0..x.len() {
        let lead = scores[column] - totals[column];
        means[column] += sigmoid(lead) * (x[column] - means[column]);
        totals[column] += softplus(lead);
    }
}

pub fn run(op: &Compress, all: &Activations, span: &Span, pools: &mut Pools) -> Vec<Vec<f32>> {
    let width = op.width();
    let own_half = op.x.width - width;
    let mut out = Vec::new();
    pools.with_state(span, op.state, |state| {
        let (own, next) = state.split_at_mut(2 * width);
        for (row, cell) in span.cells() {
            let x = all.row(op.x, row);
            let bias = &op.bias[cell % op.block * x.len()..];
            let score = |column: usize| op.scores.map_or(0.0, |view| all.row(view, row)[column]) + bias[column];
            let scores: Vec<f32> = (0..x.len()).map(score).collect();
            let starts = cell % op.block == 0;
            let inherits = op.overlaps && cell > 0;
            if starts && inherits {
                own.copy_from_slice(next);
            }
            add(own, &x[own_half..], &scores[own_half..], starts && !inherits);
            add(next, &x[..own_half], &scores[..own_half], starts);
            out.push(own[..width].to_vec());
        }
    });
    out
}
