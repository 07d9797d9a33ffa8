//! Chat templates: from messages to a prompt.

mod escape;
pub mod inserts;
mod named;
mod python;
mod rewrite;
#[cfg(test)]
mod tests;

use std::{error::Error as _, sync::Arc};

use minijinja::{Environment, Value};
use serde_json::{Map, Value as Json};

pub(super) use self::escape::verbatim;
use self::{escape::Escaper, python::Refusal};
use super::Tokenizer;
use crate::{
    Token,
    error::{Context, Error, Result},
    gguf::Gguf,
};

const DEFAULT: &str = "chat template";
const TOOL_USE: &str = "tool-use template";
/// Instructions for one rendering: a few seconds' worth. Some templates look at every message for each message, so
/// there are more for each pair, up to ten times as many.
const FUEL: u64 = 50_000_000;
const FUEL_FOR_A_PAIR: u64 = 16;
const EXHAUSTED: &str = "the chat template runs out of fuel on these messages: it loops, or there are too many";

/// Whether a rendering has failed for its length alone.
pub(super) fn is_exhaustion(error: &Error) -> bool {
    error.to_string() == EXHAUSTED
}

/// What a template renders. Messages and tools have the shapes that transformers passes: in particular, a tool
/// call's `arguments` is an object, and not a string.
#[derive(Debug, Clone, Copy)]
pub struct Chat<'a> {
    /// Whatever they spell stays text, as in `tools`.
    pub messages: &'a [Json],
    pub tools: &'a [Json],
    /// More variables, such as `enable_thinking`.
    pub kwargs: Option<&'a Map<String, Json>>,
    pub add_generation_prompt: bool,
    /// The start of the reply, added after the template's output.
    pub prefill: &'a str,
    /// The control tokens that count in `prefill`. Any other stays text.
    pub prefill_controls: &'a [Token],
    /// What each [`inserts::marker`] in the messages stands for.
    pub inserts: &'a [Vec<Token>],
    /// The context that the prompt is for, if it is to be computed.
    pub context: Option<usize>,
}

impl Default for Chat<'_> {
    fn default() -> Self {
        Self {
            messages: &[],
            tools: &[],
            kwargs: None,
            add_generation_prompt: true,
            prefill: "",
            prefill_controls: &[],
            inserts: &[],
            context: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Prompt {
    /// What the template wrote. Tokenising it again would lose which control tokens were only quoted.
    pub text: String,
    /// With one BOS if the template writes one or the model asks for one.
    pub tokens: Vec<Token>,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    tool_use_source: Option<String>,
    pub(super) tokenizer: Arc<Tokenizer>,
    escaper: Escaper,
}

impl ChatTemplate {
    /// The model's own template. If it has none, the format that its control tokens suggest, or else ChatML.
    pub fn from_gguf(gguf: &Gguf, tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        let tool_use = gguf.opt::<String>("tokenizer.chat_template.tool_use")?;
        let source = gguf.opt::<String>("tokenizer.chat_template")?.or_else(|| tool_use.clone());
        let source = source.filter(|source| !source.trim().is_empty());
        let guess = || {
            let name = named::for_vocabulary(tokenizer);
            tracing::warn!(
                "the model has no chat template, so chats use the plain {name} format: \
                 give its own with --chat-template-file"
            );
            name
        };
        Self::compile(source.as_deref().unwrap_or_else(guess), tool_use, tokenizer)
    }

    /// `source` is Jinja, or the name of a well-known format such as `chatml`.
    pub fn new(source: &str, tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        Self::compile(source, None, tokenizer)
    }

    fn compile(source: &str, tool_use_source: Option<String>, tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        let name = if source.trim().is_empty() { "chatml" } else { source.trim() };
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let unknown = || format!("no chat template is named {name}: give a Jinja file, or one of {}", named::names());
        let known = is_name.then(|| named::source(name).context(unknown)).transpose()?;
        let source = known.as_deref().unwrap_or(source);
        let mut environment = python::environment().context(|| "cannot set up Jinja")?;
        for (name, source) in [(DEFAULT, source)].into_iter().chain(tool_use_source.as_deref().map(|s| (TOOL_USE, s))) {
            let added = environment.add_template_owned(name, rewrite::prepare(source));
            added.context(|| "the chat template is not valid Jinja (give another with --chat-template-file)")?;
        }
        let escaper = Escaper::new(tokenizer)?;
        Ok(Self { environment, source: source.into(), tool_use_source, tokenizer: tokenizer.clone(), escaper })
    }

    /// The Jinja source in use for a chat with or without tools.
    pub fn source(&self, with_tools: bool) -> &str {
        self.tool_use_source.as_ref().filter(|_| with_tools).unwrap_or(&self.source)
    }

    /// A template's refusal is an [`Invalid`](crate::ErrorKind::Invalid) error with exactly its message.
    pub fn render(&self, chat: &Chat) -> Result<Prompt> {
        let (mut text, quoted) = escape::lower(&self.render_shielded(chat)?);
        let prefill_start = text.len();
        text.push_str(chat.prefill);

        let tokenizer = &*self.tokenizer;
        chat.context.map_or(Ok(()), |context| tokenizer.refuse_huge(&text, context))?;
        let mut tokens = Vec::new();
        let mut pieces = Vec::new();
        let mut start = 0;
        for (marker, insert) in
            inserts::find(&text, chat.inserts).into_iter().chain([(text.len()..text.len(), &[][..])])
        {
            let is_meant = |token, at| match start + at {
                _ if !tokenizer.is_control(token) => true,
                at if at >= prefill_start => chat.prefill_controls.contains(&token),
                at => quoted.binary_search(&at).is_err(),
            };
            pieces.push(&text[start..marker.start]);
            tokenizer.encode_where(&text[start..marker.start], is_meant, &mut tokens);
            tokens.extend(insert);
            start = marker.end;
        }
        if let Some(bos) = tokenizer.added_bos().filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        Ok(Prompt { text: pieces.join(inserts::MEDIA_MARKER), tokens })
    }

    fn render_shielded(&self, chat: &Chat) -> Result<String> {
        let spelling = |token: Option<Token>| Value::from(self.tokenizer.decode(token.as_slice(), true));
        let list = |items: &[Json]| items.iter().map(|item| self.escaper.raise(item)).collect::<Value>();
        let defaults = [
            ("bos_token", spelling(self.tokenizer.bos())),
            ("eos_token", spelling(self.tokenizer.eos())),
            ("documents", Value::from(())),
        ];
        let kwargs = chat.kwargs.into_iter().flatten().map(|(name, value)| (name.as_str(), self.escaper.raise(value)));
        let conversation = [
            ("messages", list(chat.messages)),
            ("tools", if chat.tools.is_empty() { Value::from(()) } else { list(chat.tools) }),
            ("add_generation_prompt", Value::from(chat.add_generation_prompt)),
        ];
        let variables = Value::from_pairs(defaults.into_iter().chain(kwargs).chain(conversation));

        let name = if self.tool_use_source.is_some() && !chat.tools.is_empty() { TOOL_USE } else { DEFAULT };
        let pairs = (chat.messages.len() as u64).pow(2);
        let mut environment = self.environment.clone();
        environment.set_fuel(Some((FUEL + FUEL_FOR_A_PAIR * pairs).min(10 * FUEL)));
        environment.get_template(name).and_then(|template| template.render(variables)).map_err(|error| {
            let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
            let message = match causes.find_map(|cause| cause.downcast_ref::<Refusal>()) {
                Some(refusal) => refusal.to_string(),
                None if error.kind() == minijinja::ErrorKind::OutOfFuel => EXHAUSTED.into(),
                None => format!("the chat template cannot render these messages: {error}"),
            };
            Error::invalid(escape::lower(&message).0)
        })
    }
}
