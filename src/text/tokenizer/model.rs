//! The ways to encode text that holds no special token.

use std::collections::{HashMap, HashSet};

use foldhash::fast::RandomState;

use super::{
    SPACE, TokenKind,
    merge::{Merge, Merger, Symbol},
    split::{Rule, Splitter},
    unigram::Unigram,
    wordpiece::WordPiece,
};
use crate::{
    Token,
    error::{Result, ensure},
    gguf::Gguf,
};

#[derive(Clone, Copy)]
pub enum Family {
    /// GPT-2's: words are cut by a rule, and merged from their bytes in the order of a list.
    ByteLevel(&'static Rule),
    /// Characters merge into whichever piece has the best score.
    SentencePiece,
    /// Each line is merged from its characters in the order of a list.
    Gemma4,
    WordPiece,
    Unigram,
}

impl Family {
    /// The bytes that a token stands for.
    pub fn piece(self, text: &str, kind: TokenKind) -> Vec<u8> {
        match (kind, self) {
            (TokenKind::Unused, _) => Vec::new(),
            (TokenKind::Byte, _) => fallback_byte(text).into_iter().collect(),
            (TokenKind::Normal, Self::ByteLevel(_)) => unmap(text).unwrap_or_else(|| text.into()),
            (TokenKind::Normal, _) => text.replace(SPACE, " ").into(),
            _ => text.into(),
        }
    }
}

type Merges = HashMap<(Token, Token), Merge, RandomState>;

enum Method {
    ByteLevel { splitter: Splitter, whole_words: bool, merges: Merges },
    SentencePiece { ranks: Vec<u32>, space_prefix: bool },
    Gemma4 { merges: Merges },
    WordPiece(WordPiece),
    Unigram(Unigram),
}

pub struct Model {
    method: Method,
    /// Control tokens are left out, so that no plain text can merge into one.
    ids: HashMap<Box<[u8]>, Token, RandomState>,
    /// The token of each single byte, or the unknown token.
    bytes: [Option<Token>; 256],
    /// The characters that some token has right before a space. After any other, no merge crosses to a space.
    before_spaces: HashSet<char, RandomState>,
}

impl Model {
    pub fn read(
        gguf: &Gguf,
        family: Family,
        texts: &[String],
        kinds: &[TokenKind],
        unknown: Option<Token>,
    ) -> Result<Self> {
        let key = |text: &str| if let Family::ByteLevel(_) = family { unmap(text) } else { Some(text.into()) };
        let mut ids = HashMap::with_capacity_and_hasher(texts.len(), RandomState::default());
        let mut bytes = [None; 256];
        for ((text, kind), token) in texts.iter().zip(kinds).zip((0..).map(Token)) {
            if let (Some(byte), Family::SentencePiece | Family::Gemma4) = (fallback_byte(text), family) {
                bytes[usize::from(byte)] = Some(token);
            } else if let Some(key) = key(text).filter(|_| !kind.is_hidden()) {
                ids.insert(key.into_boxed_slice(), token);
            }
        }
        for (slot, byte) in bytes.iter_mut().zip(0..=u8::MAX) {
            *slot = slot.or(ids.get([byte].as_slice()).copied()).or(unknown);
        }

        let merges = || -> Result<Merges> {
            let parse = |(line, rank): (&String, u32)| {
                // The left part may itself be a space.
                let (gap, _) = line.match_indices(' ').find(|&(at, _)| at > 0)?;
                let left = key(&line[..gap])?;
                let right = key(&line[gap + 1..])?;
                let pair = (*ids.get(&*left)?, *ids.get(&*right)?);
                Some((pair, Merge { rank, token: *ids.get(&*[left, right].concat())? }))
            };
            let lines = gguf.req::<Vec<String>>("tokenizer.ggml.merges")?;
            let mut merges = Merges::with_capacity_and_hasher(lines.len(), RandomState::default());
            for (pair, merge) in lines.iter().zip(0..).filter_map(parse) {
                merges.entry(pair).or_insert(merge);
            }
            Ok(merges)
        };
        let method = match family {
            Family::ByteLevel(rule) => {
                Method::ByteLevel { splitter: Splitter::new(rule)?, whole_words: rule.whole_words, merges: merges()? }
            }
            Family::Gemma4 => Method::Gemma4 { merges: merges()? },
            Family::WordPiece => Method::WordPiece(WordPiece::read(gguf, unknown)?),
            Family::Unigram => Method::Unigram(Unigram::read(gguf, texts, kinds, unknown)?),
            Family::SentencePiece => Method::SentencePiece {
                ranks: ranks(gguf, texts.len())?,
                space_prefix: gguf.opt("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            },
        };
        let starts = texts.iter().flat_map(|text| text.match_indices(SPACE).map(|(at, _)| &text[..at]));
        Ok(Self { method, ids, bytes, before_spaces: starts.filter_map(|start| start.chars().next_back()).collect() })
    }

    pub fn encode(&self, text: &str, merger: &mut Merger, out: &mut Vec<Token>) {
        if text.is_empty() {
            return;
        }
        match &self.method {
            Method::ByteLevel { splitter, whole_words, merges } => splitter.split(text, &mut |word| {
                if *whole_words && let Some(token) = self.id(word) {
                    return out.push(token);
                }
                let byte = |(i, byte)| Symbol { bytes: i..i + 1, token: self.bytes[usize::from(byte)] };
                let symbols = word.bytes().enumerate().map(byte);
                merger.run(symbols, |a, b| listed(merges, a, b), |symbol| out.extend(symbol.token));
            }),
            Method::SentencePiece { ranks, space_prefix } => {
                let mut text = text.replace(' ', SPACE);
                if *space_prefix {
                    text.insert_str(0, SPACE);
                }
                let scored = |a: &Symbol, b: &Symbol| {
                    let token = self.id(&text[a.bytes.start..b.bytes.end])?;
                    Some(Merge { rank: ranks[token.0 as usize], token })
                };
                self.merge_characters(&text, merger, scored, out);
            }
            Method::WordPiece(method) => method.encode(text, |piece| self.id(piece), out),
            Method::Unigram(method) => method.encode(text, |piece| self.id(piece), out),
            Method::Gemma4 { merges } => {
                let text = text.replace(' ', SPACE);
                let mut rest = text.as_str();
                while !rest.is_empty() {
                    let newlines = rest.starts_with('\n');
                    let (run, after) = rest.split_at(rest.find(|c| (c == '\n') != newlines).unwrap_or(rest.len()));
                    match self.id(run).filter(|_| newlines) {
                        Some(token) => out.push(token),
                        None => self.merge_characters(run, merger, |a, b| listed(merges, a, b), out),
                    }
                    rest = after;
                }
            }
        }
    }

    fn id(&self, text: &str) -> Option<Token> {
        self.ids.get(text.as_bytes()).copied()
    }

    /// A character that the vocabulary lacks falls back to its bytes. The text is merged in parts that no token can
    /// join, which keeps the queue short.
    fn merge_characters(
        &self,
        text: &str,
        merger: &mut Merger,
        rank: impl Fn(&Symbol, &Symbol) -> Option<Merge>,
        out: &mut Vec<Token>,
    ) {
        let is_cut = |&at: &usize| text[..at].chars().next_back().is_some_and(|c| !self.before_spaces.contains(&c));
        let mut start = 0;
        for end in text.match_indices(SPACE).map(|(at, _)| at).filter(is_cut).chain([text.len()]) {
            let characters = text[start..end].char_indices().map(|(i, c)| start + i..start + i + c.len_utf8());
            let symbols = characters.map(|bytes| Symbol { token: self.id(&text[bytes.clone()]), bytes });
            merger.run(symbols, &rank, |symbol| match symbol.token {
                Some(token) => out.push(token),
                None => out.extend(text[symbol.bytes.clone()].bytes().filter_map(|b| self.bytes[usize::from(b)])),
            });
            start = end;
        }
    }
}

fn listed(merges: &Merges, left: &Symbol, right: &Symbol) -> Option<Merge> {
    merges.get(&(left.token?, right.token?)).copied()
}

/// Scores as integers that sort the best first.
fn ranks(gguf: &Gguf, count: usize) -> Result<Vec<u32>> {
    let scores = gguf.opt::<Vec<f32>>("tokenizer.ggml.scores")?.unwrap_or_else(|| vec![0.0; count]);
    ensure!(scores.len() >= count, "the file is damaged: it has {} scores for {count} tokens", scores.len());
    Ok(scores
        .iter()
        .map(|&score| if score < 0.0 { score.to_bits() } else { i32::MAX as u32 - score.abs().to_bits() })
        .collect())
}

/// The byte that a token such as `<0x0A>` stands for.
pub fn fallback_byte(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Undoes GPT-2's spelling of bytes: printable Latin-1 stands for itself, and the other 68 follow from U+0100.
fn unmap(text: &str) -> Option<Vec<u8>> {
    let byte = |c: char| match u32::from(c) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    };
    text.chars().map(byte).collect()
}
