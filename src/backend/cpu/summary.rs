//! The summary of each output's logits, a task for each.

use super::memory::Shared;
use super::simd::{MAX_LANES, Simd};
use super::{Context, math};
use crate::backend::Summary;
use crate::program::View;

pub fn run<S: Simd>(cx: Context<S>, logits: View) -> Vec<Summary> {
    if !cx.step.wants_summaries() {
        return Vec::new();
    }
    let Context { s, step, .. } = cx;
    let logits = cx.input(logits);
    if !step.samplings.is_empty() {
        let samplings = step.samplings.iter().enumerate();
        return samplings.map(|(output, sampling)| Summary::of_drawn(sampling.token(logits.row(output)))).collect();
    }
    let mut summaries = vec![Summary::default(); cx.rows];
    let out = Shared::new(&mut summaries);
    cx.each_light(
        cx.rows,
        logits.width,
        #[inline(always)]
        |output, _| {
            let row = logits.row(output);
            let most = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let (whole, rest) = row.split_at(row.len() - row.len() % MAX_LANES);
            let rest: f32 = rest.iter().map(|logit| (logit - most).exp()).sum();
            let total = total!(s, whole.len(), |i, sum| sum + math::exp(s, s.load(&whole[i..]) - s.splat(most)));
            let log_total = most + (total + rest).ln();
            let best = row.iter().position(|&logit| logit == most).unwrap_or(0) as u32;
            let scored = step.want(output).scored().map_or(0, |token| token.0 as usize);
            // SAFETY: each output is in one task.
            let summary = unsafe { out.write(output, 1) };
            summary[0] = Summary { best, log_total, score: row[scored] - log_total };
        },
    );
    summaries
}
