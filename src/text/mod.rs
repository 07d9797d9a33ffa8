//! Text to tokens and back, and chats to prompts.

pub mod chat;
mod template;
mod tokenizer;

pub use template::{Chat, ChatTemplate, Prompt, inserts};
pub use tokenizer::{TokenKind, Tokenizer, fallback_byte, rule_for_patterns};
