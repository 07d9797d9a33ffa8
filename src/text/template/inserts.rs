//! Tokens that no text spells, such as an image's, pass through a template as a marker.

use std::ops::Range;
use std::sync::LazyLock;

use crate::Token;

/// How a marker shows in a prompt's text, and how a client marks an image's place in a raw prompt.
pub const MEDIA_MARKER: &str = "<__media__>";

/// It is random, so that no message spells one by chance.
static START: LazyLock<String> = LazyLock::new(|| format!("<__media_{:016x}_", fastrand::u64(..)));

/// The text that stands for this one of a chat's inserts.
pub fn marker(index: usize) -> String {
    format!("{}{index}>", *START)
}

pub fn is_marker(text: &str) -> bool {
    text.starts_with(&*START)
}

/// Each marker's place, with its tokens.
pub fn find<'a>(text: &str, inserts: &'a [Vec<Token>]) -> Vec<(Range<usize>, &'a [Token])> {
    let insert = |(at, start): (usize, &str)| {
        let (digits, _) = text[at + start.len()..].split_once('>')?;
        Some((at..at + start.len() + digits.len() + 1, &inserts.get(digits.parse::<usize>().ok()?)?[..]))
    };
    text.match_indices(&*START).filter_map(insert).collect()
}
