//! The part of the vocabulary that a drafter guesses from. Most of a guess's time goes into reading the output matrix,
//! and a text uses little of it: the first tokens, which a tokenizer numbers about by how common they are, and those
//! that the text has used before.

use super::steering::Growing;
use crate::Token;
use crate::engine::runner::ModelRunner;
use crate::program::LOGIT_BLOCK;

/// So many first tokens are always among the guesses.
const COMMON_TOKENS: usize = 8192;
/// So are a sequence's own, this far back.
const REMEMBERED_TOKENS: usize = 2048;
/// The common tokens are as many as would have missed only one in `TOKENS_PER_MISS` of so many last tokens.
const RECENT_TOKENS: usize = 256;
const TOKENS_PER_MISS: usize = 64;

/// For a step that guesses for these drafts: see [`crate::program::Step::logit_blocks`].
pub fn logit_blocks(runner: &ModelRunner, drafts: &[Growing]) -> Option<Vec<usize>> {
    let mut is_likely = vec![false; runner.vocabulary.div_ceil(LOGIT_BLOCK)];
    for draft in drafts {
        mark_likely(runner.sched.tokens(draft.id), &mut is_likely);
    }
    let blocks: Vec<_> = (0..is_likely.len()).filter(|&block| is_likely[block]).collect();
    (1..is_likely.len()).contains(&blocks.len()).then_some(blocks)
}

/// Marks the blocks in which a sequence's next tokens are likely to be.
fn mark_likely(tokens: &[Token], is_likely: &mut [bool]) {
    let tokens = &tokens[tokens.len().saturating_sub(REMEMBERED_TOKENS)..];
    let recent = tokens.len().min(RECENT_TOKENS);
    let mut is_used = vec![false; is_likely.len()];
    let mut lately_new = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let block = token.0 as usize / LOGIT_BLOCK;
        // An image's token is in no block.
        if is_used.get(block) != Some(&false) {
            continue;
        }
        is_used[block] = true;
        is_likely[block] = true;
        if index + recent >= tokens.len() {
            lately_new.push(block);
        }
    }
    lately_new.sort_unstable();
    let last_needed = lately_new.iter().nth_back(recent / TOKENS_PER_MISS);
    let common = last_needed.map_or(0, |block| block + 1).max(COMMON_TOKENS / LOGIT_BLOCK).min(is_likely.len());
    is_likely[..common].fill(true);
}

#[cfg(test)]
mod tests {
    use super::*;

    const VOCABULARY: usize = 250_000;

    fn likely_after(tokens: &[Token]) -> Vec<bool> {
        let mut is_likely = vec![false; VOCABULARY.div_ceil(LOGIT_BLOCK)];
        mark_likely(tokens, &mut is_likely);
        is_likely
    }

    /// The share of the tokens from `start` on that could be guessed, and the mean share of the vocabulary that it took.
    fn coverage_and_cost(tokens: &[Token], start: usize) -> (f64, f64) {
        let mut covered = 0.0;
        let mut cost = 0.0;
        for next in start..tokens.len() {
            let is_likely = likely_after(&tokens[..next]);
            covered += f64::from(is_likely[tokens[next].0 as usize / LOGIT_BLOCK]);
            cost += is_likely.iter().filter(|&&is_likely| is_likely).count() as f64 / is_likely.len() as f64;
        }
        let count = (tokens.len() - start) as f64;
        (covered / count, cost / count)
    }

    /// By Zipf's law, over so many tokens from `first` on.
    fn text(rng: &mut fastrand::Rng, first: u32, tokens: u32, length: usize) -> Vec<Token> {
        (0..length).map(|_| Token(first + f64::from(tokens).powf(rng.f64()) as u32 - 1)).collect()
    }

    #[test]
    fn a_text_is_covered_by_little_of_the_vocabulary_also_after_a_change_of_language() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tokens = text(&mut rng, 0, 60_000, 800);
        let (coverage, cost) = coverage_and_cost(&tokens, 300);
        assert!(coverage > 0.95 && cost < 0.25, "{coverage} for {cost}");

        tokens.extend(text(&mut rng, 100_000, 50_000, 500));
        let (coverage, cost) = coverage_and_cost(&tokens, 800);
        assert!(coverage > 0.93 && cost < 0.6, "{coverage} for {cost}");
    }

    #[test]
    fn tokens_from_all_over_the_vocabulary_are_covered_too() {
        let mut rng = fastrand::Rng::with_seed(2);
        let tokens: Vec<_> = (0..600).map(|_| Token(rng.u32(..VOCABULARY as u32))).collect();
        assert!(coverage_and_cost(&tokens, 100).0 > 0.94);
    }

    #[test]
    fn a_rare_token_that_was_used_is_likely_and_brings_no_others() {
        let mut tokens = vec![Token(249_999), Token(u32::MAX)];
        tokens.extend([Token(5); 100]);
        let is_likely = likely_after(&tokens);
        let blocks: Vec<_> = (0..is_likely.len()).filter(|&block| is_likely[block]).collect();
        let expected: Vec<_> = (0..COMMON_TOKENS / LOGIT_BLOCK).chain([249_999 / LOGIT_BLOCK]).collect();
        assert_eq!(blocks, expected);
    }
}
