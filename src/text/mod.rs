//! Text to tokens and back, and chats to prompts.

pub mod chat;
mod pairs;
mod template;
mod tokenizer;

pub use pairs::PairFormat;
pub use template::{Chat, ChatTemplate, Prompt, inserts};
pub use tokenizer::{TokenKind, Tokenizer, fallback_byte, rule_for_patterns};
