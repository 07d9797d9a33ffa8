//! What the special tokens are for. Many files do not say, so well-known spellings fill the gaps.

use foldhash::fast::RandomState;
use std::collections::HashMap;

use crate::{Token, error::Result, gguf::Gguf};

/// A token's `tokenizer.ggml.token_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenKind {
    Normal = 1,
    Unknown = 2,
    /// Hidden in output, and read from text only on request.
    Control = 3,
    /// Shown in output, and always read from text as one token.
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl TokenKind {
    pub fn from_code(code: i32) -> Self {
        let known = [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Byte];
        known.into_iter().find(|&kind| kind as i32 == code).unwrap_or(Self::Unused)
    }

    pub(super) fn is_hidden(self) -> bool {
        matches!(self, Self::Control | Self::Unknown)
    }
}

/// The fill-in-the-middle tokens that a model has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fim {
    pub prefix: Option<Token>,
    pub suffix: Option<Token>,
    pub middle: Option<Token>,
    pub pad: Option<Token>,
    pub repository: Option<Token>,
    pub file_separator: Option<Token>,
}

pub struct Roles {
    pub bos: Option<Token>,
    pub eos: Option<Token>,
    pub unknown: Option<Token>,
    /// An encoder's `[CLS]` and `[SEP]`.
    pub classification: Option<Token>,
    pub separator: Option<Token>,
    pub end_of_turn: Option<Token>,
    pub fim: Fim,
    /// Sorted.
    pub end_of_generation: Vec<Token>,
    /// Tokens that frame messages but are shown, because a reply cannot be parsed without them.
    pub shown_controls: Vec<Token>,
}

const ENDINGS: &str = "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> \
    <end_of_turn> <end_of_utterance> <|endoftext|> <|end_of_text|> </s> <eos> <turn|> <|tool_response> <EOT> _<EOT> \
    [EOT] [EOS] <｜end▁of▁sentence｜> [e~[";
const HARMONY_FRAMES: &str = "<|start|> <|channel|> <|constrain|> <|message|>";

impl Roles {
    /// Reads the roles and corrects `kinds` to suit. `defaults` are the unknown, BOS and EOS ids of a silent file.
    pub fn read(gguf: &Gguf, texts: &[String], kinds: &mut [TokenKind], defaults: [Option<u32>; 3]) -> Result<Self> {
        let bracketed = texts.iter().zip(0..).filter(|(text, _)| text.ends_with(['>', ']', '[']));
        let by_text: HashMap<&str, Token, RandomState> = bracketed.map(|(text, id)| (&**text, Token(id))).collect();
        let spelled = |spellings: &'static str| spellings.split(' ').filter_map(|text| by_text.get(text).copied());
        let valid = |id: u32| ((id as usize) < texts.len()).then_some(Token(id));
        let stated = |role: &str| -> Result<Option<Token>> {
            Ok(gguf.opt::<u32>(&format!("tokenizer.ggml.{role}_token_id"))?.and_then(valid))
        };
        let [unknown, bos, eos] = defaults.map(|id| valid(id?));
        let unknown = stated("unknown")?.or(unknown);
        let bos = stated("bos")?.or(bos);
        let eos = stated("eos")?.or(eos);

        let mut find = |stated: Option<Token>, spellings| {
            stated.or_else(|| spelled(spellings).next().inspect(|token| kinds[token.0 as usize] = TokenKind::Control))
        };
        let fim = Fim {
            prefix: find(
                stated("fim_pre")?.or(stated("prefix")?),
                "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
            ),
            suffix: find(
                stated("fim_suf")?.or(stated("suffix")?),
                "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
            ),
            middle: find(
                stated("fim_mid")?.or(stated("middle")?),
                "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
            ),
            pad: find(stated("fim_pad")?, "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
            repository: find(stated("fim_rep")?, "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
            file_separator: find(stated("fim_sep")?, "<|file_sep|>"),
        };

        let has = |spellings| spelled(spellings).next().is_some();
        let mut shown_controls: Vec<Token> = spelled(HARMONY_FRAMES).collect();
        if has("<|call|> <|calls|>") && has("<|return|> <|flush|>") {
            // In these formats it ends one message of a reply, and more may follow.
            shown_controls.extend(spelled("<|end|>"));
        }
        // To Gemma 4 it is an HTML tag.
        let markup = spelled("</s>").next().filter(|_| has("<|tool_response>"));

        let mut end_of_generation: Vec<Token> = spelled(ENDINGS).collect();
        for (tokens, kind) in [
            (end_of_generation.as_slice(), TokenKind::Control),
            (&shown_controls, TokenKind::UserDefined),
            (markup.as_slice(), TokenKind::Normal),
        ] {
            for token in tokens.iter() {
                kinds[token.0 as usize] = kind;
            }
        }
        let end_of_turn = stated("eot")?.or(eos);
        let stated_endings = [eos, end_of_turn, stated("eom")?, fim.pad, fim.repository, fim.file_separator];
        end_of_generation.extend(stated_endings.into_iter().flatten());
        end_of_generation.retain(|token| !shown_controls.contains(token) && Some(*token) != markup);
        end_of_generation.sort_unstable();
        end_of_generation.dedup();
        let classification = stated("cls")?;
        // The key is misspelt in every file.
        let separator = stated("seperator")?;
        Ok(Self { bos, eos, unknown, classification, separator, end_of_turn, fim, end_of_generation, shown_controls })
    }
}
