//! Text to tokens and back, and chats to prompts.

mod template;
mod tokenizer;

pub use template::{Chat, ChatTemplate};
pub use tokenizer::{TokenKind, Tokenizer, fallback_byte, rule_for_patterns};
