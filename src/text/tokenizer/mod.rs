//! The tokenizer that a GGUF file describes.

mod merge;
mod model;
mod roles;
mod split;
#[cfg(test)]
mod tests;
mod unigram;
mod wordpiece;

use aho_corasick::{AhoCorasick, Input, MatchKind};

use self::{
    merge::Merger,
    model::{Family, Model},
    roles::Roles,
    split::Rule,
};
pub use self::{
    model::fallback_byte,
    roles::{Fim, TokenKind},
    split::rule_for_patterns,
};
use crate::{
    Token,
    error::{Context, Error, Result, bail, ensure},
    gguf::Gguf,
};

/// How SentencePiece vocabularies write a space.
const SPACE: &str = "\u{2581}";
/// A text up to this size is counted exactly even when it does not fit.
const COUNTED_BYTES: usize = 1 << 20;
/// A longer one is first counted in pieces of this size, and each cut is taken to add up to `CUT_TOKENS`.
const PIECE_BYTES: usize = 16 << 10;
const CUT_TOKENS: usize = 16;

pub struct Tokenizer {
    model: Model,
    roles: Roles,
    kinds: Vec<TokenKind>,
    /// Token `t` stands for `bytes[offsets[t]..offsets[t + 1]]`.
    bytes: Vec<u8>,
    offsets: Vec<usize>,
    /// Finds the spelling of `specials[i]` as pattern `i`.
    finder: AhoCorasick,
    specials: Vec<Token>,
    suppressed: Vec<Token>,
    add_bos: bool,
    add_eos: bool,
    /// What comes between the first of two texts, with its EOS, and the second.
    separator: Option<Token>,
    /// Phi-3's special tokens swallow the blanks after them.
    strip_after_specials: bool,
}

impl Tokenizer {
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let family = match gguf.req::<String>("tokenizer.ggml.model")?.as_str() {
            "llama" => Family::SentencePiece,
            "gemma4" => Family::Gemma4,
            "bert" => Family::WordPiece,
            "t5" => Family::Unigram,
            "gpt2" => match gguf.opt::<String>("tokenizer.ggml.pre")?.as_deref() {
                Some("gemma4") => Family::Gemma4,
                None | Some("") => {
                    tracing::warn!("the file names no pre-tokenizer, which can degrade output: get a newer conversion");
                    Family::ByteLevel(Rule::named("default")?)
                }
                Some(name) => Family::ByteLevel(Rule::named(name)?),
            },
            other => bail!(
                "the tokenizer {other:?} is not supported: use a model with a llama, gpt2, gemma4, bert or t5 one"
            ),
        };
        let texts = gguf.req::<Vec<String>>("tokenizer.ggml.tokens")?;
        let count = texts.len();
        ensure!(count > 0, "the file is damaged: its vocabulary is empty");
        let codes = gguf.opt::<Vec<i32>>("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1; count]);
        ensure!(codes.len() >= count, "the file is damaged: it has {} token types for {count} tokens", codes.len());
        let mut kinds: Vec<_> = codes[..count].iter().copied().map(TokenKind::from_code).collect();

        let stated_bos = gguf.opt::<bool>("tokenizer.ggml.add_bos_token")?;
        let (default_ids, add_bos) = match family {
            Family::SentencePiece => ([Some(0), Some(1), Some(2)], stated_bos.unwrap_or(true)),
            Family::ByteLevel(rule) => ([None; 3], stated_bos.unwrap_or(rule.add_bos)),
            // Early files say false, but the model needs it.
            Family::Gemma4 => ([None; 3], true),
            Family::WordPiece => ([Some(100), Some(101), Some(102)], true),
            Family::Unigram => ([Some(2), None, Some(1)], stated_bos.unwrap_or(false)),
        };
        let mut roles = Roles::read(gguf, &texts, &mut kinds, default_ids)?;
        let stated_eos = gguf.opt::<bool>("tokenizer.ggml.add_eos_token")?;
        let stated_separator = gguf.opt::<bool>("tokenizer.ggml.add_sep_token")?;
        let (add_eos, add_separator) = match family {
            // [CLS] and [SEP] stand around every text, whatever the file calls them.
            Family::WordPiece => {
                roles.bos = roles.classification.or(roles.bos);
                roles.eos = roles.separator.or(roles.eos);
                (true, false)
            }
            Family::Unigram => (stated_eos.unwrap_or(true), stated_separator.unwrap_or(true)),
            _ => (stated_eos.unwrap_or(false), stated_separator.unwrap_or(false)),
        };
        let separator = roles.separator.or(roles.eos).filter(|_| add_separator);
        let unknown = roles.unknown.filter(|_| !matches!(family, Family::ByteLevel(_)));
        let model = Model::read(gguf, family, &texts, &kinds, unknown)?;

        let mut bytes = Vec::new();
        let mut offsets = vec![0];
        let mut specials = Vec::new();
        for ((text, &kind), id) in texts.iter().zip(&kinds).zip(0..) {
            bytes.extend(family.piece(text, kind));
            offsets.push(bytes.len());
            if !text.is_empty() && (kind.is_hidden() || kind == TokenKind::UserDefined) {
                specials.push(Token(id));
            }
        }
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(specials.iter().map(|token| &texts[token.0 as usize]))
            .context(|| "cannot index the special tokens")?;
        let suppressed = gguf.opt::<Vec<i32>>("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
        let suppressed = suppressed.iter().map(|&id| Token(id as u32)).filter(|id| (id.0 as usize) < count).collect();
        let name = gguf.opt::<String>("general.name")?.unwrap_or_default().to_lowercase();
        Ok(Self {
            model,
            roles,
            kinds,
            bytes,
            offsets,
            finder,
            specials,
            suppressed,
            add_bos,
            add_eos,
            separator,
            strip_after_specials: name.contains("phi-3") || name.contains("phi3"),
        })
    }

    /// `add_special` adds the BOS and EOS tokens that the model asks for. `parse_special` reads the spelling of a
    /// control token as that token, rather than as text.
    pub fn encode(&self, text: &str, add_special: bool, parse_special: bool) -> Vec<Token> {
        let mut tokens = Vec::from_iter(self.bos().filter(|_| add_special && self.add_bos));
        self.encode_where(text, |token, _| parse_special || !self.kind(token).is_hidden(), &mut tokens);
        tokens.extend(self.eos().filter(|_| add_special && self.add_eos));
        tokens
    }

    /// Two plain texts as a cross-encoder takes them, and the index at which the second starts.
    pub fn encode_pair(&self, first: &str, second: &str) -> (Vec<Token>, usize) {
        let mut tokens = self.encode(first, true, false);
        let second_start = tokens.len();
        tokens.extend(self.separator);
        tokens.extend(self.encode(second, false, false));
        tokens.extend(self.eos().filter(|_| self.add_eos));
        (tokens, second_start)
    }

    /// Refuses a text that is far too long for a context, in a time that depends on the context and not on the text.
    /// The error's count is estimated from the text's start. A text that passes may still be too long.
    pub fn refuse_huge(&self, text: &str, context: usize) -> Result<()> {
        // Few texts have eight bytes in a token, so those that fit are seldom encoded twice.
        if text.len() <= COUNTED_BYTES.max(8 * context) {
            return Ok(());
        }
        let mut start = 0;
        let mut count = 0;
        while start < text.len() {
            let end = text.ceil_char_boundary(start + PIECE_BYTES);
            count += self.encode(&text[start..end], false, true).len().saturating_sub(CUT_TOKENS);
            if count >= context {
                return Err(Error::too_long(count * text.len() / end, context));
            }
            start = end;
        }
        Ok(())
    }

    /// Encodes text in which a special token counts only if `is_meant(token, byte offset)`.
    pub(super) fn encode_where(&self, text: &str, is_meant: impl Fn(Token, usize) -> bool, out: &mut Vec<Token>) {
        let mut merger = Merger::default();
        let mut encoded = 0;
        let mut searched = 0;
        while let Some(found) = self.finder.find(Input::new(text).range(searched..)) {
            let token = self.specials[found.pattern().as_usize()];
            if !is_meant(token, found.start()) {
                searched = found.start() + 1;
                continue;
            }
            self.model.encode(&text[encoded..found.start()], &mut merger, out);
            out.push(token);
            encoded = found.end();
            if self.strip_after_specials && !matches!(&text[found.range()], "<unk>" | "<s>" | "<|endoftext|>") {
                encoded = text.len() - text[encoded..].trim_ascii_start().len();
            }
            searched = encoded;
        }
        self.model.encode(&text[encoded..], &mut merger, out);
    }

    /// The bytes of a token, which need not be whole characters. Empty for a control token unless `show_special`,
    /// and for an id outside the vocabulary.
    pub fn piece(&self, token: Token, show_special: bool) -> &[u8] {
        let id = token.0 as usize;
        match self.kinds.get(id) {
            Some(kind) if show_special || !kind.is_hidden() => &self.bytes[self.offsets[id]..self.offsets[id + 1]],
            _ => &[],
        }
    }

    /// The pieces joined, as llama-server's `/detokenize` joins them. Broken characters become U+FFFD.
    pub fn decode(&self, tokens: &[Token], show_special: bool) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.piece(token, show_special)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn vocab_size(&self) -> usize {
        self.kinds.len()
    }

    pub fn kind(&self, token: Token) -> TokenKind {
        self.kinds.get(token.0 as usize).copied().unwrap_or(TokenKind::Unused)
    }

    /// Whether a token frames messages, so that a user's text must never turn into it.
    pub fn is_control(&self, token: Token) -> bool {
        self.kind(token).is_hidden() || self.roles.shown_controls.contains(&token)
    }

    /// The control and user-defined tokens.
    pub fn specials(&self) -> &[Token] {
        &self.specials
    }

    /// The control or user-defined token with this spelling.
    pub fn special(&self, spelling: &str) -> Option<Token> {
        let found = self.finder.find(spelling).filter(|found| found.len() == spelling.len())?;
        Some(self.specials[found.pattern().as_usize()])
    }

    pub fn bos(&self) -> Option<Token> {
        self.roles.bos
    }

    pub fn eos(&self) -> Option<Token> {
        self.roles.eos
    }

    /// The stated end-of-turn token, or else EOS.
    pub fn end_of_turn(&self) -> Option<Token> {
        self.roles.end_of_turn
    }

    /// Whether the model wants its prompts to start with BOS.
    pub fn adds_bos(&self) -> bool {
        self.add_bos
    }

    /// BOS, if a prompt starts with it.
    pub fn added_bos(&self) -> Option<Token> {
        self.bos().filter(|_| self.adds_bos())
    }

    pub fn fim(&self) -> Fim {
        self.roles.fim
    }

    pub fn end_of_generation(&self) -> &[Token] {
        &self.roles.end_of_generation
    }

    pub fn is_end_of_generation(&self, token: Token) -> bool {
        self.roles.end_of_generation.contains(&token)
    }

    /// Tokens that the model's makers ask never to be sampled.
    pub fn suppressed(&self) -> &[Token] {
        &self.suppressed
    }
}
