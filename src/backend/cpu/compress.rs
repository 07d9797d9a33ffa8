//! Pooling the rows of each block with a running softmax, a task for each span and strip of columns.

use super::memory::Output;
use super::pools::State;
use super::simd::Simd;
use super::{Context, math};
use crate::program::Compress;

const STRIP: usize = 64;

pub fn run<S: Simd>(cx: Context<S>, op: &Compress, state: State, out: Output) {
    let Context { s, step, .. } = cx;
    let x = cx.input(op.x);
    let scores = op.scores.map(|view| cx.input(view));
    let strips = out.width.div_ceil(STRIP);
    cx.each_light(
        step.spans.len() * strips,
        4 * STRIP * cx.rows / step.spans.len(),
        #[inline(always)]
        |task, _| {
            let span = &step.spans[task / strips];
            let first = task % strips * STRIP;
            let width = STRIP.min(out.width - first);
            // SAFETY: one task has this span and strip.
            let part = |index: usize| unsafe { state.begin(span, index * out.width + first, width) };
            let mut own = [0, 1].map(part);
            let mut next = op.overlaps.then(|| [2, 3].map(part));
            for (row, cell) in span.cells() {
                let starts = cell % op.block == 0;
                let inherited = next.as_ref().filter(|_| starts && cell > 0);
                if let Some([means, totals]) = inherited {
                    own[0].copy_from_slice(means);
                    own[1].copy_from_slice(totals);
                }
                let own_part = (&mut own, x.width - out.width + first, starts && inherited.is_none());
                for ([means, totals], column, is_first) in
                    [own_part].into_iter().chain(next.as_mut().map(|next| (next, first, starts)))
                {
                    for i in (0..width).step_by(S::LANES) {
                        let mut mean = s.load_some(&x.row(row)[column + i..]);
                        let mut total = s.load_some(&op.bias[cell % op.block * x.width + column + i..]);
                        if let Some(scores) = scores {
                            total = total + s.load_some(&scores.row(row)[column + i..]);
                        }
                        if !is_first {
                            let before = s.load_some(&means[i..]);
                            let lead = total - s.load_some(&totals[i..]);
                            mean = before + math::gated(s, mean - before, lead);
                            total = s.load_some(&totals[i..]) + math::softplus(s, lead);
                        }
                        s.store_some(&mut means[i..], mean);
                        s.store_some(&mut totals[i..], total);
                    }
                }
                // SAFETY: as above.
                unsafe { out.part(row, first, width) }.copy_from_slice(own[0]);
            }
        },
    );
}
