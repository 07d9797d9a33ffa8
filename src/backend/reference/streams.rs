//! Reading, writing and mixing several residual streams.

use super::attend::softmax;
use super::elementwise::sigmoid;
use super::{Activations, dot};
use crate::program::Streams;

pub fn run(op: &Streams, all: &Activations, row: usize) -> Vec<f32> {
    let of = |view| all.row(view, row);
    let columns = 0..op.width();
    match *op {
        Streams::Read { x, gates, count, floor, scale } => {
            let weight =
                |at: usize| gates.map_or(1.0, |gates| sigmoid(of(gates)[at / (x.width / gates.width)]) + floor);
            let sum = |column: usize| -> f32 {
                (0..count).map(|stream| stream * op.width() + column).map(|at| weight(at) * of(x)[at]).sum()
            };
            columns.map(|column| scale * sum(column)).collect()
        }
        Streams::Write { x, y, gates, mixing } => {
            let count = gates.width;
            let value = |at: usize| {
                let stream = at / y.width;
                let column = at % y.width;
                let kept = mixing.map_or(of(x)[at], |mixing| {
                    (0..count).map(|from| of(mixing)[from * count + stream] * of(x)[from * y.width + column]).sum()
                });
                2.0 * sigmoid(of(gates)[stream]) * of(y)[column] + kept
            };
            columns.map(value).collect()
        }
        Streams::Balance { logits, count, rounds, eps } => {
            let mut matrix: Vec<f32> = of(logits).chunks(count).flat_map(softmax).map(|share| share + eps).collect();
            for pass in 0..2 * rounds - 1 {
                let group = |at: usize| if pass % 2 == 0 { at % count } else { at / count };
                let mut sums = vec![eps; count];
                for (at, value) in matrix.iter().enumerate() {
                    sums[group(at)] += value;
                }
                for (at, value) in matrix.iter_mut().enumerate() {
                    *value /= sums[group(at)];
                }
            }
            matrix
        }
        Streams::Offer { keys, queries, value } => {
            let offer = |(key, query): (&[f32], &[f32])| {
                let agreement = dot(key, query) / (value.width as f32).sqrt();
                let share = sigmoid(agreement.abs().sqrt().copysign(agreement));
                of(value).iter().map(move |value| share * value)
            };
            of(keys).chunks(value.width).zip(of(queries).chunks(value.width)).flat_map(offer).collect()
        }
    }
}
