//! Finds the places in a prompt where messages meet, from its control tokens, so that it works on every route.

use crate::Token;
use crate::text::Tokenizer;

/// A run of control tokens, such as `<|im_end|>\n<|im_start|>`.
struct Run {
    end: usize,
    ends_turn: bool,
}

/// The position after each run of control tokens. Of those that lie within `spacing` the first is taken, but the last
/// two that end a turn always are: the last message may be edited, and the header of the reply is often written
/// differently in the next prompt.
pub fn find(prompt: &[Token], tokenizer: &Tokenizer, spacing: usize) -> Vec<usize> {
    let mut runs: Vec<Run> = Vec::new();
    for (index, &token) in prompt.iter().enumerate().filter(|(_, token)| tokenizer.is_control(**token)) {
        let blank = |token: &Token| tokenizer.piece(*token, true).trim_ascii().is_empty();
        let continued = runs.pop_if(|run| prompt[run.end..index].iter().all(blank));
        let ends_turn = tokenizer.is_end_of_generation(token) || continued.is_some_and(|run| run.ends_turn);
        runs.push(Run { end: index + 1, ends_turn });
    }
    let last_turns: Vec<_> = runs.iter().rev().filter(|run| run.ends_turn).take(2).map(|run| run.end).collect();
    let mut kept = Vec::new();
    for Run { end, .. } in runs {
        if end >= kept.last().unwrap_or(&0) + spacing || last_turns.contains(&end) {
            kept.push(end);
        }
    }
    kept
}
