//! Activation functions, and the op that applies them.

use super::Activations;
use crate::program::{Elementwise, Glu};

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

pub fn soft_cap(x: f32, cap: f32) -> f32 {
    cap * (x / cap).tanh()
}

pub fn glu(kind: Glu, gate: &[f32], up: &[f32]) -> Vec<f32> {
    let root = std::f32::consts::FRAC_2_PI.sqrt();
    let one = |(&g, &u): (&f32, &f32)| match kind {
        Glu::Silu => silu(g) * u,
        Glu::Gelu => 0.5 * g * (1.0 + (root * (g + 0.044715 * g * g * g)).tanh()) * u,
        Glu::Clamped { alpha, limit } => g.min(limit) * sigmoid(alpha * g.min(limit)) * (u.clamp(-limit, limit) + 1.0),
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
        Elementwise::SoftCap { x, cap } => all.row(x, row).iter().map(|&x| soft_cap(x, cap)).collect(),
    }
}
