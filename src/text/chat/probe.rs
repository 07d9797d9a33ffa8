//! Finds out what a template can express, by rendering small conversations through it.

use serde_json::{Value, json};

use super::abilities::{Abilities, ToolsShown};
use super::derive::{self, IDS, REPLY, Samples};
use super::form::Form;
use super::history::{definition, for_template};
use super::tags::Tags;
use super::{Markup, Message, Role, ToolCall};
use crate::text::{Chat, ChatTemplate};

const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// How a template takes `reasoning_effort`.
pub struct Efforts {
    pub is_read: bool,
    /// Those that change the prompt, lowest first. Of several with one effect, the highest.
    pub levels: Vec<&'static str>,
    pub refused: Vec<&'static str>,
}

impl Efforts {
    pub fn of(template: &ChatTemplate) -> Self {
        let messages = [json!({"role": "user", "content": "Zone"})];
        let render = |level: &str| {
            let kwargs = json!({"enable_thinking": true, "reasoning_effort": level});
            let chat = Chat { messages: &messages, kwargs: kwargs.as_object(), ..Chat::default() };
            template.render(&chat).ok().map(|prompt| prompt.text)
        };
        let unknown = render("Zlevel");
        let rendered = LEVELS.map(render);
        let counts = |&at: &usize| {
            rendered[at].is_some() && rendered[at] != unknown && !rendered[at + 1..].contains(&rendered[at])
        };
        let levels: Vec<_> = (0..LEVELS.len()).filter(counts).map(|at| LEVELS[at]).collect();
        // `none` switches thinking off and never reaches the template.
        let refused = (1..LEVELS.len()).filter(|&at| rendered[at].is_none() && !levels.is_empty()).map(|at| LEVELS[at]);
        Self { is_read: template.source(false).contains("reasoning_effort"), refused: refused.collect(), levels }
    }
}

/// Renders messages as [`for_template`] writes them under the abilities that are known so far.
struct Probe<'a> {
    template: &'a ChatTemplate,
    able: Abilities,
}

fn say(role: Role, text: &str) -> Message {
    Message::new(role, text)
}

fn calling(calls: &[ToolCall]) -> Message {
    Message { calls: calls.into(), ..say(Role::Assistant, "") }
}

fn result(call: &ToolCall) -> Message {
    Message { call_id: call.id.clone(), name: Some(call.name.clone()), ..say(Role::Tool, "Zresult") }
}

/// Whether the text has these words in this order.
fn has_in_order(text: Option<String>, words: &[&str]) -> bool {
    text.is_some_and(|text| words.iter().try_fold(text.as_str(), |rest, word| Some(rest.split_once(word)?.1)).is_some())
}

impl Probe<'_> {
    fn render_json(&self, messages: &[Value], with_tools: bool, add_generation_prompt: bool) -> Option<String> {
        let tools: Vec<Value> = derive::tools().iter().filter(|_| with_tools).map(definition).collect();
        let mut kwargs = json!({"enable_thinking": true, "datetime": ""});
        if self.able.needs_functions {
            kwargs["functions"] = "".into();
        }
        let chat =
            Chat { messages, tools: &tools, kwargs: kwargs.as_object(), add_generation_prompt, ..Chat::default() };
        self.template.render(&chat).ok().map(|prompt| prompt.text)
    }

    fn render(&self, messages: &[Message], with_tools: bool, add_generation_prompt: bool) -> Option<String> {
        let messages: Vec<Value> = messages.iter().map(|message| for_template(message.clone(), &self.able)).collect();
        self.render_json(&messages, with_tools, add_generation_prompt)
    }

    fn shows(&self, messages: &[Message], words: &[&str]) -> bool {
        let has_tools = messages.iter().any(|message| message.role == Role::Tool || !message.calls.is_empty());
        has_in_order(self.render(messages, has_tools, true), words)
    }

    /// Finds what it does with plain messages.
    fn messages(&mut self) {
        let plain = |content: Value| self.render_json(&[json!({"role": "user", "content": content})], false, true);
        let typed = plain(json!([{"type": "text", "text": "Zone"}])).unwrap_or_default();
        self.able.string_content = has_in_order(plain("Zone".into()), &["Zone"]);
        self.able.typed_content = typed.contains("Zone") && !typed.contains("type");

        let first = || say(Role::User, "Zone");
        let second = || say(Role::User, "Ztwo");
        let system = || say(Role::System, "Zrule");
        let reply = || say(Role::Assistant, REPLY);
        self.able.needs_reasoning = !self.shows(&[first(), reply(), second()], &[REPLY]);
        self.able.empty_reply = true;
        self.able.empty_reply = self.shows(&[first(), say(Role::Assistant, ""), second()], &["Ztwo"]);
        self.able.leading_system = self.shows(&[system(), first()], &["Zrule"]);
        self.able.later_system = self.shows(&[first(), reply(), system(), second()], &["Zone", REPLY, "Zrule", "Ztwo"]);
        self.able.repeated_roles = self.shows(&[first(), second()], &["Zone", "Ztwo"]);
        self.able.starts_without_user = self.shows(&[reply()], &[REPLY]) && self.shows(&[reply(), second()], &[REPLY]);
    }

    /// Finds what it does with reasoning.
    fn reasoning(&mut self) -> Tags {
        let first = || say(Role::User, "Zone");
        let thought = || Message { reasoning: "Zidea".into(), ..say(Role::Assistant, REPLY) };
        let turn = self.render(&[first(), thought()], false, false).unwrap_or_default();
        let prompt = self.render(&[first()], false, true).unwrap_or_default();
        let mut tags = Tags::of(&[self.template.source(false), &turn, &prompt].concat(), turn.split_once("Zidea"));
        let lead = turn.strip_prefix(&prompt).and_then(|rest| rest.split_once(REPLY)).map_or("", |(lead, _)| lead);
        if lead.strip_suffix('\n').is_some_and(|word| !word.is_empty() && word.chars().all(char::is_lowercase)) {
            tags.first_line = lead.into();
        }
        self.able.has_thinking_field = !tags.namespace().is_empty();

        let history = [first(), thought(), say(Role::User, "Ztwo")];
        self.able.keeps_reasoning = self.shows(&history, &["Zidea"]);
        if !self.able.keeps_reasoning && tags.are_named {
            self.able.typed_reasoning = true;
            self.able.typed_reasoning = self.shows(&history, &[&tags.open, "Zidea"]);
            self.able.keeps_reasoning = self.able.typed_reasoning;
        }
        tags
    }

    /// The form in which it writes calls, if it does, under the first of the shapes of message that makes it.
    fn written_form(&mut self, tags: &Tags) -> Option<Form> {
        for (text_arguments, null_content) in [(false, false), (true, false), (false, true), (true, true)] {
            let probe = Self { able: Abilities { text_arguments, null_content, ..self.able }, ..*self };
            let render = |calls: &[ToolCall]| {
                let turn = if calls.is_empty() { say(Role::Assistant, REPLY) } else { calling(calls) };
                probe.render(&[say(Role::User, "Zone"), turn], true, false)
            };
            if let Some(form) = (Samples { render: &render, tags, tokenizer: &self.template.tokenizer }).form() {
                self.able = Abilities { writes_calls: true, ..probe.able };
                return Some(form);
            }
        }
        None
    }

    /// Finds what it does with tools, calls and results.
    fn tools(&mut self, tags: &Tags) -> Form {
        let first = || say(Role::User, "Zone");
        let second = || say(Role::User, "Ztwo");
        let source = self.template.source(true);
        let Some(form) = self.written_form(tags).or_else(|| derive::unwritten(source)) else {
            // A header names the tool, and the message is only its arguments.
            return if tags.has_channels { Form::default() } else { Form::hermes() };
        };
        let in_field =
            [json!({"role": "system", "content": "", "tools": "Zpurpose"}), for_template(first(), &self.able)];
        if has_in_order(self.render(&[first()], true, true), &["Zpurpose"]) {
            self.able.tools = ToolsShown::ByTemplate;
        } else if has_in_order(self.render_json(&in_field, false, true), &["Zpurpose"]) {
            self.able.tools = ToolsShown::InSystemField;
        }

        let calls = derive::simple_calls(2);
        let one = || if self.able.writes_calls { calling(&calls[..1]) } else { say(Role::Assistant, IDS[0]) };
        let both = [first(), calling(&calls), result(&calls[0]), result(&calls[1])];
        self.able = Abilities {
            shows_results: self.shows(&[first(), one(), result(&calls[0])], &["Zresult"]),
            parallel_calls: !self.able.writes_calls || self.shows(&both, &["Zone", "Zvalue", "Zvalue", "Zresult"]),
            user_after_tool: self.shows(&[first(), one(), result(&calls[0]), second()], &["Zresult", "Ztwo"]),
            lone_result: self.shows(&[first(), result(&calls[0])], &["Zresult"]),
            unanswered_call: self.shows(&[first(), one(), second()], &["Ztwo"]),
            ..self.able
        };
        form
    }
}

pub fn probe(template: &ChatTemplate) -> (Abilities, Markup) {
    let source = template.source(true);
    let able = Abilities {
        needs_functions: source.contains("+ functions "),
        short_ids: source.contains("[TOOL_CALLS]"),
        ..Abilities::default()
    };
    let mut probe = Probe { template, able };
    probe.messages();
    let tags = probe.reasoning();
    let form = probe.tools(&tags);
    (probe.able, Markup::new(tags, form, &probe.able, &template.tokenizer))
}
