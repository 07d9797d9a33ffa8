//! Ends a model's reasoning once it has had its tokens, in all its blocks together.

use super::Watch;
use crate::Token;

#[derive(Debug, Clone)]
pub struct Budget {
    ending: Vec<Token>,
    left: usize,
    /// How much of `ending` has been forced on the current block.
    forced: usize,
}

impl Budget {
    /// `ending` follows `tokens` tokens of reasoning.
    pub fn new(tokens: usize, ending: Vec<Token>) -> Self {
        Self { ending, left: tokens, forced: 0 }
    }

    /// The token that has to come next, if any.
    pub(super) fn next(&self, watch: &Watch) -> Option<Token> {
        let is_spent = self.left == 0 && watch.parser().is_reasoning() && !watch.is_in_character();
        self.ending.get(self.forced).copied().filter(|_| is_spent || self.forced > 0)
    }

    /// Counts a token that `watch` has not seen yet.
    pub(super) fn accept(&mut self, watch: &Watch) {
        if self.next(watch).is_some() {
            self.forced += 1;
        } else if watch.parser().is_reasoning() {
            self.left = self.left.saturating_sub(1);
        } else {
            self.forced = 0;
        }
    }
}
