//! Splits a reply into reasoning, text and tool calls as it streams. How the text is cut into pieces changes nothing.

use super::{
    HARMONY_TURN, Section, Shape, Syntax, ToolCall, calls,
    cursor::{Cursor, Miss, Read},
};

/// Text that is longer than this and no call yet is read again only when it may have ended.
const PATIENCE: usize = 256;

#[derive(Debug, Clone, PartialEq)]
pub enum ReplyPart {
    Reasoning(String),
    Text(String),
    /// Always complete, and to a declared tool.
    Call(ToolCall),
}

impl ReplyPart {
    /// Adds it to a list, in which two texts of one kind become one.
    pub fn append_to(self, parts: &mut Vec<Self>) {
        match (parts.last_mut(), self) {
            (_, Self::Text(text) | Self::Reasoning(text)) if text.is_empty() => {}
            (Some(Self::Text(last)), Self::Text(text)) | (Some(Self::Reasoning(last)), Self::Reasoning(text)) => {
                last.push_str(&text);
            }
            (_, part) => parts.push(part),
        }
    }
}

/// Where reasoning goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum ReasoningFormat {
    #[default]
    Apart,
    /// It stays in the text, with its tags.
    Inline,
}

#[derive(Debug, Clone)]
pub struct Parser {
    shape: Shape,
    format: ReasoningFormat,
    place: Section,
    /// What may yet turn out to be a tag, a call, or blanks before one.
    held: String,
    /// Whether blanks are dropped, as they are after a tag or a call.
    trims: bool,
    /// Whether no text has come since the start or the last call.
    fresh: bool,
    has_called: bool,
    parts: Vec<ReplyPart>,
}

impl Parser {
    pub fn new(shape: &Shape, format: ReasoningFormat) -> Self {
        let place = shape.place;
        let fresh = !shape.continues;
        let trims = fresh && place != Section::Start && format == ReasoningFormat::Apart;
        let shape = shape.clone();
        let held = String::new();
        let parts = Vec::new();
        Self { shape, format, place, held, trims, fresh, has_called: false, parts }
    }

    pub fn is_reasoning(&self) -> bool {
        self.place == Section::Reasoning
    }

    /// What has become certain. After `finished`, nothing is held back.
    pub fn push(&mut self, text: &str, finished: bool) -> Vec<ReplyPart> {
        let waits = self.held.len() > PATIENCE && !self.held.trim_end().ends_with(['>', '}', ']', '<']);
        self.held.push_str(text);
        if finished || !waits || text.contains(['>', '}', ']']) {
            while self.step(finished).is_ok() {}
        }
        std::mem::take(&mut self.parts)
    }

    /// Fails when it has to wait for more text.
    fn step(&mut self, finished: bool) -> Read<()> {
        let held = std::mem::take(&mut self.held);
        let mut text = Cursor { rest: &held, finished };
        let outcome = match self.place {
            _ if held.is_empty() => Err(Miss::Short),
            Section::Start if self.shape.syntax == Syntax::Harmony => self.header(&mut text),
            Section::Start => text.eat(self.shape.tags.open).map(|opened| {
                if opened {
                    self.enter(Section::Reasoning, self.shape.tags.open)
                } else {
                    self.place = Section::Content
                }
            }),
            Section::Reasoning | Section::Content => self.body(&mut text),
        };
        let taken = held.len() - text.rest.len();
        self.held = held;
        self.held.drain(..taken);
        outcome
    }

    fn enter(&mut self, place: Section, tag: &str) {
        self.trims = self.format == ReasoningFormat::Apart;
        if !self.trims {
            ReplyPart::Text(tag.into()).append_to(&mut self.parts);
        }
        self.place = place;
    }

    fn emit(&mut self, text: &str) {
        let text = if self.trims { text.trim_start() } else { text };
        self.trims &= text.is_empty();
        let reasoning = self.place == Section::Reasoning;
        self.fresh &= reasoning || text.trim().is_empty();
        let apart = reasoning && self.format == ReasoningFormat::Apart;
        if apart { ReplyPart::Reasoning(text.into()) } else { ReplyPart::Text(text.into()) }.append_to(&mut self.parts);
    }

    fn accept(&mut self, calls: Vec<ToolCall>) {
        for call in calls {
            if !(std::mem::replace(&mut self.has_called, true) && self.shape.single_call) {
                self.parts.push(ReplyPart::Call(call));
            }
        }
        self.trims = true;
        self.fresh = true;
    }

    /// Reads up to the next tag or call, and that.
    fn body(&mut self, text: &mut Cursor) -> Read<()> {
        let Shape { syntax, tags, .. } = self.shape;
        let reasoning = self.place == Section::Reasoning;
        let has_tools = !self.shape.tools.is_empty();
        let close = (reasoning || syntax == Syntax::Harmony).then_some(tags.close);
        let openers = if has_tools { syntax.openers() } else { &[] };
        let bare = has_tools && !reasoning && self.fresh && syntax.allows_bare_json();
        let whole = text.rest;
        let finished = text.finished;
        let first = whole.len() - whole.trim_start().len();
        let may_start = |&(at, c): &(usize, char)| {
            let begins = |tag: &str| whole[at..].starts_with(tag) || !finished && tag.starts_with(&whole[at..]);
            bare && at == first && c == '{' || close.iter().chain(openers).any(|tag| begins(tag))
        };
        let at = whole.char_indices().find(may_start).map_or(whole.len(), |(at, _)| at);
        let is_apart = reasoning && self.format == ReasoningFormat::Apart;
        let may_drop_blanks = is_apart || has_tools && (at < whole.len() || !finished);
        let certain = if may_drop_blanks { whole[..at].trim_end() } else { &whole[..at] };
        self.emit(certain);
        text.rest = &whole[certain.len()..];
        if at == whole.len() {
            return Err(Miss::Short);
        }

        let mut ahead = Cursor { rest: &whole[at..], finished };
        if let Some(close) = close
            && ahead.eat(close)?
        {
            if !is_apart {
                self.emit(&whole[certain.len()..at]);
            }
            let next = if syntax == Syntax::Harmony { Section::Start } else { Section::Content };
            self.enter(next, if reasoning { close } else { "" });
        } else {
            match self.calls(&mut ahead) {
                Ok(calls) => self.accept(calls),
                Err(Miss::Short) if !finished => return Err(Miss::Short),
                Err(_) => {
                    let end = whole.ceil_char_boundary(at + 1);
                    self.emit(&whole[certain.len()..end]);
                    ahead.rest = &whole[end..];
                }
            }
        }
        *text = ahead;
        Ok(())
    }

    /// Models quote calls while they reason, and also forget to close their reasoning before a real one. A real one
    /// is known by the reply's ending with it.
    fn calls(&self, text: &mut Cursor) -> Read<Vec<ToolCall>> {
        let Shape { syntax, tools, .. } = &self.shape;
        let mut calls = syntax.read(text, tools)?;
        while self.place == Section::Reasoning && !(text.finished && text.rest.trim().is_empty()) {
            calls.extend(syntax.read(text, tools)?);
        }
        Ok(calls)
    }

    /// Reads the header of one of gpt-oss's messages, and the body too if it is a call.
    fn header(&mut self, text: &mut Cursor) -> Read<()> {
        let mut ahead = *text;
        let header = (|| {
            ahead.eat(HARMONY_TURN)?;
            let is_header = { ahead }.eat("<|channel|>")? || { ahead }.eat("to=")?;
            if is_header { ahead.until("<|message|>") } else { Err(Miss::Wrong) }
        })();
        let header = match header {
            Ok(header) => header,
            Err(Miss::Wrong) => {
                self.place = Section::Content;
                *text = ahead;
                return Ok(());
            }
            // A header that is cut off holds nothing for the client.
            Err(Miss::Short) => return Err(Miss::Short),
        };
        let recipient = header.split_once("to=").and_then(|(_, rest)| rest.split([' ', '<']).next());
        let recipient = recipient.map(|name| name.strip_prefix("functions.").unwrap_or(name));
        if let Some(tool) = self.shape.tools.iter().find(|tool| Some(tool.name.as_str()) == recipient) {
            let mut body = ahead;
            let call = body.value().and_then(|arguments| {
                let _ = body.eat("<|call|>")? || body.eat(self.shape.tags.close)?;
                calls::call(tool, arguments, None)
            });
            match call {
                Ok(call) => {
                    self.accept(vec![call]);
                    *text = body;
                    return Ok(());
                }
                Err(Miss::Short) if !text.finished => return Err(Miss::Short),
                Err(_) => {}
            }
        }
        if header.contains("<|channel|>analysis") {
            self.enter(Section::Reasoning, self.shape.tags.open);
        } else {
            self.enter(Section::Content, "");
        }
        *text = ahead;
        Ok(())
    }
}
