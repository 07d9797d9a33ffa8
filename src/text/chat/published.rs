//! Checks on the templates that models are published with, which are not in the repository. `SEGNO_TEST_TEMPLATES`
//! names a folder of `.jinja` files: `cargo test --lib published -- --ignored --nocapture`.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use super::tests::{Speaker, parse, parse_as, shape, tool, vocabulary, vocabulary_with};
use super::*;
use crate::text::Tokenizer;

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

/// Bytes, and as control tokens the tags in a template that look like them.
fn vocabulary_of(source: &str) -> Arc<Tokenizer> {
    let tags =
        source.match_indices(['<', '[']).filter_map(|(at, _)| Some(&source[at..][..form::tag_length(&source[at..])?]));
    let is_control =
        |tag: &&str| tag.contains(['|', '｜', '[']) && !tag.contains([' ', '\'', '{']) && !tag.contains("DSML");
    let parts = ["｜DSML｜", "]<]minimax[>[", "<|\"|>", "[e~[", "<|constrain|>"]
        .into_iter()
        .filter(|part| source.contains(part));
    let mut controls: Vec<_> = tags.filter(is_control).chain(parts).collect();
    controls.sort_unstable();
    controls.dedup();
    vocabulary_with(&controls)
}

#[test]
#[ignore = "needs published templates"]
fn published_templates_write_calls_that_are_parsed_and_allowed() {
    let mut failures = Vec::new();
    // As a tag, the key `s` would end the reply.
    let renamed = tool().parameters.to_string().replace("\"s\"", "\"text\"");
    let tool = || Tool { parameters: serde_json::from_str(&renamed).unwrap(), ..tool() };
    for (name, source) in templates() {
        let tokenizer = vocabulary_of(&source);
        let format = ChatFormat::new(ChatTemplate::new(&source, &tokenizer).unwrap());
        let Abilities { writes_calls, tools, .. } = format.abilities;
        let form = &format.markup.forms[0];
        let kind = match (writes_calls, tools) {
            (true, _) => "derived",
            (false, abilities::ToolsShown::Described) => "taught",
            (false, _) => "known by a sign",
        };
        println!("{name}: {kind}: {form:?}");
        let prepare = |messages: &[Message]| {
            let conversation =
                Conversation { messages: messages.into(), tools: vec![tool()], ..Conversation::default() };
            format.prepare(conversation, &Map::new())
        };
        let user = || Message::new(Role::User, "Question");
        if prepare(&[user()]).is_err() {
            println!("{name}: takes no chat");
            continue;
        }
        let arguments = json!({"n": 12, "text": "a b ‹é", "v": [true, false]});
        let calls =
            [ToolCall { id: "call00001".into(), name: "f".into(), arguments: arguments.as_object().unwrap().clone() }];
        let call = || Message { calls: calls.to_vec(), ..Message::new(Role::Assistant, "") };
        let result = || Message { call_id: "call00001".into(), ..Message::new(Role::Tool, "Result") };
        let system = || Message::new(Role::System, "Rule");
        for history in [
            vec![user(), call(), result(), user(), user()],
            vec![system(), call(), result()],
            vec![system(), result(), user(), call(), user(), system(), result()],
        ] {
            if !prepare(&history).is_ok_and(|(prompt, _)| prompt.text.contains("Result")) {
                failures
                    .push(format!("{name}: loses a result: {:?}", prepare(&history).map(|(prompt, _)| prompt.text)));
            }
        }

        let mut text = form.write(&calls, str::to_owned);
        if writes_calls {
            let render = |calls: &[ToolCall]| {
                let turn = if calls.is_empty() { Message::new(Role::Assistant, derive::REPLY) } else { call() };
                let chat = Chat { add_generation_prompt: false, ..Chat::default() };
                Some(format.render(&[user(), turn], &[tool()], &format.abilities, chat).ok()?.prompt.text)
            };
            text = derive::Samples { render: &render, tags: &format.markup.tags, tokenizer: &tokenizer }
                .written(&calls)
                .unwrap_or(text);
        }
        text = text.trim().into();
        // DeepSeek R1's closes only a run of several calls.
        if !text.ends_with(form.close.trim()) {
            text += &form.close;
        }
        if format.markup.tags.has_channels {
            text = format!(" to={}f<|message|>{text}", format.markup.tags.namespace());
        }
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let shape = Shape { place: Section::Start, ..shape(&format, vec![tool()], choice) };
            let parts = parse(&shape, &text);
            let written = Speaker::new(&shape, &tokenizer).writes(&text);
            if parts != json!([{"f": arguments}]) || written != format!("{text}</s>") {
                failures.push(format!("{name}: {text:?} gives {parts}; allowed: {written:?}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// `SEGNO_TEST_REPLIES` names a file with a case on each line: the `name` and `source` of a template, `tools`, `kwargs`,
/// a `begun` message, `inline`, `json`, the model's `text`, and the `reasoning`, `content` and `calls` that are expected of it.
/// Outer blanks do not count. It prints each difference, and a count for each template.
#[test]
#[ignore = "needs recorded replies"]
fn recorded_replies_are_parsed() {
    let path = std::env::var_os("SEGNO_TEST_REPLIES").expect("SEGNO_TEST_REPLIES names a file");
    let cases = std::fs::read_to_string(path).unwrap();
    let cases: Vec<Value> = cases.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut right = 0;
    for same in cases.chunk_by(|a, b| a["source"] == b["source"]) {
        let source = text(&same[0]["source"]);
        let format = ChatFormat::new(ChatTemplate::new(&source, &vocabulary_of(&source)).unwrap());
        let is_right = |case: &&Value| {
            let tool = |tool: &Value| Tool {
                name: text(&tool["name"]),
                description: "A tool".into(),
                parameters: tool["parameters"].clone(),
            };
            let tools = case["tools"].as_array().unwrap().iter().map(tool).collect();
            let mut conversation =
                Conversation { messages: vec![Message::new(Role::User, "Hi")], tools, ..Conversation::default() };
            if case["begun"].is_object() {
                conversation.messages.push(Message {
                    reasoning: text(&case["begun"]["reasoning"]),
                    ..Message::new(Role::Assistant, text(&case["begun"]["content"]))
                });
                conversation.ending = Ending::Continue;
            }
            let Ok((_, shape)) = format.prepare(conversation, case["kwargs"].as_object().unwrap()) else {
                return false;
            };
            let how = if case["inline"] == true { ReasoningFormat::Inline } else { ReasoningFormat::Apart };
            let shape = Shape { is_json: case["json"] == true, ..shape };
            let mut reasoning = String::new();
            let mut content = String::new();
            let mut calls = Vec::new();
            for part in parse_as(&shape, &text(&case["text"]), how, false).as_array().unwrap() {
                content += &text(part);
                reasoning += &text(&part["reasoning"]);
                calls.extend((part.is_object() && part["reasoning"].is_null()).then(|| part.clone()));
            }
            let found = json!([reasoning.trim(), content.trim(), calls]);
            let expected = json!([text(&case["reasoning"]).trim(), text(&case["content"]).trim(), case["calls"]]);
            if found != expected {
                println!("  {}\n    found    {found}\n    expected {expected}", case["text"]);
            }
            found == expected
        };
        let count = same.iter().filter(is_right).count();
        println!("{}: {count} of {}", same[0]["name"], same.len());
        right += count;
    }
    println!("{right} of {}", cases.len());
    assert!(!cases.is_empty() && right == cases.len(), "some replies are read otherwise than expected");
}
