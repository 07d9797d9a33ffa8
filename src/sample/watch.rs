//! Reads a chat reply as it is sampled, to know where it reasons and where a call opens.

use super::TextStream;
use crate::Token;
use crate::text::Tokenizer;
use crate::text::chat::Parser;

#[derive(Debug, Clone)]
pub struct Watch {
    parser: Parser,
    stream: TextStream,
    /// The control tokens that the parser sees.
    markers: std::sync::Arc<[Token]>,
}

/// The text with which a grammar starts.
pub(super) struct Opening {
    pub text: Vec<u8>,
    /// How many of its bytes came before the last token.
    pub earlier: usize,
}

impl Watch {
    pub fn new(parser: Parser, markers: &[Token]) -> Self {
        Self { parser, stream: TextStream::default(), markers: markers.into() }
    }

    pub(super) fn parser(&self) -> &Parser {
        &self.parser
    }

    pub(super) fn is_in_character(&self) -> bool {
        !self.stream.partial().is_empty()
    }

    /// Takes a token, and gives the call that it opens.
    pub(super) fn push(&mut self, token: Token, tokenizer: &Tokenizer) -> Option<Opening> {
        let piece = tokenizer.piece(token, self.markers.contains(&token));
        self.parser.push(&self.stream.push(piece));
        let text = [self.parser.take_opening()?.as_bytes(), self.stream.partial()].concat();
        Some(Opening { earlier: text.len().saturating_sub(piece.len()), text })
    }
}
