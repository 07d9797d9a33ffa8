//! Activation functions, and the op that applies them.

use super::Activations;
use crate::program::{Activation, Elementwise, Glu};

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub fn soft_cap(x: f32, cap: f32) -> f32 {
    cap * (x / cap).tanh()
}

/// By the series whose terms are all of one sign. Beyond 6 it is 1 to the last bit.
fn erf(z: f64) -> f64 {
    let z = z.clamp(-6.0, 6.0);
    let mut term = z;
    let mut sum = z;
    for n in 1..150 {
        term *= 2.0 * z * z / f64::from(2 * n + 1);
        sum += term;
    }
    std::f64::consts::FRAC_2_SQRT_PI * (-z * z).exp() * sum
}

pub fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Identity => x,
        Activation::Silu => silu(x),
        Activation::Gelu => 0.5 * x * (1.0 + (std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh()),
        Activation::GeluErf => 0.5 * x * (1.0 + erf(f64::from(x) / std::f64::consts::SQRT_2)) as f32,
        Activation::ReluSquared => x.max(0.0).powi(2),
        Activation::Tanh => x.tanh(),
        Activation::Sigmoid => sigmoid(x),
        Activation::Softplus => softplus(x),
    }
}

pub fn glu(kind: Glu, gate: &[f32], up: &[f32]) -> Vec<f32> {
    let one = |(&g, &u): (&f32, &f32)| match kind {
        Glu::Silu => silu(g) * u,
        Glu::Gelu => activate(Activation::Gelu, g) * u,
        Glu::Clamped { alpha, limit } => g.min(limit) * sigmoid(alpha * g.min(limit)) * (u.clamp(-limit, limit) + 1.0),
        Glu::Limited { gate_limit, up_limit } => silu(g.min(gate_limit)) * u.clamp(-up_limit, up_limit),
    };
    gate.iter().zip(up).map(one).collect()
}

pub fn run(op: &Elementwise, all: &Activations, row: usize) -> Vec<f32> {
    match *op {
        Elementwise::Glu { glu: kind, gate, up } => glu(kind, all.row(gate, row), all.row(up, row)),
        Elementwise::GatedAdd { base, x, gate } => {
            all.add(all.row(x, row).to_vec(), sigmoid(all.row(gate, row)[0]), Some(base), row)
        }
        Elementwise::Concat { left, right } => [all.row(left, row), all.row(right, row)].concat(),
        Elementwise::Activate { x, activation } => all.row(x, row).iter().map(|&x| activate(activation, x)).collect(),
        Elementwise::Add { left, right } => all.add(all.row(left, row).to_vec(), 1.0, Some(right), row),
        Elementwise::Multiply { x, factors } => {
            let runs = all.row(x, row).chunks(x.width / factors.width).zip(all.row(factors, row));
            runs.flat_map(|(run, factor)| run.iter().map(move |x| x * factor)).collect()
        }
        Elementwise::Clamp { x, low, high } => all.row(x, row).iter().map(|x| x.clamp(low, high)).collect(),
        Elementwise::Pick { left, right, ref columns } => {
            let both = [all.row(left, row), all.row(right, row)].concat();
            columns.iter().map(|&column| if column < 0.0 { 0.0 } else { both[column as usize] }).collect()
        }
        Elementwise::SoftCap { x, cap } => all.row(x, row).iter().map(|&x| soft_cap(x, cap)).collect(),
    }
}
