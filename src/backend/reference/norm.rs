//! RMS normalisation, and LayerNorm.

use super::elementwise::silu;
use super::{Activations, dot};
use crate::program::{Gating, Norm, Rms};

fn normalise(x: &mut [f32], weight: &[f32], eps: f32) {
    let scale = (dot(x, x) / x.len() as f32 + eps).sqrt().recip();
    for (x, weight) in x.iter_mut().zip(weight) {
        *x = *x * scale * weight;
    }
}

/// A copy of `x`, normalised if there is a norm.
pub fn rms(norm: Option<&Rms>, x: &[f32]) -> Vec<f32> {
    let mut y = x.to_vec();
    if let Some(norm) = norm {
        normalise(&mut y, &norm.weight, norm.eps);
    }
    y
}

pub fn run(op: &Norm, all: &Activations, row: usize) -> Vec<f32> {
    let gate = |y: &mut [f32], now: Gating| {
        if let Some((_, gate)) = op.gate.filter(|(when, _)| *when == now) {
            for (y, &gate) in y.iter_mut().zip(all.row(gate, row)) {
                *y *= silu(gate);
            }
        }
    };
    let mut y = all.row(op.x, row).to_vec();
    gate(&mut y, Gating::Before);
    for (y, weight) in y.chunks_mut(op.group).zip(op.rms.weight.chunks(op.group)) {
        if op.centred {
            let mean = (y.iter().copied().map(f64::from).sum::<f64>() / y.len() as f64) as f32;
            for value in y.iter_mut() {
                *value -= mean;
            }
        }
        normalise(y, weight, op.rms.eps);
    }
    for (value, bias) in y.iter_mut().zip(op.bias.as_deref().unwrap_or_default()) {
        *value += bias;
    }
    gate(&mut y, Gating::After);
    all.add(y, 1.0, op.residual, row).iter().map(|y| op.scale * y).collect()
}
