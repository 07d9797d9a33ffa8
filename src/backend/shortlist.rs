//! The host's side of a shortlist. The k largest logits all lie in the k runs of 128 that have the largest maxima,
//! so a GPU sends only those runs, each as floats: its number, then its logits.

pub const RUN: usize = 128;
/// The words in which one run arrives.
pub const RUN_WORDS: usize = 1 + RUN;

/// The most runs that are picked of a row this wide. With more, little would be saved.
pub fn most_runs(width: usize) -> usize {
    (width / RUN / 4).min(256)
}

/// How many runs hold a shortlist of this length, unless that is too many to be worth picking. It is rounded, so that
/// steps seldom differ in it.
pub fn runs(length: usize, width: usize) -> Option<usize> {
    let runs = if length > 1 { length.min(width).next_multiple_of(16) } else { length };
    (runs <= most_runs(width)).then_some(runs)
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
