//! SentencePiece's unigram model, as XLM-RoBERTa has it: normalise, then take the pieces with the best sum of scores.

use super::{SPACE, TokenKind};
use crate::Token;
use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;

/// An unknown character scores this much below the rarest piece.
const UNKNOWN_PENALTY: f32 = 10.0;
/// A longer word is searched in parts, which bounds the memory that the search takes.
const PART_BYTES: usize = 1 << 16;

pub struct Unigram {
    scores: Vec<f32>,
    unknown: Token,
    unknown_score: f32,
    longest_piece: usize,
    replacements: CharacterMap,
    space_prefix: bool,
    merge_spaces: bool,
}

/// The best way to reach a byte of the text.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    /// The last piece, and where it starts.
    token: Token,
    start: u32,
}

impl Unigram {
    pub fn read(gguf: &Gguf, texts: &[String], kinds: &[TokenKind], unknown: Option<Token>) -> Result<Self> {
        let scores: Vec<f32> = gguf.req("tokenizer.ggml.scores")?;
        let count = texts.len();
        ensure!(scores.len() >= count, "the file is damaged: it has {} scores for {count} tokens", scores.len());
        let normal = || (0..count).filter(|&id| kinds[id] == TokenKind::Normal);
        let map: Vec<i32> = gguf.opt("tokenizer.ggml.precompiled_charsmap")?.unwrap_or_default();
        let map: Vec<u8> = map.into_iter().map(|byte| byte as u8).collect();
        Ok(Self {
            unknown: unknown.context(|| "the file is damaged: its unigram vocabulary has no unknown token")?,
            unknown_score: normal().map(|id| scores[id]).fold(0.0, f32::min) - UNKNOWN_PENALTY,
            longest_piece: normal().map(|id| texts[id].len()).max().unwrap_or(0),
            replacements: CharacterMap::new(&map).context(|| "the file is damaged: its character map is cut short")?,
            space_prefix: gguf.opt("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            merge_spaces: gguf.opt("tokenizer.ggml.remove_extra_whitespaces")?.unwrap_or(false),
            scores,
        })
    }

    pub fn encode(&self, text: &str, id: impl Fn(&str) -> Option<Token>, out: &mut Vec<Token>) {
        let text = self.replacements.apply(text);
        let mut word = String::new();
        let mut paths = Vec::new();
        let words = text.split(' ').filter(|word| !(self.merge_spaces && word.is_empty()));
        for (index, letters) in words.enumerate() {
            word.clear();
            if index > 0 || self.space_prefix {
                word.push_str(SPACE);
            }
            word.push_str(letters);
            let mut rest = word.as_str();
            while !rest.is_empty() {
                let (part, after) = rest.split_at(rest.ceil_char_boundary(PART_BYTES));
                self.search(part, &id, &mut paths, out);
                rest = after;
            }
        }
    }

    /// Viterbi's algorithm. A run of unknown characters becomes one token.
    fn search(&self, word: &str, id: impl Fn(&str) -> Option<Token>, paths: &mut Vec<Path>, out: &mut Vec<Token>) {
        paths.clear();
        paths.resize(word.len() + 1, Path { score: f64::NEG_INFINITY, token: self.unknown, start: 0 });
        paths[0].score = 0.0;
        for (start, character) in word.char_indices() {
            let first_end = start + character.len_utf8();
            let last_end = word.len().min(start + self.longest_piece).max(first_end);
            for end in (first_end..=last_end).filter(|&end| word.is_char_boundary(end)) {
                let (token, score) = match id(&word[start..end]) {
                    Some(token) => (token, self.scores[token.0 as usize]),
                    None if end == first_end => (self.unknown, self.unknown_score),
                    None => continue,
                };
                let score = paths[start].score + f64::from(score);
                if score > paths[end].score {
                    paths[end] = Path { score, token, start: start as u32 };
                }
            }
        }
        let before = out.len();
        let mut end = word.len();
        while end > 0 {
            let Path { token, start, .. } = paths[end];
            if token != self.unknown || out[before..].last() != Some(&token) {
                out.push(token);
            }
            end = start as usize;
        }
        out[before..].reverse();
    }
}

/// SentencePiece's compiled normalisation: the trie's size in bytes, a double-array trie from text to an offset, and
/// at those offsets the replacements, each ended by a zero.
#[derive(Default)]
struct CharacterMap {
    units: Vec<u32>,
    replacements: Vec<u8>,
}

impl CharacterMap {
    const HAS_VALUE: u32 = 1 << 8;
    const IS_VALUE: u32 = 1 << 31;

    fn new(bytes: &[u8]) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self::default());
        }
        let (size, rest) = bytes.split_first_chunk()?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
        let units = trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)).collect();
        Some(Self { units, replacements: replacements.to_vec() })
    }

    /// What a node's index is XORed with to reach its children.
    fn children(unit: u32) -> usize {
        ((unit >> 10) << (8 * (unit >> 9 & 1))) as usize
    }

    /// The length of the longest start of `text` that has a replacement, and that replacement.
    fn longest(&self, text: &str) -> Option<(usize, &str)> {
        let mut node = Self::children(*self.units.first()?);
        let mut found = None;
        for (index, byte) in text.bytes().enumerate().take_while(|&(_, byte)| byte != 0) {
            node ^= usize::from(byte);
            let has_label = |unit: &&u32| **unit & (Self::IS_VALUE | 0xFF) == u32::from(byte);
            let Some(&unit) = self.units.get(node).filter(has_label) else { break };
            node ^= Self::children(unit);
            if unit & Self::HAS_VALUE != 0 && text.is_char_boundary(index + 1) {
                found = Some((index + 1, self.units.get(node)? & !Self::IS_VALUE));
            }
        }
        let (length, offset) = found?;
        let replacement = std::ffi::CStr::from_bytes_until_nul(self.replacements.get(offset as usize..)?).ok()?;
        Some((length, replacement.to_str().ok()?))
    }

    fn apply(&self, mut text: &str) -> String {
        let mut normalised = String::with_capacity(text.len());
        while let Some(first) = text.chars().next() {
            let unchanged = &text[..first.len_utf8()];
            let (length, replacement) = self.longest(text).unwrap_or((unchanged.len(), unchanged));
            normalised.push_str(replacement);
            text = &text[length..];
        }
        normalised
    }
}
