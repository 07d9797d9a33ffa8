//! Puts a conversation into the forms that a template accepts. How a message is rewritten never depends on a later
//! turn, so that a growing conversation keeps its prefix.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::abilities::ToolsShown;
use super::form::Form;
use super::{Abilities, Markup, Message, Role, Tool, ToolCall};
use crate::text::template::verbatim;

/// Stands for the user's first turn in a history that has lost it.
const NO_START: &str = "(The start of this conversation is left out.)";
const NO_RESULT: &str = "(This call has no result.)";

/// The messages and tools for the template.
pub fn adapt(messages: &[Message], tools: &[Tool], able: &Abilities, markup: &Markup) -> (Vec<Value>, Vec<Value>) {
    let mut messages = messages.to_vec();
    let mut tools: Vec<Value> = tools.iter().map(definition).collect();
    let form = if markup.tags.has_channels { &Form::hermes() } else { &markup.forms[0] };
    name_results(&mut messages);
    let leading = messages.iter().take_while(|message| message.role == Role::System).count();
    let mut system: Vec<String> = messages.drain(..leading).map(|message| message.content).collect();
    let mut in_field = None;
    match able.tools {
        _ if tools.is_empty() => {}
        ToolsShown::ByTemplate => {}
        ToolsShown::InSystemField => {
            in_field = Some(tools.drain(..).map(|mut tool| tool["function"].take()).collect::<Value>().to_string());
            system.resize(system.len().max(1), String::new());
        }
        ToolsShown::Described => system.push(describe(&std::mem::take(&mut tools), form, able)),
    }
    if able.writes_calls && !able.unanswered_call {
        messages = answer_every_turn(messages);
    }
    if able.writes_calls && !able.parallel_calls {
        messages = one_call_a_turn(messages);
    }
    let system = (!system.is_empty()).then(|| Message::new(Role::System, system.join("\n\n")));
    let starts_with_user = messages.first().is_some_and(|first| first.role == Role::User && !is_result(&first.content));
    let has_user =
        starts_with_user || system.is_some() && !able.leading_system || system.is_none() && messages.is_empty();
    let start = (!has_user && !able.starts_without_user).then(|| Message::new(Role::User, NO_START));

    let mut adapted: Vec<Message> = Vec::new();
    let mut last_was_recast = false;
    let mut has_open_calls = false;
    for mut message in system.into_iter().chain(start).chain(messages) {
        let shows_system = if adapted.is_empty() { able.leading_system } else { able.later_system };
        let recast = match message.role {
            Role::System => !shows_system,
            Role::Tool => !able.shows_results || !has_open_calls && !able.lone_result,
            Role::User | Role::Assistant => false,
        };
        has_open_calls = !message.calls.is_empty() || has_open_calls && message.role == Role::Tool;
        if !able.writes_calls && !message.calls.is_empty() {
            let gap = if message.content.is_empty() { "" } else { "\n" };
            message.content.extend([gap, &form.write(&std::mem::take(&mut message.calls), verbatim)]);
        }
        if recast && message.role == Role::Tool {
            message.content = format!("<tool_response>\n{}\n</tool_response>", message.content);
        }
        if recast {
            message = Message::new(Role::User, message.content);
        }
        let ours_to_merge = recast || last_was_recast || !able.repeated_roles;
        let joins = |last: &Message| match (last.role, message.role) {
            (Role::User, Role::User) => ours_to_merge,
            (Role::Assistant, Role::Assistant) => ours_to_merge && last.calls.is_empty(),
            (Role::Tool, Role::User) => !able.user_after_tool,
            _ => false,
        };
        match adapted.last_mut().filter(|last| joins(last)) {
            Some(last) => {
                last.content.extend(["\n\n", &message.content]);
                last.calls = message.calls;
            }
            None => adapted.push(message),
        }
        last_was_recast = recast;
    }
    // Most templates fail on no messages at all.
    if adapted.is_empty() {
        adapted.push(Message::default());
    }
    let mut messages: Vec<Value> = adapted.into_iter().map(|message| for_template(message, able)).collect();
    if let Some(tools) = in_field {
        messages[0]["tools"] = tools.into();
    }
    (messages, tools)
}

pub fn definition(Tool { name, description, parameters }: &Tool) -> Value {
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

/// Templates do not count a result that a client has written into a user's message as the user's words.
fn is_result(content: &str) -> bool {
    content.trim_start().starts_with("<tool_response>")
}

/// Gives a result to the calls of a turn that was interrupted.
fn answer_every_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut answered: Vec<Message> = Vec::new();
    for message in messages {
        let open = answered.last().filter(|_| message.role != Role::Tool).map(|last| last.calls.clone());
        for ToolCall { id, name, .. } in open.unwrap_or_default() {
            answered.push(Message { call_id: id, name: Some(name), ..Message::new(Role::Tool, NO_RESULT) });
        }
        answered.push(message);
    }
    answered
}

/// Many templates show a result under its tool's name, which clients leave out.
fn name_results(messages: &mut [Message]) {
    let mut names = HashMap::new();
    for message in messages {
        names.extend(message.calls.iter().map(|call| (call.id.clone(), call.name.clone())));
        if message.role == Role::Tool && message.name.is_none() {
            message.name = names.get(&message.call_id).cloned();
        }
    }
}

/// Turns a turn of several calls into a turn for each, followed by its result.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut rest = VecDeque::from(messages);
    let mut turns = Vec::new();
    while let Some(mut message) = rest.pop_front() {
        if message.calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let mut results: Vec<_> = std::iter::from_fn(|| rest.pop_front_if(|next| next.role == Role::Tool)).collect();
        let calls = std::mem::take(&mut message.calls);
        let order: HashMap<_, _> = calls.iter().enumerate().map(|(index, call)| (call.id.clone(), index)).collect();
        results.sort_by_key(|result| order.get(&result.call_id).copied());
        let mut results = results.into_iter();
        for call in calls {
            let turn = std::mem::replace(&mut message, Message::new(Role::Assistant, ""));
            turns.push(Message { calls: vec![call], ..turn });
            turns.extend(results.next());
        }
        turns.extend(results);
    }
    turns
}

/// Instructions for a model whose template shows no tools.
fn describe(tools: &[Value], form: &Form, able: &Abilities) -> String {
    let lines: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let arguments = [("its argument".to_owned(), "the value".into())].into_iter().collect();
    let example =
        form.write(&[ToolCall { id: "123456789".into(), name: "the tool's name".into(), arguments }], verbatim);
    let example = example.replace(r#"{"its argument": "the value"}"#, "{...}");
    let results = if able.shows_results { "" } else { "The result comes back inside <tool_response> tags. " };
    format!(
        "You can call these tools. Each line gives one, with a JSON Schema of its arguments.\n{lines}\n\
         To call a tool, write this and nothing after it:\n{example}\n\
         {results}If you need no tool, answer in plain text."
    )
}

/// Mistral's ids are nine letters and digits. Those that the parser hands out end with the model's own.
fn short_id(id: &str) -> String {
    let own = id.rsplit('_').next().filter(|id| super::calls::is_short_id(id));
    own.map_or_else(|| format!("{:09x}", xxh3_64(id.as_bytes()) >> 28), String::from)
}

pub fn for_template(message: Message, able: &Abilities) -> Value {
    let Message { role, mut content, mut reasoning, calls, call_id, name } = message;
    let id = |id: String| if able.short_ids { short_id(&id) } else { id };
    if able.has_thinking_field && !calls.is_empty() && !reasoning.is_empty() && !content.is_empty() {
        // Its template has one place for what precedes a call, and refuses two texts.
        reasoning.extend(["\n\n", &std::mem::take(&mut content)]);
    }
    if role == Role::Assistant && content.is_empty() && calls.is_empty() && !able.empty_reply {
        content.push(' ');
    }
    let mut json = json!({"role": format!("{role:?}").to_lowercase()});
    json["content"] = if able.null_content && content.is_empty() && !calls.is_empty() {
        Value::Null
    } else if able.typed_reasoning && !reasoning.is_empty() {
        json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}])
    } else if able.typed_content && !able.string_content {
        json!([{"type": "text", "text": content}])
    } else {
        content.into()
    };
    if !reasoning.is_empty() || able.needs_reasoning && role == Role::Assistant {
        json[if able.has_thinking_field { "thinking" } else { "reasoning_content" }] = reasoning.into();
    }
    if let Some(name) = name {
        json["name"] = name.into();
    }
    if role == Role::Tool {
        json["tool_call_id"] = id(call_id).into();
    }
    if !calls.is_empty() {
        let call = |call: ToolCall| {
            let arguments = Value::from(call.arguments);
            let arguments = if able.text_arguments { arguments.to_string().into() } else { arguments };
            json!({"id": id(call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}})
        };
        json["tool_calls"] = calls.into_iter().map(call).collect();
    }
    json
}
