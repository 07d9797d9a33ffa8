//! The `infill` sampler, with which code completion stops once the model is unsure.

use super::candidates::Candidates;
use crate::text::Tokenizer;

/// Prefixes are pooled among this many tokens. The rest are too unlikely to pass the thresholds.
const POOLED: usize = 256;
const CONFIDENT: f32 = 0.2;

pub fn infill(candidates: &mut Candidates, tokenizer: &Tokenizer) {
    let ends = |token| tokenizer.is_end_of_generation(token);
    let list = candidates.softmax();
    let ending: f32 = list.iter().filter(|c| ends(c.token)).map(|c| c.p).sum();
    if 3.0 * ending * list.len() as f32 > 1.0 - ending {
        return list.retain(|candidate| ends(candidate.token));
    }
    candidates.top_k(POOLED);
    let list = candidates.list();
    // A token and its extension are two votes for one text, and the likelier takes both.
    for (short, long) in (0..list.len()).flat_map(|a| (0..POOLED).map(move |b| (a, b))) {
        if short == long || list[short].p == 0.0 || list.get(long).is_none_or(|candidate| candidate.p == 0.0) {
            continue;
        }
        let prefix = tokenizer.piece(list[short].token, false);
        if !prefix.is_empty() && tokenizer.piece(list[long].token, false).starts_with(prefix) {
            let (winner, loser) = if list[long].p > list[short].p { (long, short) } else { (short, long) };
            list[winner].p += std::mem::take(&mut list[loser].p);
        }
    }
    let texts = list.iter().filter(|c| c.p >= CONFIDENT && !ends(c.token)).count();
    if let (0, Some(first), Some(end)) = (texts, list.first_mut(), tokenizer.end_of_turn()) {
        first.token = end;
        return list.truncate(1);
    }
    list.retain(|c| c.p >= CONFIDENT || ends(c.token) || texts == 0);
    let total: f32 = list.iter().map(|c| c.p).sum();
    list.retain(|c| c.p / total >= 1.0 / (texts + 1) as f32 || ends(c.token) || texts == 0);
    for c in list.iter_mut() {
        c.logit = c.p.ln().max(f32::MIN);
    }
}
