//! Reading, writing and mixing several residual streams, a task for each row.

use super::memory::Output;
use super::simd::Simd;
use super::{Context, math};
use crate::program::Streams;

pub fn run<S: Simd>(cx: Context<S>, op: &Streams, out: Output) {
    let Context { s, buffers, .. } = cx;
    cx.each_row(
        out,
        #[inline(always)]
        |row, out, _| {
            let of = |view| buffers.input(view).row(row);
            match *op {
                Streams::Read { x, gates, floor, scale, .. } => read(s, of(x), gates.map(of), floor, scale, out),
                Streams::Write { x, y, gates, mixing } => write(s, of(x), of(y), of(gates), mixing.map(of), out),
                Streams::Balance { logits, count, rounds, eps } => balance(of(logits), count, rounds, eps, out),
                Streams::Offer { keys, queries, value } => offer(s, of(keys), of(queries), of(value), out),
            }
        },
    );
}

#[inline(always)]
fn read<S: Simd>(s: S, streams: &[f32], gates: Option<&[f32]>, floor: f32, scale: f32, out: &mut [f32]) {
    let width = out.len();
    out.fill(0.0);
    for (stream, x) in streams.chunks_exact(width).enumerate() {
        if let Some(gates) = gates.filter(|gates| gates.len() == streams.len()) {
            let gates = &gates[stream * width..];
            update!(s, out, |i, sum| {
                let weight = math::gated(s, s.splat(scale), s.load_some(&gates[i..])) + s.splat(scale * floor);
                s.fma(s.load_some(&x[i..]), weight, sum)
            });
            continue;
        }
        let weight = s.splat(scale * gates.map_or(1.0, |gates| math::sigmoid(gates[stream]) + floor));
        update!(s, out, |i, sum| s.fma(s.load_some(&x[i..]), weight, sum));
    }
}

#[inline(always)]
fn write<S: Simd>(s: S, streams: &[f32], y: &[f32], gates: &[f32], mixing: Option<&[f32]>, out: &mut [f32]) {
    for (stream, out) in out.chunks_exact_mut(y.len()).enumerate() {
        let weight = s.splat(2.0 * math::sigmoid(gates[stream]));
        let Some(mixing) = mixing else {
            let x = &streams[stream * y.len()..];
            update!(s, out, |i, _| s.fma(s.load_some(&y[i..]), weight, s.load_some(&x[i..])));
            continue;
        };
        update!(s, out, |i, _| s.load_some(&y[i..]) * weight);
        for (x, shares) in streams.chunks_exact(y.len()).zip(mixing.chunks_exact(gates.len())) {
            update!(s, out, |i, sum| s.fma(s.load_some(&x[i..]), s.splat(shares[stream]), sum));
        }
    }
}

fn balance(logits: &[f32], count: usize, rounds: usize, eps: f32, out: &mut [f32]) {
    // Divides the `count` values that lie `step` apart by their sum plus `eps`.
    let divide = |values: &mut [f32], step: usize, eps: f32| {
        let sum = values.iter().step_by(step).take(count).sum::<f32>() + eps;
        for value in values.iter_mut().step_by(step).take(count) {
            *value /= sum;
        }
    };
    for (line, logits) in out.chunks_exact_mut(count).zip(logits.chunks_exact(count)) {
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        for (value, logit) in line.iter_mut().zip(logits) {
            *value = (logit - most).exp();
        }
        divide(line, 1, 0.0);
        for value in line {
            *value += eps;
        }
    }
    for pass in 0..2 * rounds - 1 {
        let [apart, step] = if pass % 2 == 0 { [1, count] } else { [count, 1] };
        for index in 0..count {
            divide(&mut out[index * apart..], step, eps);
        }
    }
}

#[inline(always)]
fn offer<S: Simd>(s: S, keys: &[f32], queries: &[f32], value: &[f32], out: &mut [f32]) {
    let width = value.len();
    for ((out, key), query) in out.chunks_exact_mut(width).zip(keys.chunks(width)).zip(queries.chunks(width)) {
        let product = total!(s, width, |i, sum| s.fma(s.load_some(&key[i..]), s.load_some(&query[i..]), sum));
        let share = math::sigmoid((product.abs() / (width as f32).sqrt()).sqrt().copysign(product));
        update!(s, out, |i, _| s.load_some(&value[i..]) * s.splat(share));
    }
}
