//! The samplers that look back: repetition penalties and DRY.

use std::collections::HashMap;

use foldhash::fast::RandomState;

use super::{Params, candidates::Candidates};
use crate::{Token, text::Tokenizer};

#[derive(Default)]
pub struct History {
    tokens: Vec<Token>,
    /// How far back each sampler looks: 0 when it is off.
    penalty_window: usize,
    dry_window: usize,
    /// Occurrences within the penalty window.
    counts: HashMap<Token, u32, RandomState>,
    /// The end of the text, since a sequence breaker can span tokens.
    tail: Vec<u8>,
    since_breaker: usize,
}

impl History {
    pub fn new(params: &Params, tokenizer: &Tokenizer, prompt: &[Token]) -> Self {
        let window = |on: bool, last_n: i32| if on { usize::try_from(last_n).unwrap_or(usize::MAX) } else { 0 };
        let penalised =
            params.repeat_penalty != 1.0 || params.frequency_penalty != 0.0 || params.presence_penalty != 0.0;
        let mut history = Self {
            penalty_window: window(penalised, params.repeat_last_n),
            dry_window: window(params.dry_multiplier != 0.0, params.dry_penalty_last_n),
            ..Self::default()
        };
        for &token in
            last(prompt, history.penalty_window.max(history.dry_window)).iter().filter(|token| !token.is_media())
        {
            history.push(token, params, tokenizer);
        }
        history
    }

    pub fn push(&mut self, token: Token, params: &Params, tokenizer: &Tokenizer) {
        self.tokens.push(token);
        *self.counts.entry(token).or_default() += 1;
        if let Some(&expired) = self.tokens.iter().nth_back(self.penalty_window)
            && let Some(count) = self.counts.remove(&expired).filter(|&count| count > 1)
        {
            self.counts.insert(expired, count - 1);
        }
        if self.dry_window > 0 {
            let piece = tokenizer.piece(token, true);
            let breakers = &params.dry_sequence_breakers;
            self.tail.extend(piece);
            let ends_in_piece = |breaker: &String| holds(last(&self.tail, piece.len() + breaker.len() - 1), breaker);
            self.since_breaker = if breakers.iter().any(ends_in_piece) { 0 } else { self.since_breaker + 1 };
            self.tail.drain(..self.tail.len().saturating_sub(breakers.iter().map(String::len).max().unwrap_or(0)));
        }
    }

    pub fn penalises(&self) -> bool {
        self.penalty_window > 0
    }

    /// The most tokens that `penalise` lowers, now or after `later` more, unless it may raise one.
    pub fn lowered(&self, params: &Params, later: usize) -> Option<usize> {
        let lowers = params.repeat_penalty >= 1.0 && params.frequency_penalty >= 0.0 && params.presence_penalty >= 0.0;
        lowers.then_some(self.penalty_window.min(self.counts.len() + later))
    }

    pub fn penalise(&self, params: &Params, candidates: &mut Candidates) {
        candidates.adjust(
            self.counts.iter().map(|(&token, &count)| (token, count)),
            |token| self.counts.get(&token).copied(),
            |logit, count| {
                let scaled = if logit > 0.0 { logit / params.repeat_penalty } else { logit * params.repeat_penalty };
                scaled - count as f32 * params.frequency_penalty - params.presence_penalty
            },
        );
    }

    /// Penalises each token that would extend a repeat, exponentially in the repeat's length.
    pub fn dry(&self, params: &Params, tokenizer: &Tokenizer, candidates: &mut Candidates) {
        if self.dry_window == 0 || self.since_breaker < params.dry_allowed_length {
            return;
        }
        let reversed: Vec<Token> = last(&self.tokens, self.dry_window).iter().rev().copied().collect();
        let mut excess = HashMap::<Token, usize, RandomState>::default();
        for (shift, length) in prefix_matches(&reversed).into_iter().enumerate().skip(1) {
            if let Some(over) = length.min(self.since_breaker).checked_sub(params.dry_allowed_length) {
                let longest = excess.entry(reversed[shift - 1]).or_default();
                *longest = over.max(*longest);
            }
        }
        excess.retain(|&token, _| !params.dry_sequence_breakers.iter().any(|b| holds(tokenizer.piece(token, true), b)));
        candidates.adjust(
            excess.iter().map(|(&token, &over)| (token, over)),
            |token| excess.get(&token).copied(),
            |logit, over| logit - params.dry_multiplier * params.dry_base.powf(over as f32),
        );
    }
}

fn last<T>(items: &[T], count: usize) -> &[T] {
    &items[items.len().saturating_sub(count)..]
}

fn holds(text: &[u8], breaker: &str) -> bool {
    text.windows(breaker.len()).any(|window| window == breaker.as_bytes())
}

/// The Z-function: for each shift from 1, how many tokens from there equal those at the start.
fn prefix_matches(tokens: &[Token]) -> Vec<usize> {
    let mut lengths = vec![0; tokens.len()];
    let mut known = 0..0;
    for shift in 1..tokens.len() {
        let sure = if shift < known.end { lengths[shift - known.start].min(known.end - shift) } else { 0 };
        lengths[shift] = sure + tokens[shift + sure..].iter().zip(&tokens[sure..]).take_while(|(a, b)| a == b).count();
        if shift + lengths[shift] > known.end {
            known = shift..shift + lengths[shift];
        }
    }
    lengths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefix_matches_equal_a_direct_count() {
        let mut random = fastrand::Rng::with_seed(3);
        let tokens: Vec<Token> = (0..500).map(|_| Token(random.u32(..5) / 4)).collect();
        for (shift, &length) in prefix_matches(&tokens).iter().enumerate().skip(1) {
            assert_eq!(length, (0..500 - shift).take_while(|&i| tokens[i] == tokens[shift + i]).count());
        }
    }
}
