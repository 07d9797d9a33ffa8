//! The Mamba, Mamba-2 and gated DeltaNet recurrences, one row at a time.

use super::elementwise::{sigmoid, silu, softplus};
use super::{Activations, Pools, dot};
use crate::program::{Scan, ScanKind, Span};

fn unit(x: &[f32], eps: f32, scale: f32) -> Vec<f32> {
    let length = (dot(x, x) + eps).sqrt();
    x.iter().map(|x| scale * x / length).collect()
}

/// Advances one head's state, `[head_dim][state_dim]`, by one row.
fn advance(op: &Scan, all: &Activations, row: usize, head: usize, state: &mut [f32]) -> Vec<f32> {
    let n = op.state_dim;
    let x = &all.row(op.x, row)[head * op.head_dim..][..op.head_dim];
    let [b, c] = [op.b, op.c].map(|view| &all.row(view, row)[op.group_of(head) * n..][..n]);
    let dt = |at: usize| all.row(op.dt, row)[at] + op.dt_bias[at];
    let delta = softplus(dt(head));
    let lines = state.chunks_mut(n).zip(x);
    match &op.kind {
        ScanKind::Mamba { skip, gate } => {
            let line = |(s, &x): (&mut [f32], &f32)| {
                for i in 0..n {
                    s[i] = (delta * op.a[head * n + i]).exp() * s[i] + delta * x * b[i];
                }
                (dot(s, c) + skip[head] * x) * silu(all.row(*gate, row)[head])
            };
            lines.map(line).collect()
        }
        ScanKind::Mamba2 { skip } => {
            let decay = (delta * op.a[head]).exp();
            let line = |(s, &x): (&mut [f32], &f32)| {
                for (s, b) in s.iter_mut().zip(b) {
                    *s = decay * *s + delta * x * b;
                }
                dot(s, c) + skip[head] * x
            };
            lines.map(line).collect()
        }
        ScanKind::DeltaNet { beta, eps } | ScanKind::ChannelDeltaNet { beta, eps, .. } => {
            let k = unit(b, *eps, 1.0);
            let q = unit(c, *eps, (n as f32).sqrt().recip());
            let log_decay = |channel: usize| match op.kind {
                ScanKind::ChannelDeltaNet { floor: None, .. } => softplus(dt(head * n + channel)) * op.a[head],
                ScanKind::ChannelDeltaNet { floor: Some(floor), .. } => {
                    floor * sigmoid(-op.a[head] * dt(head * n + channel))
                }
                _ => delta * op.a[head],
            };
            let decays: Vec<f32> = (0..n).map(|channel| log_decay(channel).exp()).collect();
            let beta = sigmoid(all.row(*beta, row)[head]);
            let line = |(s, &v): (&mut [f32], &f32)| {
                for (s, decay) in s.iter_mut().zip(&decays) {
                    *s *= decay;
                }
                let correction = beta * (v - dot(s, &k));
                for (s, k) in s.iter_mut().zip(&k) {
                    *s += correction * k;
                }
                dot(s, &q)
            };
            lines.map(line).collect()
        }
    }
}

pub fn run(op: &Scan, all: &Activations, span: &Span, pools: &mut Pools) -> Vec<Vec<f32>> {
    let mut out = Vec::new();
    pools.with_state(span, op.state, |state| {
        for row in span.rows.clone() {
            let heads = state.chunks_mut(op.head_dim * op.state_dim).enumerate();
            out.push(heads.flat_map(|(head, state)| advance(op, all, row, head, state)).collect());
        }
    });
    out
}
