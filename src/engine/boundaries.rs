//! Finds the places in a prompt where messages meet, from its control tokens, so that it works on every route.

use crate::Token;
use crate::text::Tokenizer;

/// A boundary ends a recurrent model's step, which saving fewer tokens than this does not repay.
const LEAST_SPACING: usize = 16;

/// The position after a run of control tokens, such as `<|im_end|>\n<|im_start|>`.
#[derive(Clone, Copy)]
struct Boundary {
    position: usize,
    ends_turn: bool,
}

pub struct Boundaries(Vec<Boundary>);

impl Boundaries {
    pub fn find(prompt: &[Token], tokenizer: &Tokenizer) -> Self {
        let mut found: Vec<Boundary> = Vec::new();
        for (index, &token) in prompt.iter().enumerate().filter(|(_, token)| tokenizer.is_control(**token)) {
            let blank = |token: &Token| tokenizer.piece(*token, true).trim_ascii().is_empty();
            let continued = found.pop_if(|last| prompt[last.position..index].iter().all(blank));
            let ends_turn = tokenizer.is_end_of_generation(token) || continued.is_some_and(|last| last.ends_turn);
            found.push(Boundary { position: index + 1, ends_turn });
        }
        Self(found).spaced(LEAST_SPACING)
    }

    /// Of those that lie within `spacing` the first stays, but the last two that end a turn always do: the last message
    /// may be edited, and the header of the reply is often written differently in the next prompt.
    pub fn spaced(&self, spacing: usize) -> Self {
        let turns = self.0.iter().filter(|boundary| boundary.ends_turn);
        let recent = turns.rev().take(2).last().map_or(usize::MAX, |boundary| boundary.position);
        let mut kept = Vec::new();
        let mut previous = 0;
        for &boundary in &self.0 {
            if boundary.position >= previous + spacing || (boundary.ends_turn && boundary.position >= recent) {
                previous = boundary.position;
                kept.push(boundary);
            }
        }
        Self(kept)
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|boundary| boundary.position)
    }
}
