//! Routing, and the experts that it picks. Rows are sorted by expert, so each matrix is read once in a step.

use super::Context;
use super::matmul::{Batch, Product};
use super::memory::{Input, Output, Scratch, Shared};
use super::simd::Simd;
use crate::program::{Experts, MAX_TOP_K, Route};

pub fn route<S: Simd>(cx: Context<S>, op: &Route, out: Output) {
    let logits = cx.input(op.logits);
    cx.each_row(out, |row, out, _| {
        let (mut best, mut found) = ([(0, 0.0); MAX_TOP_K + 1], 0);
        for (expert, &logit) in logits.row(row).iter().enumerate() {
            let mut place = found;
            while place > 0 && logit > best[place - 1].1 {
                best[place] = best[place - 1];
                place -= 1;
            }
            best[place] = (expert, logit);
            found = op.top_k.min(found + 1);
        }
        let (best, (indices, weights)) = (&best[..op.top_k], out.split_at_mut(op.top_k));
        let total: f32 = best.iter().map(|(_, logit)| (logit - best[0].1).exp()).sum();
        for (slot, &(expert, logit)) in best.iter().enumerate() {
            let scale = op.expert_scale.as_ref().map_or(1.0, |scales| scales[expert]);
            (indices[slot], weights[slot]) = (expert as f32, (logit - best[0].1).exp() / total * scale);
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
    let (s, route, top_k) = (cx.s, cx.input(op.route), op.top_k());
    let Choices { cursors, sources, places, results } = choices;
    let chosen = (0..cx.rows).flat_map(|row| route.row(row)[..top_k].iter().map(move |&expert| (row, expert as usize)));
    cursors.clear();
    cursors.resize(op.down.weight.matrices.len(), 0);
    chosen.clone().for_each(|(_, expert)| cursors[expert] += 1);
    batch.arrange(cursors.iter().copied());
    let count = cursors.iter_mut().fold(0, |start, cursor| start + std::mem::replace(cursor, start));
    sources.resize(count, 0);
    places.clear();
    for (row, expert) in chosen {
        sources[cursors[expert]] = row;
        places.push(cursors[expert]);
        cursors[expert] += 1;
    }

    let width = op.down.weight.cols;
    let [hidden, downs] = results.floats([count * width, count * out.width]);
    let plain = Product { x: cx.input(op.x), sources: None, norm: None, glu: None, scale: 1.0, residual: None };
    let up = Product { sources: Some(sources), glu: Some(op.glu), ..plain };
    up.run(cx, [&op.gate, &op.up].into_iter(), batch, Output { values: Shared::new(hidden), width });
    let down = Product { x: Input::dense(hidden, width), ..plain };
    down.run(cx, [&op.down].into_iter(), batch, Output { values: Shared::new(downs), width: out.width });

    let (downs, residual) = (Input::dense(downs, out.width), op.residual.map(|view| cx.input(view)));
    cx.each_row(
        out,
        #[inline(always)]
        |row, out, _| {
            match residual {
                Some(residual) => out.copy_from_slice(residual.row(row)),
                None => out.fill(0.0),
            }
            for (&place, weight) in places[row * top_k..].iter().zip(&route.row(row)[top_k..]) {
                let (y, weight) = (downs.row(place), s.splat(op.scale * weight));
                update!(s, out, |i, sum| s.fma(s.load_some(&y[i..]), weight, sum));
            }
        },
    );
}
