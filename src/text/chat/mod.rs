//! Conversations with tools and reasoning: into a prompt, and back out of what the model writes.

mod abilities;
mod calls;
mod cursor;
mod derive;
mod form;
mod grammar;
mod history;
mod literal;
mod mend;
mod parser;
mod probe;
#[cfg(test)]
mod published;
mod reply;
mod schema;
mod shape;
mod tagged;
mod tags;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::{Map, Value};

use self::shape::{Markup, Section};
pub use self::{
    abilities::Abilities,
    grammar::Grammar,
    parser::Parser,
    probe::Efforts,
    reply::{Call, ReasoningFormat, ReplyPart},
    shape::Shape,
};
use super::{Chat, ChatTemplate, Prompt};
use crate::{ErrorKind, Token, error::Result};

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

/// A call in the history.
#[derive(Debug, Clone, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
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
    pub ending: Ending,
    /// The tokens of the images that are marked in the messages.
    pub inserts: Vec<Vec<Token>>,
    /// The context that the prompt is for, if it is to be computed and not only counted.
    pub context: Option<usize>,
}

/// A chat template, with what has been found out about it.
pub struct ChatFormat {
    pub template: ChatTemplate,
    pub abilities: Abilities,
    pub efforts: Efforts,
    markup: Arc<Markup>,
}

impl ChatFormat {
    pub fn new(template: ChatTemplate) -> Self {
        let (abilities, markup) = probe::probe(&template);
        Self { abilities, markup: Arc::new(markup), efforts: Efforts::of(&template), template }
    }

    /// `kwargs` are more variables for the template. Thinking is on unless its `enable_thinking` is false.
    pub fn prepare(&self, conversation: Conversation, kwargs: &Map<String, Value>) -> Result<(Prompt, Shape)> {
        let Conversation { mut messages, tools, choice, single_call, ending, inserts, context } = conversation;
        let tags = &self.markup.tags;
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
        let add_generation_prompt = ending != Ending::Nothing;
        let chat = Chat { kwargs: Some(&kwargs), add_generation_prompt, inserts: &inserts, context, ..Chat::default() };
        let Rendered { mut prompt, messages, shown_tools } = self.render_somehow(&messages, &tools, chat)?;

        let callable = |tool: &Tool| match &choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name == *name,
        };
        let end = prompt.text.trim_end();
        let is_closed = end.ends_with(&tags.close) && tags.answer.is_empty();
        let opened_at = end.strip_suffix(&tags.open).filter(|_| add_generation_prompt).map(str::len);
        let mut shape = Shape {
            markup: self.markup.clone(),
            place: if opened_at.is_some() { Section::Reasoning } else { Section::Start },
            opened_with: opened_at.filter(|_| thinking).map_or("", |at| &prompt.text[at..]).into(),
            continues: !begun.content.is_empty() || !begun.reasoning.is_empty(),
            may_think: thinking && tags.are_named && !is_closed,
            tools: tools.into_iter().filter(callable).collect(),
            must_call: matches!(choice, ToolChoice::Required | ToolChoice::Named(_)),
            is_json: false,
            single_call: single_call || matches!(choice, ToolChoice::Named(_)),
        };
        let prefill = shape.begin_reply(&begun, thinking);
        if !prefill.is_empty() {
            // A client may begin reasoning or a call, but what it quotes must not end the turn.
            let prefill_controls = &self.markup.controls.iter().map(|&(_, token)| token).collect::<Vec<_>>();
            let chat = Chat { messages: &messages, tools: &shown_tools, prefill: &prefill, prefill_controls, ..chat };
            prompt = self.template.render(&chat)?;
        }
        Ok((prompt, shape))
    }

    fn render(&self, messages: &[Message], tools: &[Tool], able: &Abilities, chat: Chat) -> Result<Rendered> {
        let (messages, shown_tools) = history::adapt(messages, tools, able, &self.markup);
        let prompt = self.template.render(&Chat { messages: &messages, tools: &shown_tools, ..chat })?;
        Ok(Rendered { prompt, messages, shown_tools })
    }

    /// A client sends the same tools and history again in every turn, so a refusal would end its session. Tools that
    /// the template trips on are mended, and if that is not enough the history becomes plain alternating turns.
    fn render_somehow(&self, messages: &[Message], tools: &[Tool], chat: Chat) -> Result<Rendered> {
        let able = &self.abilities;
        let refusal = match self.render(messages, tools, able, chat) {
            Err(error) if error.kind() == ErrorKind::Invalid && !super::template::is_exhaustion(&error) => error,
            outcome => return outcome,
        };
        let greeting = [Message::new(Role::User, "Hi")];
        let renders = |tools: &[Tool]| self.render(&greeting, tools, able, chat).is_ok();
        let mut tools = tools.to_vec();
        if !renders(&tools) {
            if !renders(&derive::tools()) && !renders(&[]) {
                return Err(refusal);
            }
            tools = tools.iter().map(|tool| mend::mend(tool, |tool| renders(std::slice::from_ref(tool)))).collect();
            if let Ok(rendered) = self.render(messages, &tools, able, chat) {
                return Ok(rendered);
            }
        }
        let plain = Abilities {
            later_system: false,
            repeated_roles: false,
            empty_reply: false,
            starts_without_user: false,
            writes_calls: false,
            shows_results: false,
            ..*able
        };
        self.render(messages, &tools, &plain, chat).map_err(|_| refusal)
    }
}

/// A prompt, and what the template was given for it.
struct Rendered {
    prompt: Prompt,
    messages: Vec<Value>,
    shown_tools: Vec<Value>,
}
