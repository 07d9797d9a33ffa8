//! Splits a reply into reasoning, text and tool calls as it streams. How the text is cut into pieces changes nothing.

use std::sync::Arc;

use super::calls::CallReader;
use super::cursor::{Cursor, Miss, Read};
use super::tags::{FENCE, MESSAGE, TURN};
use super::{ReasoningFormat, ReplyPart, Section, Shape};

#[derive(Debug, Clone)]
pub struct Parser {
    shape: Arc<Shape>,
    format: ReasoningFormat,
    place: Section,
    /// What may yet turn out to be a tag, a call, or blanks before one.
    held: String,
    run: Option<Run>,
    /// How many of the forms the held text has turned out not to be in.
    rejected: usize,
    /// The text of a call from its start, once it is plain that it is one.
    opening: Option<String>,
    /// Whether the header that is being read has been given as an opening.
    is_addressed: bool,
    /// Whether blanks are dropped, as they are after a tag or a call.
    trims: bool,
    /// Whether no text has come since the start, the last tag or the last call.
    is_fresh: bool,
    has_text: bool,
    /// Whether there has been reasoning, and neither text nor a call after it.
    awaits_answer: bool,
    /// The last character of the answer, and whether it is inside backticks.
    last: char,
    is_in_code: bool,
    calls: usize,
    /// Whether a limit has ended the reply, so that what is held can be no call.
    is_cut: bool,
    parts: Vec<ReplyPart>,
}

/// Text that is being read as calls.
#[derive(Debug, Clone)]
struct Run {
    form: usize,
    /// The tool that a header has named.
    tool: Option<usize>,
    reader: CallReader,
    /// Models quote calls while they reason, and also forget to close their reasoning before a real one. A real one is
    /// known by the reply's ending with it.
    must_end_reply: bool,
    /// Until the run is certain, how much of the held text it has read, and what it has made of that.
    trial: Option<(usize, Vec<ReplyPart>)>,
}

/// What starts at some place in the text.
enum Mark {
    /// Reasoning opens or closes, or a message ends.
    Tag(Section),
    Answer,
    Frame,
    /// Of the code block around an answer in JSON.
    Fence,
    Calls(usize),
}

impl Parser {
    pub fn new(shape: &Shape, format: ReasoningFormat) -> Self {
        let is_inline = format == ReasoningFormat::Inline;
        let is_fresh = !shape.continues;
        let place = if shape.place == Section::Start && !shape.markup.tags.has_channels {
            Section::Content
        } else {
            shape.place
        };
        let mut parts = Vec::new();
        if is_inline && is_fresh {
            ReplyPart::Text(shape.opened_with.clone()).append_to(&mut parts);
        }
        Self {
            shape: Arc::new(shape.clone()),
            format,
            place,
            held: String::new(),
            run: None,
            rejected: 0,
            opening: None,
            is_addressed: false,
            trims: is_fresh && shape.place != Section::Start && !is_inline,
            is_fresh,
            has_text: !is_fresh && place == Section::Content,
            awaits_answer: place == Section::Reasoning,
            last: '\n',
            is_in_code: false,
            calls: 0,
            is_cut: false,
            parts,
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.place == Section::Reasoning
    }

    /// Whether the last text went to separate reasoning or to the markup around it, and not to the answer.
    pub fn is_aside(&self) -> bool {
        self.format == ReasoningFormat::Apart && (self.is_reasoning() || self.awaits_answer)
    }

    pub fn is_in_calls(&self) -> bool {
        self.run.is_some()
    }

    pub fn has_called(&self) -> bool {
        self.calls > 0
    }

    /// If the last text has made it plain that a call is being written: all of that call's text so far.
    pub fn take_opening(&mut self) -> Option<String> {
        self.opening.take()
    }

    /// What has become certain.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        if text.is_empty() {
            return Vec::new();
        }
        self.opening = None;
        self.held.push_str(text);
        while self.step(false).is_ok() {}
        std::mem::take(&mut self.parts)
    }

    /// All that is left after this last text. If a limit has cut the reply, markup that it has only begun is dropped.
    pub fn finish(&mut self, text: &str, is_cut: bool) -> Vec<ReplyPart> {
        self.held.push_str(text);
        while self.step(false).is_ok() {}
        if is_cut {
            let is_markup = match self.run.take() {
                Some(Run { trial: None, .. }) => true,
                Some(run) => {
                    run.tool.is_some() || !run.must_end_reply && !self.shape.markup.openers[run.form].is_empty()
                }
                None => self.held.trim().chars().count() > 1,
            };
            if is_markup {
                self.held.clear();
            }
            self.is_cut = true;
        }
        while self.step(true).is_ok() {}
        std::mem::take(&mut self.parts)
    }

    /// Fails when it has to wait for more text.
    fn step(&mut self, finished: bool) -> Read<()> {
        let held = std::mem::take(&mut self.held);
        let mut text = Cursor { rest: &held, finished };
        let outcome = match (self.run.take(), self.place) {
            (Some(run), _) => self.calls(run, &mut text),
            _ if held.is_empty() => Err(Miss::Short),
            (_, Section::Start) => self.header(&mut text),
            _ => self.body(&mut text),
        };
        let taken = held.len() - text.rest.len();
        self.held = held;
        self.held.drain(..taken);
        outcome
    }

    fn enter(&mut self, place: Section, tag: &str) {
        let is_apart = self.format == ReasoningFormat::Apart;
        if !is_apart {
            ReplyPart::Text(tag.into()).append_to(&mut self.parts);
        }
        self.trims = is_apart && (place == Section::Reasoning || !self.has_text);
        self.awaits_answer |= place == Section::Reasoning;
        self.is_fresh = true;
        self.place = place;
    }

    fn emit(&mut self, text: &str) {
        let text = if self.trims { text.trim_start() } else { text };
        let is_blank = text.trim().is_empty();
        self.trims &= text.is_empty();
        self.is_fresh &= is_blank;
        if self.place == Section::Content {
            self.has_text |= !is_blank;
            self.awaits_answer &= is_blank;
            self.is_in_code ^= text.matches('`').count() % 2 == 1;
            self.last = text.chars().last().unwrap_or(self.last);
        }
        match self.place {
            Section::Hidden => {}
            Section::Reasoning if self.format == ReasoningFormat::Apart => {
                ReplyPart::Reasoning(text.into()).append_to(&mut self.parts);
            }
            _ => ReplyPart::Text(text.into()).append_to(&mut self.parts),
        }
    }

    /// Reads blanks, and then a tag, the start of a call, or text up to where one of those may start.
    fn body(&mut self, text: &mut Cursor) -> Read<()> {
        let whole = text.rest;
        let at = whole.len() - whole.trim_start().len();
        let markup = self.shape.markup.clone();
        let is_apart = self.is_reasoning() && self.format == ReasoningFormat::Apart;
        // Blanks wait for what follows them wherever that may drop them.
        let is_leading = self.is_fresh && !self.has_text && !self.is_reasoning();
        let holds_blanks = is_apart || is_leading || self.shape.is_json || !self.shape.tools.is_empty();
        if at == whole.len() {
            if !holds_blanks || text.finished && !is_apart {
                self.emit(whole);
                text.rest = "";
            }
            return Err(Miss::Short);
        }
        if !holds_blanks && at > 0 {
            self.emit(&whole[..at]);
            text.rest = &whole[at..];
            return Ok(());
        }

        let blanks = &whole[..at];
        let mut ahead = Cursor { rest: &whole[at..], ..*text };
        let Some(mark) = self.mark(&mut ahead, blanks.chars().last().unwrap_or(self.last))? else {
            let next = whole.ceil_char_boundary(at + 1);
            let plain = whole[next..].find(|c| markup.initials.contains(c)).map_or(whole.len(), |length| next + length);
            let end = whole[..plain].trim_end().len();
            self.emit(&whole[..end]);
            self.rejected = 0;
            text.rest = &whole[end..];
            return Ok(());
        };
        if !is_apart && !is_leading && !matches!(mark, Mark::Calls(_) | Mark::Fence) {
            self.emit(blanks);
        }
        match mark {
            Mark::Tag(Section::Reasoning) => self.enter(Section::Reasoning, &markup.tags.open),
            Mark::Tag(place) => self.enter(place, if self.is_reasoning() { &markup.tags.close } else { "" }),
            Mark::Answer => {
                self.enter(Section::Content, if self.is_reasoning() { &markup.tags.close } else { "" });
                self.is_fresh = false;
            }
            Mark::Frame => self.is_fresh = true,
            Mark::Fence => self.trims = true,
            Mark::Calls(form) => {
                // A call that comes before any thought quotes nothing.
                let must_end_reply = markup.forms[form].must_end_reply || self.is_reasoning() && !self.is_fresh;
                let is_quoted = blanks.is_empty() && self.last == '`';
                if !must_end_reply && !is_quoted && !markup.openers[form].is_empty() {
                    self.opening = Some(whole[at..].into());
                }
                self.begin_run(form, None, must_end_reply);
                return Ok(());
            }
        }
        *text = ahead;
        Ok(())
    }

    /// Takes the mark that starts here, after the character `before`. The start of a call is left in the text.
    fn mark(&self, text: &mut Cursor, before: char) -> Read<Option<Mark>> {
        let Shape { markup, tools, .. } = &*self.shape;
        let tags = &markup.tags;
        let is_first = self.is_fresh && !self.has_text;
        if self.shape.is_json && self.place == Section::Content && self.fence(text)? {
            return Ok(Some(Mark::Fence));
        }
        if tags.has_channels || self.place == Section::Hidden {
            return Ok((tags.has_channels && text.eat(&tags.close)?).then_some(Mark::Tag(Section::Start)));
        }
        let is_sure = tags.are_unmistakable();
        // An answer may speak of a tag, after a space or in code.
        let may_open = is_sure || is_first || tags.are_named && before != ' ' && !self.is_in_code;
        if !self.is_reasoning() && may_open && text.eat(&tags.open)? {
            return Ok(Some(Mark::Tag(Section::Reasoning)));
        }
        if (self.is_reasoning() || is_sure || is_first && tags.are_named) && text.eat(&tags.close)? {
            return Ok(Some(Mark::Tag(Section::Content)));
        }
        if !tags.answer.is_empty() && text.eat(tags.answer)? {
            return Ok(Some(Mark::Answer));
        }
        if is_first && !tags.first_line.is_empty() {
            if let Some(rest) = text.rest.strip_prefix(&tags.first_line) {
                text.rest = rest;
                return Ok(Some(Mark::Answer));
            }
            if !text.finished && tags.first_line.starts_with(text.rest) {
                return Err(Miss::Short);
            }
        }
        for frame in tags.frames {
            if text.eat(frame)? {
                return Ok(Some(Mark::Frame));
            }
        }
        for (form, opener) in markup.openers.iter().enumerate().skip(self.rejected) {
            let may_start = !opener.is_empty() || self.is_fresh && !self.is_reasoning();
            if !tools.is_empty() && !self.is_cut && may_start && text.sees(opener)? {
                return Ok(Some(Mark::Calls(form)));
            }
        }
        Ok(None)
    }

    /// Takes the fence that starts the answer, or the one that ends it.
    fn fence(&self, text: &mut Cursor) -> Read<bool> {
        if !self.has_text {
            return text.eat(&format!("{FENCE}json"));
        }
        let mut ahead = *text;
        if !ahead.eat(FENCE)? || !ahead.rest.is_empty() {
            return Ok(false);
        }
        *text = ahead;
        if text.finished { Ok(true) } else { Err(Miss::Short) }
    }

    fn begin_run(&mut self, form: usize, tool: Option<usize>, must_end_reply: bool) {
        self.run =
            Some(Run { form, tool, reader: CallReader::new(tool), must_end_reply, trial: Some((0, Vec::new())) });
    }

    fn calls(&mut self, mut run: Run, text: &mut Cursor) -> Read<()> {
        let shape = self.shape.clone();
        let form = &shape.markup.forms[run.form];
        let is_trial = run.trial.is_some();
        let (read, mut parts) = run.trial.take().unwrap_or_default();
        let mut ahead = Cursor { rest: &text.rest[read..], ..*text };
        let mut outcome = run.reader.read(form, &shape.tools, &mut ahead, &mut parts);
        while run.must_end_reply && outcome.is_ok() && !ahead.is_over() {
            if ahead.rest.trim_start().is_empty() {
                outcome = Err(Miss::Short);
            } else {
                run.reader = CallReader::new(None);
                outcome = run.reader.read(form, &shape.tools, &mut ahead, &mut parts);
            }
        }
        let waits = outcome == Err(Miss::Short) && !text.finished;

        if is_trial {
            let is_certain = if run.must_end_reply { outcome.is_ok() } else { !parts.is_empty() };
            if !is_certain && waits {
                self.run = Some(Run { trial: Some((text.rest.len() - ahead.rest.len(), parts)), ..run });
                return outcome;
            }
            if !is_certain {
                self.rejected = run.form + 1;
                return Ok(());
            }
            if shape.markup.openers[run.form].is_empty() && !run.must_end_reply && run.tool.is_none() {
                self.opening = Some(text.rest.trim_start().into());
            }
            if self.is_reasoning() {
                self.enter(Section::Content, &shape.markup.tags.close);
            }
            self.rejected = 0;
            self.awaits_answer = false;
        }
        for part in parts {
            self.calls += usize::from(matches!(part, ReplyPart::Call(_)));
            if self.calls == 1 || !shape.single_call {
                part.append_to(&mut self.parts);
            }
        }
        *text = ahead;
        if waits {
            self.run = Some(run);
            return outcome;
        }
        // What follows a call that has gone wrong is still its markup.
        let is_broken = outcome.is_err() && (!run.reader.is_between_calls() || form.is_list());
        self.place = if is_broken { Section::Hidden } else { Section::Content };
        self.trims = true;
        self.is_fresh = true;
        Ok(())
    }

    /// Reads the header of one message, in a family with channels.
    fn header(&mut self, text: &mut Cursor) -> Read<()> {
        let shape = self.shape.clone();
        let tags = &shape.markup.tags;
        let mut ahead = *text;
        ahead.eat("<|start|> assistant")?;
        if !(ahead.sees("<|channel|>")? || ahead.sees("to=")?) {
            self.place = Section::Content;
            *text = ahead;
            return Ok(());
        }
        let address = ahead.rest.split(MESSAGE).next().and_then(|header| header.find("to="));
        if let Some(at) = address.filter(|_| !shape.tools.is_empty() && !self.is_addressed) {
            self.opening = Some(ahead.rest[at..].into());
            self.is_addressed = true;
        }
        // A header that is cut off holds nothing for the client.
        let header = ahead.until(MESSAGE)?;
        *text = ahead;
        self.is_addressed = false;

        let recipient = address.and_then(|at| header[at + "to=".len()..].split([' ', '<']).next());
        let name = recipient.map(|name| name.strip_prefix(tags.namespace()).unwrap_or(name));
        let tool = shape.tools.iter().position(|tool| Some(tool.name.as_str()) == name);
        // gpt-oss also writes to the tools that it was trained with, which nobody runs here.
        let is_built_in = recipient.is_some_and(|to| !to.starts_with(tags.namespace()) && !TURN.ends_with(to));
        if tool.is_some() {
            self.enter(Section::Content, "");
            self.begin_run(0, tool, false);
        } else if recipient == Some("self") || header.replace(' ', "").contains("<|channel|>analysis") {
            self.enter(Section::Reasoning, &tags.open);
        } else {
            self.enter(if is_built_in { Section::Hidden } else { Section::Content }, "");
        }
        Ok(())
    }
}
