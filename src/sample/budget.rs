//! Ends a model's reasoning once it has had its tokens.

use crate::Token;

#[derive(Debug, Clone)]
pub struct Budget {
    open: &'static [u8],
    close: &'static [u8],
    /// What is forced, last token first.
    ending: Vec<Token>,
    left: usize,
    phase: Phase,
    /// The reply so far before reasoning, and its last bytes after that.
    tail: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Before,
    Reasoning,
    Ending,
    Over,
}

impl Budget {
    /// Reasoning starts with the reply, after `open` unless that is empty. `ending` follows `tokens` tokens of it.
    pub fn new(open: &'static str, close: &'static str, tokens: usize, mut ending: Vec<Token>) -> Self {
        ending.reverse();
        let phase = if open.is_empty() { Phase::Reasoning } else { Phase::Before };
        Self { open: open.as_bytes(), close: close.as_bytes(), ending, left: tokens, phase, tail: Vec::new() }
    }

    /// The token that has to come next, if any.
    pub(super) fn force(&mut self) -> Option<Token> {
        let broken = self.tail.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let in_character = str::from_utf8(broken).is_err_and(|error| error.error_len().is_none());
        if self.phase == Phase::Reasoning && self.left == 0 && !in_character {
            self.phase = Phase::Ending;
        }
        self.ending.pop_if(|_| self.phase == Phase::Ending)
    }

    pub(super) fn accept(&mut self, piece: &[u8]) {
        match self.phase {
            Phase::Before => {
                self.tail.extend(piece);
                let text = self.tail.trim_ascii_start();
                if text.starts_with(self.open) {
                    self.phase = Phase::Reasoning;
                } else if !self.open.starts_with(text) {
                    self.phase = Phase::Over;
                }
            }
            Phase::Reasoning => {
                self.left = self.left.saturating_sub(1);
                self.tail.drain(..self.tail.len().saturating_sub(self.close.len()));
                self.tail.extend(piece);
                if self.tail.windows(self.close.len()).any(|window| window == self.close) {
                    self.phase = Phase::Over;
                }
            }
            Phase::Ending | Phase::Over => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reply of a model that wants to write `pieces`, with `!` for the forced token.
    fn reply(open: &'static str, tokens: usize, pieces: &[&[u8]]) -> String {
        let mut budget = Budget::new(open, "</t>", tokens, vec![Token(0)]);
        let mut text = Vec::new();
        for &piece in pieces {
            text.extend(budget.force().map(|_| b'!'));
            budget.accept(piece);
            text.extend(piece);
        }
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn reasoning_is_ended_once_after_its_tokens() {
        assert_eq!(reply("<t>", 2, &[b"\n<", b"t>", b"a", b"b", b"c", b"d"]), "\n<t>ab!cd");
        assert_eq!(reply("", 0, &[b"a", b"b"]), "!ab");
        assert_eq!(reply("", 1, &[b"\xE2", b"\x82", b"\xAC", b"a"]), "€!a");
    }

    #[test]
    fn text_outside_reasoning_is_left_alone() {
        assert_eq!(reply("<t>", 3, &[b"<t>", b"</", b"t>", b"a", b"b", b"c"]), "<t></t>abc");
        assert_eq!(reply("<t>", 0, &[b"a", b"<t>", b"b"]), "a<t>b");
    }
}
