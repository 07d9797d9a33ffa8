//! Puts a conversation into the forms that a template accepts. How a message is rewritten never depends on a later
//! turn, so that a growing conversation keeps its prefix.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::{Abilities, Message, Role, Syntax, Tool, ToolCall};

/// The messages and tools for the template.
pub fn adapt(mut messages: Vec<Message>, tools: &[Tool], runs: bool, able: &Abilities) -> (Vec<Value>, Vec<Value>) {
    let mut tools: Vec<Value> = tools.iter().map(definition).collect();
    name_results(&mut messages);
    let leading = messages.iter().take_while(|message| message.role == Role::System).count();
    let mut system: Vec<String> = messages.drain(..leading).map(|message| message.content).collect();
    if able.syntax == Syntax::Generic && !tools.is_empty() {
        system.push(describe(&std::mem::take(&mut tools)));
    } else if able.syntax != Syntax::Generic && !able.parallel_calls {
        messages = one_call_a_turn(messages);
    }
    let system = (!system.is_empty()).then(|| Message::new(Role::System, system.join("\n\n")));

    let mut adapted: Vec<Message> = Vec::new();
    let mut last_was_recast = false;
    for mut message in system.into_iter().chain(messages) {
        let shows_system = if adapted.is_empty() { able.leading_system } else { able.later_system };
        let recast = match message.role {
            Role::System => !shows_system,
            Role::Tool => able.syntax == Syntax::Generic,
            Role::User | Role::Assistant => false,
        };
        if able.syntax == Syntax::Generic {
            spell_out(&mut message);
        }
        if recast {
            message = Message::new(Role::User, message.content);
        }
        let ours_to_merge = recast || last_was_recast || runs && !able.repeated_roles;
        let joins = |last: &Message| match (last.role, message.role) {
            (Role::User, Role::User) => ours_to_merge,
            (Role::Assistant, Role::Assistant) => ours_to_merge && last.calls.is_empty(),
            (Role::Tool, Role::User) => (recast || runs) && !able.user_after_tool,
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
    (adapted.into_iter().map(|message| for_template(message, able)).collect(), tools)
}

fn definition(Tool { name, description, parameters }: &Tool) -> Value {
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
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

/// Instructions for a model whose template knows no tools.
fn describe(tools: &[Value]) -> String {
    let lines: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    format!(
        "You can call these tools. Each line gives one, with a JSON Schema of its arguments.\n{lines}\n\
         To call a tool, write this and nothing after it:\n\
         <tool_call>\n{{\"name\": \"the tool's name\", \"arguments\": {{...}}}}\n</tool_call>\n\
         The result comes back inside <tool_response> tags. If you need no tool, answer in plain text."
    )
}

/// Writes calls and results into the content, as [`describe`] announces them.
fn spell_out(message: &mut Message) {
    for ToolCall { name, arguments, .. } in message.calls.drain(..) {
        let gap = if message.content.is_empty() { "" } else { "\n" };
        let name = Value::from(name);
        let arguments = Value::from(arguments);
        message.content += &format!("{gap}<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>");
    }
    if message.role == Role::Tool {
        message.content = format!("<tool_response>\n{}\n</tool_response>", message.content);
    }
}

/// Mistral's ids are nine letters and digits. Those that the parser hands out end with the model's own.
fn short_id(id: &str) -> String {
    let own = id.rsplit('_').next().filter(|id| super::calls::is_mistral_id(id));
    own.map_or_else(|| format!("{:09x}", xxh3_64(id.as_bytes()) >> 28), String::from)
}

fn for_template(message: Message, able: &Abilities) -> Value {
    let Message { role, mut content, mut reasoning, calls, call_id, name } = message;
    let id = |id: String| if able.syntax.is_mistral() { short_id(&id) } else { id };
    if able.syntax == Syntax::Harmony && !calls.is_empty() && !reasoning.is_empty() && !content.is_empty() {
        // Its template has one place for what precedes a call, and refuses two texts.
        reasoning.extend(["\n\n", &std::mem::take(&mut content)]);
    }
    if role == Role::Assistant && content.is_empty() && calls.is_empty() && !able.empty_reply {
        content.push(' ');
    }
    let mut json = json!({"role": format!("{role:?}").to_lowercase()});
    json["content"] = if able.typed_reasoning && !reasoning.is_empty() {
        json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}])
    } else if able.typed_content && !able.string_content {
        json!([{"type": "text", "text": content}])
    } else {
        content.into()
    };
    if !reasoning.is_empty() {
        json[if able.syntax == Syntax::Harmony { "thinking" } else { "reasoning_content" }] = reasoning.into();
    }
    if let Some(name) = name {
        json["name"] = name.into();
    }
    if role == Role::Tool {
        json["tool_call_id"] = id(call_id).into();
    }
    if !calls.is_empty() {
        let call = |call: ToolCall| json!({"id": id(call.id), "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
        json["tool_calls"] = calls.into_iter().map(call).collect();
    }
    json
}
