//! Hashing each row's last tokens, a task for each span.

use super::Context;
use super::memory::Output;
use super::pools::State;
use super::simd::Simd;
use crate::program::{DIGIT, Ngrams};

pub fn run<S: Simd>(cx: Context<S>, op: &Ngrams, state: State, out: Output) {
    let spans = &cx.step.spans;
    let tokens = cx.input(op.tokens);
    cx.each_light(spans.len(), out.width, |span, _| {
        let span = &spans[span];
        // SAFETY: one task has this span.
        let history = unsafe { state.begin(span, 0, op.order() - 1) };
        for row in span.rows.clone() {
            let token = tokens.row(row)[0] as u32;
            let mut hash = u64::from(token).wrapping_mul(op.multipliers.get(0));
            let mut newer = (token + 1) as f32;
            for (age, kept) in history.iter_mut().enumerate() {
                let earlier = (*kept as u32).checked_sub(1).unwrap_or(op.boundary);
                hash ^= u64::from(earlier).wrapping_mul(op.multipliers.get(age + 1));
                for head in (age * op.heads_per_order()..).take(op.heads_per_order()) {
                    let index = (op.offsets.get(head) + hash % op.sizes.get(head)) as u32;
                    // SAFETY: as above.
                    let digits = unsafe { out.part(row, 2 * head, 2) };
                    digits.copy_from_slice(&[(index / DIGIT) as f32, (index % DIGIT) as f32]);
                }
                newer = std::mem::replace(kept, if token == op.boundary { 0.0 } else { newer });
            }
        }
    });
}
