//! Causal depthwise convolution.

use super::elementwise::activate;
use super::{Activations, Pools, dot};
use crate::program::{Conv, Span};

pub fn run(op: &Conv, all: &Activations, span: &Span, pools: &mut Pools) -> Vec<Vec<f32>> {
    let channels = op.x.width;
    let mut out = Vec::new();
    pools.with_state(span, op.state, |history| {
        for row in span.rows.clone() {
            let rows = [history, all.row(op.x, row)].concat();
            let one = |channel: usize| {
                let inputs: Vec<f32> = rows[channel..].iter().step_by(channels).copied().collect();
                activate(op.activation, op.bias[channel] + dot(&op.weight[channel * op.taps..][..op.taps], &inputs))
            };
            out.push((0..channels).map(one).collect());
            history.copy_from_slice(&rows[channels..]);
        }
    });
    out
}
