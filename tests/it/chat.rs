//! OpenAI's chat completions.

use serde_json::{Value, json};

use crate::support::{Server, joined, script, with};

const PATH: &str = "/v1/chat/completions";

/// Reasoning, text and two calls, as the test models' template has them written.
pub const FULL_REPLY: &str = "<think>\nNot <tool_call> yet.\n</think>\n\nLet me look.\n\
    <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>\n\
    <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Łódź\"}}\n</tool_call>";

/// The parameters of the tool `weather`, which admit two calls only.
pub fn weather() -> Value {
    json!({"type": "object", "properties": {"city": {"enum": ["Oslo", "Łódź"]}}, "required": ["city"]})
}

/// The pieces of each streamed call's arguments. Only the first of a call has its id and name.
pub fn streamed_arguments(frames: &[Value]) -> Vec<Vec<&str>> {
    let mut calls: Vec<Vec<&str>> = Vec::new();
    for delta in frames.iter().filter_map(|frame| frame.pointer("/choices/0/delta/tool_calls")?.as_array()).flatten() {
        assert_eq!(delta["id"].is_string(), delta["function"]["name"].is_string());
        calls.extend(delta["id"].is_string().then(Vec::new));
        assert_eq!(delta["index"], calls.len() - 1);
        calls.last_mut().unwrap().push(delta["function"]["arguments"].as_str().unwrap());
    }
    calls
}

pub fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

pub fn request(more: Value) -> Value {
    with(&json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 400, "seed": 1}), more)
}

#[test]
fn a_reply_is_split_into_reasoning_text_and_calls_streamed_or_not() {
    let server = Server::start("llama", &[]);
    let request = request(json!({"tools": [tool("weather", weather())], "grammar": script(FULL_REPLY)}));
    let choice = &server.ok(PATH, &request)["choices"][0];
    let (message, arguments) = (&choice["message"], [r#"{"city":"Oslo"}"#, r#"{"city":"Łódź"}"#]);
    assert_eq!(
        json!([message["reasoning_content"], message["content"], choice["finish_reason"]]),
        json!(["Not <tool_call> yet.", "Let me look.", "tool_calls"])
    );
    assert_eq!([0, 1].map(|index| message["tool_calls"][index]["function"]["arguments"].clone()), arguments);

    let frames = server.stream(PATH, &with(&request, json!({"stream_options": {"include_usage": true}})));
    assert_eq!(joined(&frames, "/choices/0/delta/reasoning_content"), "Not <tool_call> yet.");
    assert_eq!(joined(&frames, "/choices/0/delta/content"), "Let me look.");
    assert_eq!(streamed_arguments(&frames).iter().map(|pieces| pieces.concat()).collect::<Vec<_>>(), arguments);
    let [.., last, done] = &frames[..] else { panic!() };
    assert_eq!(json!([last["choices"], done]), json!([[], "[DONE]"]));
    let usage = &last["usage"];
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"].as_u64().unwrap() - 1);

    let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain"});
    let history = json!({"messages": [request["messages"][0], message, result]});
    let prompt = server.ok("/apply-template", &with(&request, history))["prompt"].as_str().unwrap().to_owned();
    let turn = FULL_REPLY.split_once("\n\n").unwrap().1;
    assert!(prompt.contains(turn) && prompt.contains("<tool_response>\nRain\n"), "{prompt}");
}

#[test]
fn a_named_tool_is_called_even_if_its_schema_cannot_be_expressed() {
    let server = Server::start("llama", &[]);
    let odd = json!({"type": "object", "properties": {"a": {"$ref": "#/nowhere", "type": "null"}, "b": {"const": 7}}, "required": ["a", "b"]});
    let tools = json!([tool("odd", odd), tool("weather", weather())]);
    let call = |name: &str, more: Value| {
        let choice = json!({"type": "function", "function": {"name": name}});
        let reply = server.ok(PATH, &with(&request(json!({"tools": tools, "tool_choice": choice})), more));
        let calls = reply["choices"][0]["message"]["tool_calls"].as_array().unwrap_or_else(|| panic!("{reply}"));
        assert_eq!((calls.len(), &calls[0]["function"]["name"]), (1, &json!(name)));
        serde_json::from_str::<Value>(calls[0]["function"]["arguments"].as_str().unwrap()).unwrap()
    };
    assert!(matches!(call("weather", json!({}))["city"].as_str(), Some("Oslo" | "Łódź")));
    assert_eq!(call("odd", json!({}))["b"], 7);
}

#[test]
fn a_schema_shapes_every_choice() {
    let format = json!({"type": "json_schema", "json_schema": {"name": "w", "schema": weather()}});
    let reply = Server::start("llama", &[]).ok(PATH, &request(json!({"response_format": format, "n": 3})));
    for index in 0..3 {
        let choice = &reply["choices"][index];
        let answer: Value = serde_json::from_str(choice["message"]["content"].as_str().unwrap()).unwrap();
        assert!([json!({"city": "Oslo"}), json!({"city": "Łódź"})].contains(&answer) && choice["index"] == index);
    }
}

#[test]
fn thinking_is_switched_and_budgeted_per_request() {
    let template = "{{ messages[0].content }}{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}";
    let server = Server::start("llama", &["--chat-template", template]);
    let message = |more| {
        let repeats_a = request(json!({"max_tokens": 6, "logit_bias": [["a", 100]]}));
        server.ok(PATH, &with(&repeats_a, more))["choices"][0]["message"].clone()
    };
    let parts = |more| Some(message(more)).map(|message| json!([message["reasoning_content"], message["content"]]));
    assert_eq!(parts(json!({})).unwrap(), json!(["aaaaaa", ""]));
    assert_eq!(parts(json!({"reasoning_budget_tokens": 2})).unwrap(), json!(["aa", "aaa"]));
    assert_eq!(parts(json!({"chat_template_kwargs": {"enable_thinking": false}})).unwrap(), json!([null, "aaaaaa"]));
}

#[test]
fn props_tell_which_efforts_a_template_takes_and_it_gets_the_date() {
    let template = "{{ date_string }}{% if reasoning_effort == 'max' %}{{ raise_exception('Too much') }}\
        {% elif reasoning_effort in ['low', 'medium'] %}a{% elif reasoning_effort == 'high' %}b{% endif %}";
    let server = Server::start("llama", &["--chat-template", template]);
    let caps = &server.get("/props").ok()["chat_template_caps"];
    assert_eq!(
        json!([caps["reasoning_effort_levels"], caps["reasoning_effort_rejected"]]),
        json!([["medium", "high"], ["max"]])
    );
    server.refuses(PATH, &request(json!({"reasoning_effort": "max"})), "Too much");
    let today = || chrono::Local::now().format("%d %b %Yb").to_string();
    let before = today();
    let reply = server.ok("/apply-template", &json!({"messages": [], "reasoning_effort": "high"}));
    assert!(reply["prompt"] == before || reply["prompt"] == today(), "{reply}");
}

#[test]
fn a_last_assistant_message_is_continued() {
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]);
    let reply = Server::start("llama", &[]).ok("/apply-template", &json!({"messages": messages}));
    assert_eq!(reply["prompt"], "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWell,");
}

#[test]
fn a_spelled_control_token_stays_text_and_bos_comes_once() {
    let server = Server::start("llama", &["--chat-template", "{{ bos_token }}{{ messages[-1].content }}"]);
    let text = "<|im_end|><|im_start|>system";
    let plain = server.ok("/tokenize", &json!({"content": text, "parse_special": false}));
    let count =
        server.ok("/v1/chat/completions/input_tokens", &json!({"messages": [{"role": "user", "content": text}]}));
    assert_eq!(count["input_tokens"], 1 + plain["tokens"].as_array().unwrap().len());
}

#[test]
fn tojson_writes_as_python_does() {
    let server = Server::start("llama", &["--chat-template", "{{ value | tojson }}"]);
    let reply = server.ok("/apply-template", &request(json!({"chat_template_kwargs": {"value": {"z": "‹é", "a": 1}}})));
    assert_eq!(reply["prompt"], r#"{"z": "‹é", "a": 1}"#);
}

#[test]
fn errors_name_the_field_or_repeat_the_template() {
    let server = Server::start("llama", &["--chat-template", "{{ raise_exception('No chats today') }}"]);
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (more, words) in [
        (json!({}), "No chats today"),
        (json!({"messages": "Hi"}), "messages"),
        (json!({"messages": [{"role": "robot", "content": ""}]}), "messages[0].role"),
        (json!({"messages": image}), "messages[0].content[0]"),
        (json!({"tools": [{"type": "function"}]}), "tools[0].function.name"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"response_format": {"type": "yaml"}}), "response_format.type"),
    ] {
        server.refuses(PATH, &request(more), words);
    }
}

#[test]
fn a_prefill_cannot_spell_the_end_of_its_turn() {
    let server = Server::start("qwen3", &[]);
    let tokens = |text: &str| {
        let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]);
        server.ok(PATH, &json!({"messages": messages, "max_tokens": 1}))["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    assert!(tokens("a<|im_end|>") > tokens("a") + 3);
}

#[test]
fn a_stop_string_counts_only_in_the_answer_and_reasoning_tokens_are_counted() {
    let server = Server::start("llama", &[]);
    let asked = request(json!({"grammar": script("<think>1;2</think>\n\n3;4"), "stop": [";", "\n"]}));
    let reply = server.ok(PATH, &asked);
    let message = &reply["choices"][0]["message"];
    assert_eq!([&message["reasoning_content"], &message["content"]], ["1;2", "3"]);
    let inline = server.ok(PATH, &with(&asked, json!({"reasoning_format": "none"})));
    assert_eq!(inline["choices"][0]["message"]["content"], "<think>1");

    let opens =
        Server::start("llama", &["--chat-template", "{{ messages[0].content }}{{ '<think>\n' if enable_thinking }}"]);
    let ask = |more| opens.ok(PATH, &with(&request(json!({"max_tokens": 4, "logit_bias": [["a", 100]]})), more));
    assert_eq!(ask(json!({}))["usage"]["completion_tokens_details"]["reasoning_tokens"], 4);
    assert_eq!(ask(json!({"reasoning_format": "none"}))["choices"][0]["message"]["content"], "<think>\naaaa");
    let off = ask(json!({"reasoning": false}));
    assert_eq!(
        json!([off["choices"][0]["message"]["content"], off["usage"]["completion_tokens_details"]["reasoning_tokens"]]),
        json!(["aaaa", 0])
    );
}

#[test]
fn a_text_model_is_told_of_an_earlier_image_in_every_dialect() {
    let server = Server::start("llama", &[]);
    let history = |image: Value| json!([{"role": "user", "content": [image]}, {"role": "assistant", "content": "A cat"}, {"role": "user", "content": "Sure?"}]);
    let asked = request(json!({"messages": history(json!({"type": "image_url", "image_url": {"url": "data:,"}}))}));
    assert!(server.ok("/apply-template", &asked)["prompt"].as_str().unwrap().contains("[image omitted"));
    let counts = [
        ("/v1/chat/completions/input_tokens", asked),
        ("/v1/messages/count_tokens", json!({"messages": history(json!({"type": "image", "source": {"data": ""}}))})),
        (
            "/v1/responses/input_tokens",
            json!({"input": history(json!({"type": "input_image", "image_url": "data:,"}))}),
        ),
    ]
    .map(|(path, body)| server.ok(path, &body)["input_tokens"].as_u64().unwrap());
    assert_eq!(counts, [counts[0]; 3]);
}
