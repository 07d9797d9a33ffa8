//! Routing, and the experts that it picks. Rows are sorted by expert, so each matrix is read once in a step.

use super::math::sigmoid;
use super::matmul::{Batch, Product};
use super::memory::{Input, Output, Scratch, Shared};
use super::simd::Simd;
use super::{Context, math};
use crate::program::{ExpertUnit, Experts, HeadMatmul, MAX_EXPERT_GROUPS, MAX_TOP_K, Route, Router, SigmoidRouter};

/// The `count` largest scores with their indices, best first, at the start of `best`, which has one place more.
fn choose(scores: &[f32], count: usize, best: &mut [(usize, f32)]) {
    let mut found = 0;
    for (index, &score) in scores.iter().enumerate() {
        let mut place = found;
        while place > 0 && score > best[place - 1].1 {
            best[place] = best[place - 1];
            place -= 1;
        }
        best[place] = (index, score);
        found = count.min(found + 1);
    }
}

fn root_softplus(x: f32) -> f32 {
    (x.max(0.0) + (-x.abs()).exp().ln_1p()).sqrt()
}

/// Minus infinity outside the groups that are kept.
fn sigmoid_scores(router: &SigmoidRouter, logits: &[f32], scores: &mut [f32]) {
    for ((score, &logit), bias) in scores.iter_mut().zip(logits).zip(router.bias.iter()) {
        *score = sigmoid(logit) + bias;
    }
    let size = scores.len() / router.groups;
    let mut best = [(0, 0.0); MAX_EXPERT_GROUPS + 1];
    let mut group_scores = [0.0; MAX_EXPERT_GROUPS];
    for (group_score, group) in group_scores.iter_mut().zip(scores.chunks(size)) {
        choose(group, 2, &mut best);
        *group_score = best[0].1 + best[1].1;
    }
    choose(&group_scores[..router.groups], router.kept_groups, &mut best);
    for (index, group) in scores.chunks_mut(size).enumerate() {
        if best[..router.kept_groups].iter().all(|&(kept, _)| kept != index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

pub fn route<S: Simd>(cx: Context<S>, op: &Route, out: Output) {
    let logits = cx.input(op.logits);
    let buffers = cx.buffers;
    cx.each_row(out, |row, out, scratch| {
        let logits = logits.row(row);
        let mut best = [(0, 0.0); MAX_TOP_K + 1];
        match &op.router {
            Router::Softmax | Router::WholeSoftmax => choose(logits, op.top_k, &mut best),
            Router::Sigmoid(router) => {
                let scores = scratch.items(logits.len());
                sigmoid_scores(router, logits, scores);
                choose(scores, op.top_k, &mut best);
            }
            Router::RootSoftplus { given: Some(given), .. } => {
                for (best, &expert) in best.iter_mut().zip(buffers.input(*given).row(row)) {
                    best.0 = (expert as usize).min(logits.len() - 1);
                }
            }
            Router::RootSoftplus { bias, given: None } => {
                let scores = scratch.items(logits.len());
                for (expert, score) in scores.iter_mut().enumerate() {
                    *score = root_softplus(logits[expert]) + bias[expert];
                }
                choose(scores, op.top_k, &mut best);
            }
        }
        let chosen = best[..op.top_k].iter().map(|&(expert, _)| expert);
        let share = |expert: usize| match op.router {
            Router::Softmax | Router::WholeSoftmax => (logits[expert] - best[0].1).exp(),
            Router::Sigmoid(_) => sigmoid(logits[expert]),
            Router::RootSoftplus { .. } => root_softplus(logits[expert]),
        };
        let total: f32 = match op.router {
            Router::WholeSoftmax => (0..logits.len()).map(share).sum(),
            Router::Sigmoid(SigmoidRouter { normalised: false, .. }) => 1.0,
            Router::Softmax | Router::Sigmoid(_) => chosen.clone().map(share).sum(),
            Router::RootSoftplus { .. } => chosen.clone().map(share).sum::<f32>() + 1e-20,
        };
        let (indices, weights) = out.split_at_mut(op.top_k);
        for (slot, expert) in chosen.enumerate() {
            indices[slot] = expert as f32;
            weights[slot] = share(expert) / total * op.expert_scale.as_ref().map_or(1.0, |scales| scales[expert]);
        }
    });
}

/// The choices of a step, sorted by expert, and room for their results.
#[derive(Default)]
pub struct Choices {
    /// For each expert: first how many rows chose it, then where the next of them goes.
    cursors: Vec<usize>,
    /// The step's row for each sorted choice.
    sources: Vec<usize>,
    /// Where each row's choices lie among the sorted ones.
    places: Vec<usize>,
    results: Scratch,
}

pub fn run<S: Simd>(cx: Context<S>, op: &Experts, choices: &mut Choices, batch: &mut Batch, out: Output) {
    let s = cx.s;
    let route = cx.input(op.route);
    let top_k = op.top_k();
    let Choices { cursors, sources, places, results } = choices;
    // A negative index is a choice that another device computes.
    let own = |row: usize| (0..top_k).filter(move |&choice| route.row(row)[choice] >= 0.0);
    let chosen =
        (0..cx.rows).flat_map(|row| own(row).map(move |choice| (row, choice, route.row(row)[choice] as usize)));
    cursors.clear();
    cursors.resize(op.down.weight.matrices.len(), 0);
    for (.., expert) in chosen.clone() {
        cursors[expert] += 1;
    }
    for stack in op.stacks() {
        cx.weights.request_experts(&stack.weight, (0..cursors.len()).filter(|&expert| cursors[expert] > 0));
    }
    batch.arrange(cursors.iter().copied());
    let count = cursors.iter_mut().fold(0, |start, cursor| start + std::mem::replace(cursor, start));
    sources.resize(count, 0);
    places.resize(cx.rows * top_k, 0);
    for (row, choice, expert) in chosen {
        sources[cursors[expert]] = row;
        places[row * top_k + choice] = cursors[expert];
        cursors[expert] += 1;
    }

    let width = op.down.weight.cols;
    let [hidden, downs] = results.floats([count * width, count * out.width]);
    let plain = Product::plain(cx.input(op.x));
    let up = Product { sources: Some(sources), ..plain };
    let to_hidden = Output { values: Shared::new(hidden), width };
    match op.unit {
        ExpertUnit::Gated(ref gate, glu) => {
            Product { glu: Some(glu), ..up }.run(cx, [gate, &op.up].into_iter(), batch, to_hidden);
        }
        ExpertUnit::Plain(activation) => {
            up.run(cx, [&op.up].into_iter(), batch, to_hidden);
            cx.with_rows(count).each_row(
                to_hidden,
                #[inline(always)]
                |_, row, _| math::activate(s, activation, row),
            );
        }
    }
    let down = Product::plain(Input::dense(hidden, width));
    down.run(cx, [&op.down].into_iter(), batch, Output { values: Shared::new(downs), width: out.width });

    let downs = Input::dense(downs, out.width);
    let residual = op.residual.map(|view| cx.input(view));
    cx.each_row(
        out,
        #[inline(always)]
        |row, out, _| {
            match residual {
                Some(residual) => out.copy_from_slice(residual.row(row)),
                None => out.fill(0.0),
            }
            for choice in own(row) {
                let y = downs.row(places[row * top_k + choice]);
                let weight = s.splat(op.scale * route.row(row)[top_k + choice]);
                update!(s, out, |i, sum| s.fma(s.load_some(&y[i..]), weight, sum));
            }
        },
    );
}

/// Heads are experts that every row has chosen.
pub fn by_head<S: Simd>(cx: Context<S>, op: &HeadMatmul, choices: &mut Choices, batch: &mut Batch, out: Output) {
    let Choices { sources, results, .. } = choices;
    let heads = op.heads();
    let rows = cx.rows;
    let width = op.stack.weight.rows;
    batch.arrange(std::iter::repeat_n(rows, heads));
    sources.clear();
    sources.extend((0..heads).flat_map(|head| (0..rows).map(move |row| row * heads + head)));

    let x = Input { values: &cx.input(op.x).values[op.first..], stride: op.stride(), width: op.stack.weight.cols };
    let [by_head] = results.floats([heads * rows * width]);
    let product = Product { sources: Some(sources), ..Product::plain(x) };
    product.run(cx, [&op.stack].into_iter(), batch, Output { values: Shared::new(by_head), width });
    let by_head = Input::dense(by_head, width);
    cx.each_row(out, |row, out, _| {
        for (head, out) in out.chunks_exact_mut(width).enumerate() {
            out.copy_from_slice(by_head.row(head * rows + row));
        }
    });
}
