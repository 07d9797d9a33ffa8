//! The grammars of a reply: of calls alone, from where one opens, or of a whole reply that must be a call or an answer.

mod tagged;
mod values;
mod writer;

use serde_json::Value;

use self::writer::{BLANKS, Writer, quote};
use super::form::{Arguments, Form, NAME};
use super::tags::{FENCE, MESSAGE, TURN};
use super::{Section, Shape, Tool};

/// Lark, in which `@answer` stands for the caller's constraint and `@schemaN` for `schemas[N]`.
#[derive(Debug, Clone, PartialEq)]
pub struct Grammar {
    pub lark: String,
    /// Each is of one string or number.
    pub schemas: Vec<Value>,
}

impl Shape {
    /// One run of calls to `tools`, from the start of what [`super::Parser::take_opening`] gives.
    pub fn call_grammar(&self, tools: &[Tool]) -> Grammar {
        let mut writer = Writer::new(&self.markup);
        let mut runs = Vec::new();
        if self.markup.tags.has_channels {
            let [message, channel] = [MESSAGE, "<|channel|>"].map(|mark| writer.markup(mark));
            runs.push(writer.addressed(tools));
            runs.push(format!("\"to\" \"=\" /self|user|commentary|assistant/ ({message} | {channel})"));
        } else {
            for form in self.markup.forms.iter().filter(|form| !form.must_end_reply) {
                let run = writer.run(form, tools, form.is_list() && !self.single_call);
                // The parser waits for this, and then starts another run.
                let between = if form.is_list() || form.between.trim().is_empty() { "" } else { &form.between };
                runs.push(format!("{run} {}?", writer.markup(between)));
            }
        }
        writer.finish(&format!("({}) {BLANKS}", runs.join(" | ")))
    }

    /// Reasoning if any, then an answer or calls to `tools`, or only the latter if it must call. Empty if that needs no
    /// more than the answer's own constraint.
    pub fn reply_grammar(&self, tools: &[Tool]) -> Option<Grammar> {
        let tags = &self.markup.tags;
        let mut writer = Writer::new(&self.markup);
        let thinks = self.place == Section::Reasoning || self.place == Section::Start && self.may_think;
        let answer = if self.place == Section::Content { "" } else { tags.answer };
        if !thinks && answer.is_empty() && tools.is_empty() && !self.is_json {
            return None;
        }
        let frames: String = tags.frames.iter().map(|frame| format!("({})? ", writer.markup(frame))).collect();
        let answer = format!("({}){}", writer.markup(answer), if tags.has_channels { "" } else { "?" });
        let fenced = format!(r#"| "{FENCE}json\n" @answer "\n{FENCE}""#);
        let fenced = if self.is_json { &fenced } else { "" };
        let mut bodies = Vec::from_iter((!self.must_call).then(|| format!("{answer} (@answer {fenced})")));
        if !tools.is_empty() && tags.has_channels {
            let channel = writer.markup("<|channel|>commentary");
            let channel = if tags.namespace().is_empty() { String::new() } else { format!("({channel})?") };
            bodies.push(format!("{channel} \" \" {}", writer.addressed(tools)));
        } else if !tools.is_empty() {
            let repeats = self.markup.parallel_calls && !self.single_call;
            let no_answer = if frames.is_empty() { String::new() } else { format!("{answer} {frames}") };
            bodies.push(format!("{no_answer} {}", writer.run(&self.markup.forms[0], tools, repeats)));
        }
        let mut reasoning = String::new();
        if thinks {
            let after = if tags.has_channels { writer.markup(TURN) } else { format!(r"/\n{{1,2}}/? {frames}") };
            reasoning = format!("{} {after}", writer.until(&tags.close));
            if self.place == Section::Start {
                reasoning = format!("({} {reasoning})?", writer.markup(&tags.open));
            }
        }
        Some(writer.finish(&format!("{reasoning} ({}) {frames}", bodies.join(" | "))))
    }
}

impl<'a> Writer<'a> {
    fn run(&mut self, form: &'a Form, tools: &'a [Tool], repeats: bool) -> String {
        let (lead, named) = form.head.split_at(form.head.find(NAME).unwrap_or(0));
        let calls: Vec<_> = tools.iter().map(|tool| self.call(form, named, tool)).collect();
        let calls = self.rule(&calls.join(" | "));
        let call = format!("{} {calls}", self.pattern(lead, ""));
        let [open, between, close] = [&form.open, &form.between, &form.close].map(|markup| self.spaced(markup));
        let more = if repeats { format!("({between} {call})*") } else { String::new() };
        let open = if form.open.is_empty() { "" } else { &open };
        let close = if form.close.is_empty() { "" } else { &close };
        format!("{open} {call} {more} {close}")
    }

    /// A message to one of the tools, from its address on.
    fn addressed(&mut self, tools: &'a [Tool]) -> String {
        let form = &self.family.forms[0];
        let namespace = self.family.tags.namespace();
        let [channel, constrain, message] = ["<|channel|>", "<|constrain|>", MESSAGE].map(|mark| self.markup(mark));
        let details = format!(r#"({channel} " "? /commentary|analysis/)? (" " ({constrain} / {{1,2}}/?)? "json")?"#);
        let header = self.rule(&format!("{} {message} {BLANKS}", if namespace.is_empty() { "" } else { &details }));
        let call = |tool: &'a Tool| {
            format!("{} {header} {}", quote(&format!("{namespace}{}", tool.name)), self.call(form, &form.head, tool))
        };
        format!("\"to\" \"=\" ({})", tools.iter().map(call).collect::<Vec<_>>().join(" | "))
    }

    /// `head`, the arguments and the tail of one tool's call.
    fn call(&mut self, form: &'a Form, head: &str, tool: &'a Tool) -> String {
        self.begin_tool(tool);
        let head = self.pattern(head.trim_end(), &tool.name);
        let mut tail = self.pattern(&form.tail, &tool.name);
        if let Arguments::Tagged(tagged) = &form.arguments {
            return format!("{head} {}", self.tagged_arguments(tagged, &tool.parameters, &form.tail));
        }
        // An id that follows the arguments may be left out.
        if let Some(brace) = form.envelope().and(form.tail.find('}')).filter(|&at| !form.tail[..at].trim().is_empty()) {
            tail = format!("({tail} | {})", self.markup(&form.tail[brace..]));
        }
        format!("{head} {BLANKS} {} {BLANKS} {tail}", self.arguments(&form.arguments, &tool.parameters))
    }
}
