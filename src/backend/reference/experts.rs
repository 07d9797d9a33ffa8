//! Routing, and the experts that it picks.

use super::Activations;
use super::attend::softmax;
use super::elementwise::glu;
use super::matmul::linear;
use crate::program::{Experts, Route};

pub fn route(op: &Route, logits: &[f32]) -> Vec<f32> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    // Adding zero makes -0 and 0 a tie.
    order.sort_by(|&a, &b| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)));
    order.truncate(op.top_k);
    let shares = softmax(&order.iter().map(|&expert| logits[expert]).collect::<Vec<_>>());
    let scale = |expert: usize| op.expert_scale.as_ref().map_or(1.0, |scales| scales[expert]);
    let weights = order.iter().zip(shares).map(|(&expert, share)| share * scale(expert));
    order.iter().map(|&expert| expert as f32).chain(weights).collect()
}

pub fn run(op: &Experts, all: &Activations, row: usize) -> Vec<f32> {
    let x = [all.row(op.x, row).to_vec()];
    let (chosen, weights) = all.row(op.route, row).split_at(op.top_k());
    let mut sum = vec![0.0; op.down.weight.rows];
    for (&expert, weight) in chosen.iter().zip(weights) {
        let expert = expert as usize;
        let hidden = glu(op.glu, &linear(&op.gate, expert, &x)[0], &linear(&op.up, expert, &x)[0]);
        for (sum, y) in sum.iter_mut().zip(&linear(&op.down, expert, &[hidden])[0]) {
            *sum += weight * y;
        }
    }
    all.add(sum, op.scale, op.residual, row)
}
