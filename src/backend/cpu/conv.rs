//! Causal depthwise convolution, a task for each span and strip of channels.

use super::memory::Output;
use super::pools::State;
use super::simd::Simd;
use super::{Context, math};
use crate::program::{Conv, MAX_TAPS};

const STRIP: usize = 256;

/// The weights as `[tap][channel]`.
pub fn transposed_weights(op: &Conv) -> Vec<f32> {
    (0..op.taps).flat_map(|tap| op.weight[tap..].iter().step_by(op.taps).copied()).collect()
}

pub fn run<S: Simd>(cx: Context<S>, op: &Conv, weights: &[f32], state: State, out: Output) {
    let s = cx.s;
    let spans = &cx.step.spans;
    let x = cx.input(op.x);
    let channels = op.x.width;
    let strips = channels.div_ceil(STRIP);
    let kept = op.taps - 1;
    cx.each(
        spans.len() * strips,
        #[inline(always)]
        |task, _| {
            let span = &spans[task / strips];
            let first = task % strips * STRIP;
            let width = STRIP.min(channels - first);
            let mut history: [&mut [f32]; MAX_TAPS] = Default::default();
            for (age, row) in history[..kept].iter_mut().enumerate() {
                // SAFETY: one task has this span and strip.
                *row = unsafe { state.begin(span, age * channels + first, width) };
            }
            // The history and the span's rows make one run, of which this is row `t` from the span's own.
            let own = |t: usize| &x.row(span.rows.start + t - kept)[first..first + width];
            for (t, row) in span.rows.clone().enumerate() {
                // SAFETY: as above.
                let out = unsafe { out.part(row, first, width) };
                out.copy_from_slice(&op.bias[first..first + width]);
                for tap in 0..op.taps {
                    let x = if t + tap < kept { &*history[t + tap] } else { own(t + tap) };
                    let weights = &weights[tap * channels + first..];
                    update!(s, out, |i, sum| s.fma(s.load_some(&x[i..]), s.load_some(&weights[i..]), sum));
                }
                math::activate(s, op.activation, out);
            }
            for (age, t) in (span.rows.len()..).take(kept).enumerate() {
                let (older, newer) = history.split_at_mut(age + 1);
                older[age].copy_from_slice(if t < kept { newer[t - age - 1] } else { own(t) });
            }
        },
    );
}
