//! Finds the places in a prompt where messages meet, from its control tokens, so that it works on every route.

use crate::Token;
use crate::text::Tokenizer;

/// A checkpoint ends a prefill chunk and takes memory, which saving fewer tokens than this does not repay.
const SPACING: usize = 16;

/// The position after each run of control tokens, such as `<|im_end|>\n<|im_start|>`. Of those that lie close together
/// the first is taken, but the last two that end a turn always are: the last message may be edited, and the header
/// of the reply is often written differently in the next prompt.
pub fn find(prompt: &[Token], tokenizer: &Tokenizer) -> Vec<usize> {
    let mut runs: Vec<(usize, bool)> = Vec::new();
    for (index, &token) in prompt.iter().enumerate().filter(|(_, token)| tokenizer.is_control(**token)) {
        let blank = |token: &Token| tokenizer.piece(*token, true).trim_ascii().is_empty();
        let continued = runs.pop_if(|(end, _)| prompt[*end..index].iter().all(blank));
        runs.push((index + 1, tokenizer.is_end_of_generation(token) || continued.is_some_and(|run| run.1)));
    }
    let last_turns: Vec<_> = runs.iter().rev().filter(|run| run.1).take(2).copied().collect();
    let mut previous = 0;
    runs.retain(|run| (run.0 >= previous + SPACING || last_turns.contains(run)).then(|| previous = run.0).is_some());
    runs.into_iter().map(|run| run.0).collect()
}
