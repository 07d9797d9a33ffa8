//! OpenAI's Responses, as Codex uses them.

use serde_json::{Value, json};

use crate::chat::weather;
use crate::support::{Server, script, with};

const PATH: &str = "/v1/responses";

fn message(role: &str, text: &str) -> Value {
    json!({"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]})
}

#[test]
fn calls_come_back_in_their_kind_and_namespace_and_are_accepted_as_history() {
    let server = Server::start("llama", &[]);
    let tools = json!([
        {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "weather", "parameters": weather()}]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]);
    let written = "<think>Hm</think>So\n\
        <tool_call>\n{\"name\": \"sky__weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"patch\", \"arguments\": {\"input\": \"+a\"}}\n</tool_call>";
    let request = json!({"input": [message("user", "Hi")], "tools": tools, "store": false, "grammar": script(written)});
    let frames = server.stream(PATH, &request);
    assert!(frames.iter().enumerate().all(|(index, frame)| frame["sequence_number"] == index));
    let of_kind = |kind| frames.iter().filter(move |frame| frame["type"] == format!("response.{kind}"));
    let items: Vec<_> = of_kind("output_item.done").map(|frame| frame["item"].clone()).collect();
    assert!(of_kind("output_item.added").map(|frame| &frame["item"]["id"]).eq(items.iter().map(|item| &item["id"])));
    let [reasoning, text, function, custom] = &items[..] else { panic!("{items:?}") };
    assert_eq!([&reasoning["content"][0]["text"], &text["content"][0]["text"]], ["Hm", "So"]);
    let fields = |item: &Value, keys: [&str; 3]| keys.map(|key| item[key].clone());
    assert_eq!(fields(function, ["namespace", "name", "arguments"]), ["sky", "weather", r#"{"city":"Oslo"}"#]);
    assert_eq!(fields(custom, ["type", "name", "input"]), ["custom_tool_call", "patch", "+a"]);
    let first = &frames[0];
    let last = &frames[frames.len() - 1];
    assert_eq!([&first["type"], &last["type"]], ["response.created", "response.completed"]);
    assert_eq!(json!([last["response"]["id"], last["response"]["output"]]), json!([first["response"]["id"], items]));

    let output = |kind, call: &Value| json!({"type": kind, "call_id": call["call_id"], "output": "Done"});
    let outputs = vec![output("function_call_output", function), output("custom_tool_call_output", custom)];
    let input = [vec![message("user", "Hi")], items.clone(), outputs].concat();
    let next = server.ok(PATH, &with(&request, json!({"input": input})));
    assert_eq!(next["usage"]["input_tokens_details"]["cached_tokens"], last["response"]["usage"]["input_tokens"]);
}

#[test]
fn only_the_leading_developer_messages_are_merged() {
    let template = "{% if messages[0].content == 'A\n\nB' %}\
        {{ raise_exception(messages | map(attribute='content') | join('|')) }}{% endif %}\
        {% for m in messages %}{{ m.content }}{% endfor %}";
    let input = [("developer", "A"), ("developer", "B"), ("user", "C"), ("developer", "D")];
    let request = json!({"input": input.map(|(role, text)| message(role, text))});
    Server::start("llama", &["--chat-template", template]).refuses(PATH, &request, "A\n\nB|C|D");
}

#[test]
fn limits_are_told_as_codex_expects() {
    let server = Server::start("llama", &["-c", "64"]);
    let last = |request| server.stream(PATH, &request).pop().unwrap();
    let cut = last(json!({"input": "Hi", "max_output_tokens": 2, "ignore_eos": true}));
    let ending =
        ["/type", "/response/status", "/response/incomplete_details/reason"].map(|path| cut.pointer(path).unwrap());
    assert_eq!(ending, ["response.completed", "incomplete", "max_output_tokens"]);
    let long = last(json!({"input": "Hi ".repeat(64)}));
    assert_eq!([&long["type"], &long["response"]["error"]["code"]], ["response.failed", "context_length_exceeded"]);
    server.refuses(PATH, &json!({"input": [{"role": "user"}]}), "input[0].content");
    server.refuses(PATH, &json!({"input": "Hi", "previous_response_id": "resp_1"}), "previous_response_id");
}

#[test]
fn a_stored_response_is_continued_by_its_id_or_by_references_to_its_items() {
    let server = Server::start("llama", &[]);
    let ask = |more| server.ok(PATH, &with(&json!({"grammar": script("<think>Hm</think>Yes")}), more));
    let count = |body: Value| server.ok("/v1/responses/input_tokens", &body)["input_tokens"].clone();
    let [first, next] = ["Hi", "Sure?"].map(|text| message("user", text));
    let reply = ask(json!({"input": [first], "instructions": "Only for this turn"}));
    let [thought, answer] = [0, 1].map(|index| &reply["output"][index]);
    let spelled = count(json!({"input": [first, thought, answer, next]}));
    let reference = json!({"type": "item_reference", "id": answer["id"]});
    assert_eq!(count(json!({"input": [first, {"id": thought["id"]}, reference, next]})), spelled);

    let second = ask(json!({"input": "Sure?", "previous_response_id": reply["id"]}));
    assert_eq!(json!([second["usage"]["input_tokens"], second["store"]]), json!([spelled, true]));
    let whole = json!({"input": [first, thought, answer, next, second["output"][0], second["output"][1], next]});
    assert_eq!(count(json!({"input": [next], "previous_response_id": second["id"]})), count(whole));

    let unstored = ask(json!({"input": "Hi", "store": false}));
    server.refuses(PATH, &json!({"input": "Hi", "previous_response_id": unstored["id"]}), "recent responses");
    server.refuses(
        PATH,
        &json!({"input": [{"type": "item_reference", "id": unstored["output"][0]["id"]}]}),
        "input[0].id",
    );
}
