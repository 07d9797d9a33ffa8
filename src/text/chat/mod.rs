//! Conversations with tools and reasoning: into a prompt, and back out of what the model writes.

mod abilities;
mod calls;
mod cursor;
mod grammar;
mod history;
mod parser;
#[cfg(test)]
mod published;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::{Map, Value};

pub use self::{
    abilities::{Abilities, Efforts},
    calls::Syntax,
    grammar::Grammar,
    parser::{Parser, ReasoningFormat, ReplyPart},
};
use super::{Chat, ChatTemplate, Prompt, Tokenizer};
use crate::{Token, error::Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Debug, Clone, PartialEq, Default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub call_id: String,
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    pub fn arguments_text(&self) -> String {
        Value::Object(self.arguments.clone()).to_string()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON Schema.
    pub parameters: Value,
}

#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// What follows the last message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Ending {
    #[default]
    NewTurn,
    /// The model goes on with the last message, which is its own.
    Continue,
    Nothing,
}

#[derive(Debug, Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether a reply may hold one call at most.
    pub single_call: bool,
    /// Whether the dialect lets one role speak twice in a row, so that a template's objection is ours to meet.
    pub runs_of_a_role: bool,
    pub ending: Ending,
    /// The tokens of the images that are marked in the messages.
    pub inserts: Vec<Vec<Token>>,
    /// The context that the prompt is for, if it is to be computed and not only counted.
    pub context: Option<usize>,
}

/// What a model writes around its reasoning.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tags {
    pub open: &'static str,
    pub close: &'static str,
}

const HARMONY_TURN: &str = "<|start|>assistant";
const HARMONY_ANSWER: &str = "<|channel|>final<|message|>";

/// Where a reply starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Section {
    /// Reasoning may yet be opened.
    Start,
    Reasoning,
    Content,
}

/// What a reply will look like, given its prompt.
#[derive(Debug, Clone)]
pub struct Shape {
    syntax: Syntax,
    pub tags: Tags,
    place: Section,
    /// Whether the reply goes on with text that the client wrote.
    continues: bool,
    may_think: bool,
    /// Those that may be called.
    tools: Arc<[Tool]>,
    must_call: bool,
    single_call: bool,
}

impl Shape {
    #[cfg(any(test, fuzzing))]
    pub fn demanding_a_call(syntax: Syntax, tags: Tags, tool: Tool) -> Self {
        Self {
            syntax,
            tags,
            place: Section::Start,
            continues: false,
            may_think: true,
            tools: [tool].into(),
            must_call: true,
            single_call: false,
        }
    }

    pub fn starts_in_reasoning(&self) -> bool {
        self.place == Section::Reasoning
    }

    pub fn must_call(&self) -> bool {
        self.must_call
    }

    pub fn tools(&self) -> &[Tool] {
        &self.tools
    }

    /// The text that takes a model from its reasoning to its answer.
    pub fn end_of_reasoning(&self) -> String {
        match self.syntax {
            Syntax::Harmony if self.tools.is_empty() => [self.tags.close, HARMONY_TURN, HARMONY_ANSWER].concat(),
            Syntax::Harmony => [self.tags.close, HARMONY_TURN].concat(),
            _ => self.tags.close.into(),
        }
    }

    /// The control tokens that the parser has to see.
    pub fn markers(&self, tokenizer: &Tokenizer) -> Vec<Token> {
        let of_calls = if self.tools.is_empty() { &[] } else { self.syntax.markers() };
        let spellings = [self.tags.open, self.tags.close].into_iter().chain(of_calls.iter().copied());
        let tokens = spellings.flat_map(|spelling| tokenizer.encode(spelling, false, true));
        tokens.filter(|&token| tokenizer.is_control(token) && !tokenizer.is_end_of_generation(token)).collect()
    }
}

/// A chat template, with what has been found out about it.
pub struct ChatFormat {
    pub template: ChatTemplate,
    pub abilities: Abilities,
    pub efforts: Efforts,
}

impl ChatFormat {
    pub fn new(template: ChatTemplate) -> Self {
        Self { abilities: Abilities::of(&template), efforts: Efforts::of(&template), template }
    }

    /// `kwargs` are more variables for the template. Thinking is on unless its `enable_thinking` is false.
    pub fn prepare(&self, conversation: Conversation, kwargs: &Map<String, Value>) -> Result<(Prompt, Shape)> {
        let Conversation { mut messages, tools, choice, single_call, runs_of_a_role, ending, inserts, context } =
            conversation;
        let Abilities { syntax, tags, .. } = self.abilities;
        let mut kwargs = kwargs.clone();
        let thinking = *kwargs.entry("enable_thinking").or_insert(true.into()) != false;
        // Llama 3's template and Firefunction's take the date from these.
        for (name, format) in [("date_string", "%d %b %Y"), ("datetime", "%b %d %Y")] {
            kwargs.entry(name).or_insert_with(|| chrono::Local::now().format(format).to_string().into());
        }
        if self.abilities.needs_functions {
            kwargs.entry("functions").or_insert("".into());
        }
        let begun = messages.pop_if(|_| ending == Ending::Continue).unwrap_or_default();
        let (messages, shown_tools) = history::adapt(messages, &tools, runs_of_a_role, &self.abilities);
        let add_generation_prompt = ending != Ending::Nothing;
        let chat = Chat {
            messages: &messages,
            tools: &shown_tools,
            kwargs: Some(&kwargs),
            add_generation_prompt,
            inserts: &inserts,
            context,
            ..Chat::default()
        };
        let mut prompt = self.template.render(&chat)?;

        let callable = |tool: &Tool| match &choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name == *name,
        };
        let end = prompt.text.trim_end();
        let closed = end.ends_with(tags.close) && syntax != Syntax::Harmony;
        let mut shape = Shape {
            syntax,
            tags,
            place: if add_generation_prompt && end.ends_with(tags.open) { Section::Reasoning } else { Section::Start },
            continues: !begun.content.is_empty() || !begun.reasoning.is_empty(),
            may_think: thinking && self.abilities.thinks && !closed,
            tools: tools.into_iter().filter(callable).collect(),
            must_call: matches!(choice, ToolChoice::Required | ToolChoice::Named(_)),
            single_call: single_call || matches!(choice, ToolChoice::Named(_)),
        };
        let prefill = begin_reply(&mut shape, &begun, thinking);
        if !prefill.is_empty() {
            // A client may begin reasoning or a call, but what it quotes must not end the turn.
            let channels =
                if syntax == Syntax::Harmony { [HARMONY_TURN, HARMONY_ANSWER].concat() } else { String::new() };
            let spellings = [tags.open, tags.close, &channels, &syntax.markers().concat()].concat();
            let prefill_controls = &self.template.tokenizer.encode(&spellings, false, true);
            prompt = self.template.render(&Chat { prefill: &prefill, prefill_controls, ..chat })?;
        }
        Ok((prompt, shape))
    }
}

/// The text that follows the template's own, to which the shape is moved on.
fn begin_reply(shape: &mut Shape, begun: &Message, thinking: bool) -> String {
    let Tags { open, close } = shape.tags;
    let (reasoning, content) = match begun.content.trim_start().strip_prefix(open) {
        Some(rest) if !rest.contains(close) => (Some(rest), ""),
        Some(rest) if shape.place == Section::Reasoning => {
            shape.place = Section::Content;
            return rest.trim_start().into();
        }
        _ => (Some(begun.reasoning.as_str()).filter(|text| !text.is_empty()), begun.content.as_str()),
    };
    let mut text = String::new();
    if let Some(reasoning) = reasoning {
        text = [if shape.place == Section::Reasoning { "" } else { open }, reasoning].concat();
        shape.place = Section::Reasoning;
    }
    if content.is_empty() && (thinking || reasoning.is_some() || shape.place == Section::Start) {
        return text;
    }
    match (shape.place, shape.syntax) {
        (Section::Reasoning, Syntax::Harmony) => text.extend([close, HARMONY_TURN, HARMONY_ANSWER]),
        (Section::Reasoning, _) => text += close,
        (_, Syntax::Harmony) => text += HARMONY_ANSWER,
        _ => {}
    }
    shape.place = Section::Content;
    text + content
}
