//! What a reply will look like: the markup of its family, and where its prompt has left off.

use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::form::Form;
use super::tags::{FENCE, TURN, Tags};
use super::{Abilities, Message, Tool};
use crate::Token;
use crate::text::Tokenizer;

/// All that a family writes besides text.
#[derive(Debug)]
pub struct Markup {
    pub tags: Tags,
    /// The family's own form of call, and then the slips from it that are read too.
    pub forms: Vec<Form>,
    /// [`Form::opener`] of each.
    pub openers: Vec<String>,
    /// The characters with which a tag or an opener starts.
    pub initials: String,
    /// The control tokens in all of this, with their spellings.
    pub controls: Vec<(String, Token)>,
    pub parallel_calls: bool,
    pub has_short_ids: bool,
}

impl Markup {
    pub fn new(tags: Tags, form: Form, able: &Abilities, tokenizer: &Tokenizer) -> Self {
        let all = tags.markup() + &form.markup();
        let is_control = |token: &Token| tokenizer.is_control(*token) && !tokenizer.is_end_of_generation(*token);
        let controls = tokenizer.specials().iter().copied().filter(is_control);
        let controls = controls.map(|token| (tokenizer.decode(&[token], true), token));
        let forms = if tags.has_channels { vec![form] } else { form.with_slips() };
        let openers: Vec<String> = forms.iter().map(Form::opener).collect();
        let marks = tags.marks().chain(openers.iter().map(String::as_str));
        Self {
            initials: marks.chain([FENCE]).filter_map(|mark| mark.trim_start().chars().next()).collect(),
            controls: controls.filter(|(spelling, _)| !spelling.is_empty() && all.contains(spelling)).collect(),
            parallel_calls: able.parallel_calls || !able.writes_calls,
            has_short_ids: able.short_ids,
            tags,
            forms,
            openers,
        }
    }
}

/// A place in a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Section {
    /// Reasoning may yet be opened. In a family with channels, a header comes next.
    Start,
    Reasoning,
    Content,
    /// What the client is not shown.
    Hidden,
}

#[derive(Debug, Clone)]
pub struct Shape {
    pub(super) markup: Arc<Markup>,
    pub(super) place: Section,
    /// The end of a prompt that has opened the reasoning, from the tag on.
    pub(super) opened_with: String,
    /// Whether the reply goes on with text that the client wrote.
    pub(super) continues: bool,
    pub(super) may_think: bool,
    /// Those that may be called.
    pub(super) tools: Arc<[Tool]>,
    pub(super) must_call: bool,
    pub(super) single_call: bool,
    /// Whether the answer is held to a JSON Schema. It may then stand in a code block, which the client does not get.
    pub is_json: bool,
}

impl Shape {
    pub fn must_call(&self) -> bool {
        self.must_call
    }

    pub fn single_call(&self) -> bool {
        self.single_call
    }

    pub fn tools(&self) -> &[Tool] {
        &self.tools
    }

    pub fn closing_tag(&self) -> &str {
        &self.markup.tags.close
    }

    /// Shapes with the same one have the same grammars.
    pub fn fingerprint(&self) -> u128 {
        let mut hash = Xxh3::new();
        hash.update(
            format!("{:?}", (&self.markup, self.place, self.may_think, self.must_call, self.single_call)).as_bytes(),
        );
        for tool in self.tools.iter() {
            hash.update(format!("{:?}{}", tool.name, tool.parameters).as_bytes());
        }
        hash.digest128()
    }

    /// The text that takes a model from its reasoning to its answer.
    pub fn end_of_reasoning(&self) -> String {
        let tags = &self.markup.tags;
        match (tags.has_channels, self.tools.is_empty()) {
            (true, true) => [&tags.close, TURN, tags.answer].concat(),
            (true, false) => [&tags.close, TURN].concat(),
            (false, _) => tags.close.clone(),
        }
    }

    /// The control tokens that the parser has to see.
    pub fn markers(&self) -> Vec<Token> {
        let of_tags = self.markup.tags.markup();
        let is_read = |(spelling, _): &&(String, Token)| !self.tools.is_empty() || of_tags.contains(spelling);
        self.markup.controls.iter().filter(is_read).map(|&(_, token)| token).collect()
    }

    /// The text that follows the template's own, to which the shape is moved on.
    pub(super) fn begin_reply(&mut self, begun: &Message, thinking: bool) -> String {
        let Tags { open, close, answer, has_channels, .. } = &self.markup.tags;
        let (reasoning, content) = match begun.content.trim_start().strip_prefix(open) {
            Some(rest) if !rest.contains(close) => (Some(rest), ""),
            Some(rest) if self.place == Section::Reasoning => {
                self.place = Section::Content;
                return rest.trim_start().into();
            }
            _ => (Some(begun.reasoning.as_str()).filter(|text| !text.is_empty()), begun.content.as_str()),
        };
        let mut text = String::new();
        if let Some(reasoning) = reasoning {
            text = [if self.place == Section::Reasoning { "" } else { open }, reasoning].concat();
            self.place = Section::Reasoning;
        }
        if content.is_empty() && (thinking || reasoning.is_some() || self.place == Section::Start) {
            return text;
        }
        if self.place == Section::Reasoning {
            text.extend([close.as_str(), if *has_channels { TURN } else { "" }]);
        }
        if *has_channels || !content.is_empty() {
            text += answer;
        }
        self.place = Section::Content;
        text + content
    }
}
