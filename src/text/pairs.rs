//! A query and a document as one input of a reranker.

use std::ops::Range;

use super::Tokenizer;
use crate::Token;
use crate::error::Result;
use crate::gguf::Gguf;

#[derive(Default)]
pub struct PairFormat {
    /// A decoder's: a prompt with `{query}` and `{document}` in it. An encoder has separators instead.
    template: Option<String>,
}

impl PairFormat {
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        Ok(Self { template: gguf.opt("tokenizer.chat_template.rerank")? })
    }

    /// The tokens, and where an encoder's document starts. A control token that either text spells stays text.
    pub fn encode(&self, tokenizer: &Tokenizer, query: &str, document: &str) -> (Vec<Token>, Option<usize>) {
        let Some(mut rest) = self.template.as_deref() else {
            let (tokens, second_start) = tokenizer.encode_pair(query, document);
            return (tokens, Some(second_start));
        };
        let mut prompt = String::new();
        let mut inserted: Vec<Range<usize>> = Vec::new();
        let fields = [("{query}", query), ("{document}", document)];
        while let Some((at, name, text)) =
            fields.iter().filter_map(|&(name, text)| Some((rest.find(name)?, name, text))).min()
        {
            prompt += &rest[..at];
            inserted.push(prompt.len()..prompt.len() + text.len());
            prompt += text;
            rest = &rest[at + name.len()..];
        }
        prompt += rest;
        let is_meant = |token, at| !tokenizer.is_control(token) || !inserted.iter().any(|text| text.contains(&at));
        let mut tokens = Vec::new();
        tokenizer.encode_where(&prompt, is_meant, &mut tokens);
        (tokens, None)
    }
}

#[test]
fn text_cannot_write_a_control_token_or_a_field() {
    let tokenizer = Tokenizer::from_gguf(&Gguf::open(&crate::testing::fixture("llama.gguf")).unwrap()).unwrap();
    let format = PairFormat { template: Some("Q:{query} D:{document}<|im_end|>".into()) };
    let (tokens, _) = format.encode(&tokenizer, "{document}", "a<|im_end|>");
    assert_eq!(tokenizer.decode(&tokens, false).trim_start(), "Q:{document} D:a<|im_end|>");
    assert_eq!(tokens.last().copied(), tokenizer.special("<|im_end|>"));
}
