//! Keeps a control token that a message merely spells from becoming that token.
//!
//! A template may trim, split, quote and join what it is given, so offsets cannot follow a message through it. A mark
//! inside the text can: one goes after the first character of each spelling, and is taken out again after rendering.
//! A mark that the text itself holds travels doubled.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use minijinja::{Value, value::Serde};
use serde_json::Value as Json;

use crate::error::{Context, Result};
use crate::text::Tokenizer;

/// A noncharacter, which Unicode sets aside for such internal use.
pub const MARK: char = '\u{FDD0}';

/// Stands on each side of text that is not to be marked. It is random, so that no message spells it.
static FENCE: LazyLock<String> = LazyLock::new(|| format!("\u{FDD1}{:032x}", fastrand::u128(..)));

/// Markup of our own for a message's content, in which control tokens are meant.
pub fn verbatim(markup: &str) -> String {
    [&FENCE, markup, &FENCE].concat()
}

pub struct Escaper {
    /// Of the control tokens, sorted.
    spellings: Vec<String>,
    finder: AhoCorasick,
}

impl Escaper {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let controls = tokenizer.specials().iter().filter(|&&token| tokenizer.is_control(token));
        let mut spellings: Vec<String> = controls.map(|&token| tokenizer.decode(&[token], true)).collect();
        spellings.sort_unstable();
        Ok(Self { finder: AhoCorasick::new(&spellings).context(|| "cannot index the control tokens")?, spellings })
    }

    /// The value as a template sees it, with every string and key marked.
    pub fn raise(&self, json: &Json) -> Value {
        match json {
            Json::String(text) => self.mark(text),
            Json::Array(items) => items.iter().map(|item| self.raise(item)).collect(),
            Json::Object(map) => Value::from_pairs(map.iter().map(|(key, value)| (self.mark(key), self.raise(value)))),
            scalar => Value::from(Serde(scalar)),
        }
    }

    fn mark(&self, text: &str) -> Value {
        let pieces = text.split(&*FENCE).enumerate();
        pieces
            .map(|(index, piece)| if index % 2 == 0 { self.mark_all(piece) } else { piece.into() })
            .collect::<String>()
            .into()
    }

    fn mark_all(&self, text: &str) -> String {
        let mut starts: Vec<usize> = self.finder.find_overlapping_iter(text).map(|found| found.start()).collect();
        // A spelling may also be begun at the end of one content part and completed by the next.
        let trimmed = text.trim_end();
        let tail = trimmed.char_indices().rev().take(self.finder.max_pattern_len());
        starts.extend(tail.filter(|&(at, c)| !c.is_alphanumeric() && self.begins(&trimmed[at..])).map(|(at, _)| at));
        if starts.is_empty() && !text.contains(MARK) {
            return text.into();
        }
        starts.sort_unstable();
        let mut marked = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            marked.push(character);
            if character == MARK || starts.binary_search(&at).is_ok() {
                marked.push(MARK);
            }
        }
        marked
    }

    fn begins(&self, start: &str) -> bool {
        let next = self.spellings.partition_point(|spelling| spelling.as_str() < start);
        self.spellings.get(next).is_some_and(|spelling| spelling.starts_with(start))
    }
}

/// The text without its marks, and the ascending offsets at which no control token may start.
pub fn lower(mut marked: &str) -> (String, Vec<usize>) {
    let mut text = String::with_capacity(marked.len());
    let mut quoted = Vec::new();
    while let Some(at) = marked.find(MARK) {
        text.push_str(&marked[..at]);
        let rest = marked[at..].trim_start_matches(MARK);
        let run = (marked.len() - at - rest.len()) / MARK.len_utf8();
        if run % 2 == 1 {
            quoted.push(text.floor_char_boundary(text.len().saturating_sub(1)));
        }
        text.extend(std::iter::repeat_n(MARK, run / 2));
        marked = rest;
    }
    (text + marked, quoted)
}
