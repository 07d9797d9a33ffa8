//! Routing, and the experts that it picks.

use super::Activations;
use super::attend::softmax;
use super::elementwise::{activate, glu, sigmoid, softplus};
use super::matmul::linear;
use crate::program::{ExpertUnit, Experts, Route, Router, SigmoidRouter};

/// The indices of the largest scores, best first.
pub fn best(scores: &[f32], count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    // Adding zero makes -0 and 0 a tie.
    order.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    order.truncate(count);
    order
}

fn sigmoid_scores(router: &SigmoidRouter, logits: &[f32]) -> Vec<f32> {
    let mut scores: Vec<f32> =
        logits.iter().zip(router.bias.iter()).map(|(&logit, bias)| sigmoid(logit) + bias).collect();
    let size = scores.len() / router.groups;
    let two_best = |group: &[f32]| best(group, 2).into_iter().map(|expert| group[expert]).sum();
    let kept = best(&scores.chunks(size).map(two_best).collect::<Vec<f32>>(), router.kept_groups);
    for (_, group) in scores.chunks_mut(size).enumerate().filter(|(index, _)| !kept.contains(index)) {
        group.fill(f32::NEG_INFINITY);
    }
    scores
}

pub fn route(op: &Route, all: &Activations, row: usize) -> Vec<f32> {
    let logits = all.row(op.logits, row);
    let root = |&logit: &f32| softplus(logit).sqrt();
    let order = match &op.router {
        Router::Softmax | Router::WholeSoftmax => best(logits, op.top_k),
        Router::Sigmoid(router) => best(&sigmoid_scores(router, logits), op.top_k),
        Router::RootSoftplus { given: Some(given), .. } => {
            all.row(*given, row).iter().map(|&expert| (expert as usize).min(logits.len() - 1)).collect()
        }
        Router::RootSoftplus { bias, given: None } => {
            let scores: Vec<f32> = logits.iter().zip(bias.iter()).map(|(logit, bias)| root(logit) + bias).collect();
            best(&scores, op.top_k)
        }
    };
    let chosen = |values: &[f32]| -> Vec<f32> { order.iter().map(|&expert| values[expert]).collect() };
    let shares = match &op.router {
        Router::Softmax => softmax(&chosen(logits)),
        Router::WholeSoftmax => chosen(&softmax(logits)),
        Router::Sigmoid(router) => {
            let shares = chosen(logits).into_iter().map(sigmoid);
            let total = if router.normalised { shares.clone().sum() } else { 1.0 };
            shares.map(|share| share / total).collect()
        }
        Router::RootSoftplus { .. } => {
            let total: f32 = chosen(logits).iter().map(root).sum();
            chosen(logits).iter().map(|logit| root(logit) / (total + 1e-20)).collect()
        }
    };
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
        let up = &linear(&op.up, all, expert, &x)[0];
        let hidden = match &op.unit {
            ExpertUnit::Gated(gate, kind) => glu(*kind, &linear(gate, all, expert, &x)[0], up),
            ExpertUnit::Plain(activation) => up.iter().map(|&value| activate(*activation, value)).collect(),
        };
        for (sum, y) in sum.iter_mut().zip(&linear(&op.down, all, expert, &[hidden])[0]) {
            *sum += weight * y;
        }
    }
    all.add(sum, op.scale, op.residual, row)
}
