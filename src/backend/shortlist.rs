//! The host's side of [`Step::top_k`]. The k largest logits all lie in the k runs of 128 that have the largest maxima,
//! so a GPU sends only those runs, each as floats: its number, then its logits.

use crate::program::Step;

pub const RUN: usize = 128;
/// The words in which one run arrives.
pub const RUN_WORDS: usize = 1 + RUN;

/// The most runs that are picked of a row this wide. With more, little would be saved.
pub fn most_runs(width: usize) -> usize {
    (width / RUN / 4).min(256)
}

/// How many runs to pick of each output, or 0 to send every logit. It is rounded, so that steps seldom differ in it.
pub fn runs(step: &Step, width: usize) -> usize {
    let runs = if step.top_k > 1 { step.top_k.min(width).next_multiple_of(16) } else { step.top_k };
    if runs <= most_runs(width) && !step.outputs.is_empty() { runs } else { 0 }
}

/// The words that a device sends for one output.
pub fn row_words(runs: usize, width: usize) -> usize {
    if runs > 0 { runs * RUN_WORDS } else { width }
}

/// Puts the picked runs in their places among `logits`, which hold minus infinity.
pub fn spread(picked: &[u32], runs: usize, logits: &mut [f32], width: usize) {
    for (picked, row) in picked.chunks(runs * RUN_WORDS).zip(logits.chunks_mut(width)) {
        for run in picked.chunks(RUN_WORDS) {
            if let Some(place) = row.chunks_mut(RUN).nth(f32::from_bits(run[0]) as usize) {
                place.copy_from_slice(bytemuck::cast_slice(&run[1..][..place.len()]));
            }
        }
    }
}
