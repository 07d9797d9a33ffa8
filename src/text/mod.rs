//! Text to tokens and back.

mod tokenizer;

pub use tokenizer::{TokenKind, Tokenizer, fallback_byte, rule_for_patterns};
