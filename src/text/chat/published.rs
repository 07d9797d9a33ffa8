//! Checks on the templates that models are published with, which are not in the repository. `SEGNO_TEST_TEMPLATES`
//! names a folder of `.jinja` files: `cargo test --lib published -- --ignored --nocapture`.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use super::tests::{is_allowed, parse, tool, vocabulary};
use super::*;

fn templates() -> Vec<(String, String)> {
    let folder = std::env::var_os("SEGNO_TEST_TEMPLATES").expect("SEGNO_TEST_TEMPLATES names a folder");
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    let mut all: Vec<(String, _)> = paths
        .map(|path| (path.file_stem().unwrap().to_string_lossy().into(), std::fs::read_to_string(path).unwrap()))
        .collect();
    all.sort();
    assert!(!all.is_empty());
    all
}

fn arguments() -> Value {
    json!({"n": 12, "s": "a \"b\"\n‹é", "v": [true, false]})
}

/// Variables for a template.
fn chats() -> Vec<Value> {
    let say = |role, text| json!({"role": role, "content": text});
    let system = say("system", "Be brief.");
    let user = say("user", " Où <b>?\n");
    let reply = say("assistant", "Here.");
    let thought = json!({"role": "assistant", "content": "Here.", "reasoning_content": "Hm"});
    let parts = json!({"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]});
    let call = |id| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments()}});
    let calls = |ids: &[&'static str]| json!({"role": "assistant", "content": "", "tool_calls": ids.iter().copied().map(call).collect::<Value>()});
    let result = |id| json!({"role": "tool", "name": "f", "tool_call_id": id, "content": "{\"ok\": 1}"});
    let a = "call00001";
    let b = "call00002";
    let Tool { name, description, parameters } = tool();
    let tools =
        json!([{"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}]);
    let histories = [
        json!([user]),
        json!([parts]),
        json!([system, user, reply, user]),
        json!([user, thought, user]),
        json!([user, reply, system, user]),
        json!([system, user, calls(&[a]), result(a)]),
        json!([user, calls(&[a, b]), result(a), result(b), reply, user]),
    ];
    let variants = [(json!(null), true), (json!(null), false), (tools.clone(), true), (tools, false)];
    let chat = |messages, (tools, thinks)| json!({"messages": messages, "tools": tools, "enable_thinking": thinks});
    histories.iter().flat_map(|messages| variants.clone().map(|variant| chat(messages, variant))).collect()
}

/// Python escapes HTML in what is added to a `| safe` string, and takes `schema.items` for the method of a dict.
fn without_accidents(outcome: &Value) -> Value {
    json!({"text": outcome["text"].as_str().map(|text| text.replace("&#34;", "\"").replace("Union[]", "bool"))})
}

/// Where Python fails with an error of its own, and not the template's, segno may serve the request.
#[test]
#[ignore = "needs published templates, and Python with jinja2"]
fn published_templates_render_as_in_python() {
    let templates = templates();
    let chats = chats();
    let tokenizer = vocabulary();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/render_templates.py");
    let mut python = Command::new("python3").arg(script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    python.stdin.take().unwrap().write_all(json!([templates, chats]).to_string().as_bytes()).unwrap();
    let expected: Value = serde_json::from_slice(&python.wait_with_output().unwrap().stdout).unwrap();
    let mut compared = 0;
    let mut accidents = Vec::new();
    let mut differences = Vec::new();
    for (name, source) in &templates {
        let template = ChatTemplate::new(source, &tokenizer);
        for (index, chat) in chats.iter().enumerate().filter(|(index, _)| !expected[name][index].is_null()) {
            let list = |key| chat[key].as_array().map_or(&[][..], Vec::as_slice);
            let chat =
                Chat { messages: list("messages"), tools: list("tools"), kwargs: chat.as_object(), ..Chat::default() };
            let found = match template.as_ref().map_err(Clone::clone).and_then(|template| template.render(&chat)) {
                Ok(prompt) => json!({"text": prompt.text}),
                Err(error) => json!({"refusal": error.to_string()}),
            };
            compared += 1;
            if found != expected[name][index] && found == without_accidents(&expected[name][index]) {
                accidents.push(name);
            } else if found != expected[name][index] {
                differences.push(format!("{name}, chat {index}:\n{found}\n{}", expected[name][index]));
            }
        }
    }
    println!("{} templates, {compared} renderings, {} differences", templates.len(), differences.len());
    for same in accidents.chunk_by(|a, b| a == b) {
        println!("{}: {} with Python's accidents", same[0], same.len());
    }
    assert!(compared > 0 && differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
#[ignore = "needs published templates"]
fn published_templates_write_calls_that_are_parsed_and_allowed() {
    let tokenizer = vocabulary();
    let mut failures = Vec::new();
    for (name, source) in templates() {
        let format = ChatFormat::new(ChatTemplate::new(&source, &tokenizer).unwrap());
        let prepare = |messages: &[Message]| {
            let messages = messages.to_vec();
            let tools = vec![tool()];
            let choice = ToolChoice::Required;
            let kwargs = Map::from_iter([("enable_thinking".into(), false.into())]);
            format.prepare(Conversation { messages, tools, choice, ..Conversation::default() }, &kwargs)
        };
        let call =
            ToolCall { id: "call00001".into(), name: "f".into(), arguments: arguments().as_object().unwrap().clone() };
        let messages = [
            Message::new(Role::User, "Question"),
            Message { calls: vec![call], ..Message::new(Role::Assistant, "") },
            Message { call_id: "call00001".into(), ..Message::new(Role::Tool, "Result") },
        ];
        println!("{name}: {:?}", format.abilities.syntax);
        if format.abilities.syntax == Syntax::Generic {
            continue;
        }
        let (Ok((_, shape)), Ok((whole, _))) = (prepare(&messages[..1]), prepare(&messages)) else {
            failures.push(format!("{name}: {:?}", prepare(&messages).err()));
            continue;
        };
        // The call runs from its opening to the token that ends the turn.
        let turn = whole.text.split_once("Question").unwrap().1;
        let openings = ["<tool_call>", "[TOOL_CALLS]", "<|tool_call>", " to=functions", "{\"name\""];
        let endings =
            ["<|im_end|>", "</s>", "<|eot_id|>", "<|call|>", "<|tool_response>", "<turn|>", "<|end_of_text|>", "<sep>"];
        let first = |text: &str, marks: &[&str]| marks.iter().filter_map(|mark| text.find(mark)).min();
        let written = &turn[first(turn, &openings).unwrap()..];
        let written = written[..first(written, &endings).unwrap_or(written.len())].trim_end();
        let parts = parse(&shape, written);
        let is_allowed = is_allowed(&shape, written, &tokenizer);
        if parts != json!([{"f": arguments()}]) || !is_allowed {
            failures.push(format!("{name}: {written:?} gives {parts}; allowed: {is_allowed}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
