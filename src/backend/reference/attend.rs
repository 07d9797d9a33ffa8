//! Causal attention over paged keys and values.

use super::elementwise::{sigmoid, soft_cap};
use super::{Activations, Half, Pools, decode, dot};
use crate::program::{Attend, KvLayer, Span};

pub fn run(op: &Attend, all: &Activations, span: &Span, pools: &mut Pools) -> Vec<Vec<f32>> {
    let KvLayer { group, kv_heads, head_dim } = pools.spec.layers[op.layer];
    let group = pools.spec.groups[group];
    let first = group.first_visible(span.start);
    let mut read = |half: Half, head: usize| -> Vec<Vec<f32>> {
        let one = |cell| {
            let (dtype, bytes) = pools.cell(span, op.layer, half, head, cell);
            decode(dtype, bytes, head_dim)
        };
        (first..span.start + span.rows.len()).map(one).collect()
    };
    let cached: Vec<_> = (0..kv_heads).map(|head| (read(Half::K, head), read(Half::V, head))).collect();

    let mut out = Vec::new();
    for (row, cell) in span.cells() {
        let visible = group.first_visible(cell) - first..span.visible_end(cell) - first;
        for head in 0..op.heads {
            let (keys, values) = &cached[head / (op.heads / kv_heads)];
            let q = &all.row(op.q, row)[head * head_dim..][..head_dim];
            let mut scores: Vec<f32> = keys[visible.clone()].iter().map(|k| op.scale * dot(q, k)).collect();
            if let Some(cap) = op.soft_cap {
                for score in scores.iter_mut() {
                    *score = soft_cap(*score, cap);
                }
            }
            scores.extend(op.sinks.as_ref().map(|sinks| sinks[head]));
            let mut sum = vec![0.0; head_dim];
            for (share, value) in softmax(&scores).into_iter().zip(&values[visible.clone()]) {
                for (sum, &value) in sum.iter_mut().zip(value) {
                    *sum += f64::from(share * value);
                }
            }
            let gate = |i| op.gate.map_or(1.0, |(view, stride)| sigmoid(all.row(view, row)[head * stride + i]));
            out.push(sum.iter().enumerate().map(|(i, &sum)| sum as f32 * gate(i)).collect());
        }
    }
    out
}

pub fn softmax(scores: &[f32]) -> Vec<f32> {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = scores.iter().map(|score| f64::from((score - max).exp())).sum();
    scores.iter().map(|score| (score - max).exp() / total as f32).collect()
}
