//! Anthropic's Messages, as Claude Code uses them.

use serde_json::{Value, json};

use crate::chat::{FULL_REPLY, weather};
use crate::support::{Server, joined, script, with};

const PATH: &str = "/v1/messages?beta=true";

fn request(more: Value) -> Value {
    let base = json!({
        "model": "claude", "max_tokens": 32000, "thinking": {"type": "adaptive"}, "metadata": {"user_id": "u"},
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"name": "weather", "input_schema": weather()}, {"type": "web_search_20250305", "name": "web_search"}],
    });
    with(&base, more)
}

fn blocks(text: &str) -> Value {
    json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}])
}

/// The prompt that a request becomes. Only the OpenAI routes show it, so it is read from a saved slot.
fn prompt(flags: &[&str], request: &Value) -> String {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::start("llama", &[flags, &["--slot-save-path", folder.path().to_str().unwrap()]].concat());
    server.ok(PATH, &with(request, json!({"max_tokens": 1, "id_slot": 0})));
    let count = server.ok("/slots/0?action=save", &json!({"filename": "a"}))["n_saved"].as_u64().unwrap() as usize;
    let file = std::fs::read(folder.path().join("a")).unwrap();
    let tokens: Vec<_> = file[12..].as_chunks().0[..count].iter().copied().map(u32::from_le_bytes).collect();
    server.ok("/detokenize", &json!({"tokens": tokens}))["content"].as_str().unwrap().into()
}

#[test]
fn a_stream_has_named_events_and_blocks_without_gaps() {
    let server = Server::start("llama", &[]);
    let request = request(json!({"grammar": script(FULL_REPLY)}));
    let whole = server.ok(PATH, &request);
    let kinds: Value = whole["content"].as_array().unwrap().iter().map(|block| block["type"].clone()).collect();
    assert_eq!(json!([kinds, whole["stop_reason"]]), json!([["thinking", "text", "tool_use", "tool_use"], "tool_use"]));
    assert_eq!(whole["content"][3]["input"], json!({"city": "Łódź"}));

    let frames = server.stream(PATH, &request);
    let name = |frame: &Value| format!("{} {}", frame["delta"].get("type").unwrap_or(&frame["type"]), frame["index"]);
    let mut names: Vec<_> = frames.iter().map(|frame| name(frame).replace('"', "").replace(" null", "")).collect();
    names.dedup();
    assert_eq!(
        names.join(", "),
        "message_start, content_block_start 0, thinking_delta 0, signature_delta 0, content_block_stop 0, \
         content_block_start 1, text_delta 1, content_block_stop 1, \
         content_block_start 2, input_json_delta 2, content_block_stop 2, \
         content_block_start 3, input_json_delta 3, content_block_stop 3, message_delta, message_stop"
    );
    assert_eq!(joined(&frames, "/delta/thinking"), whole["content"][0]["thinking"]);
    let start = &frames[0]["message"];
    let total = whole["usage"]["input_tokens"].as_u64().unwrap();
    assert_eq!(
        json!([
            start["content"],
            start["id_slot"],
            start["usage"]["input_tokens"],
            start["usage"]["cache_read_input_tokens"]
        ]),
        json!([[], whole["id_slot"], 1, total - 1])
    );
    let unlimited = with(&request, json!({"max_tokens": null}));
    assert_eq!(server.ok("/v1/messages/count_tokens?beta=true", &unlimited), json!({"input_tokens": total}));
}

#[test]
fn conversations_share_a_prefix_despite_the_billing_header() {
    let server = Server::start("llama", &[]);
    let usage = |id: &str| {
        let header = blocks(&format!("x-anthropic-billing-header: cc_version=2.1.{id}; cch={id};"));
        let system = json!([header[0], blocks("You are an agent.")[0]]);
        server.ok(PATH, &request(json!({"system": system, "max_tokens": 1})))["usage"].clone()
    };
    usage("abc");
    assert_eq!(usage("xyz")["input_tokens"], 1);
}

#[test]
fn a_later_system_message_stays_where_it_stands() {
    let drops_it = "{% for m in messages if m.role != 'system' or loop is undefined and m == messages[0] %}\
        [{{ m.role }}]{{ m.content }}{% endfor %}";
    let keeps_it = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    for (template, expected) in [(keeps_it, "<s>[user]Hi[system]Be brief"), (drops_it, "<s>[user]Hi\n\nBe brief")] {
        for content in [json!("Be brief"), blocks("Be brief")] {
            let messages = json!([{"role": "user", "content": blocks("Hi")}, {"role": "system", "content": content}]);
            assert_eq!(prompt(&["--chat-template", template], &json!({"messages": messages})), expected);
        }
    }
}

#[test]
fn every_form_of_history_reaches_the_template() {
    let template = "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}";
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}});
    let document = json!({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Page"}});
    let parts = json!([blocks("Text")[0], image, document, {"type": "tool_reference", "tool_name": "grep"}]);
    let result = |content| json!({"type": "tool_result", "tool_use_id": "t", "content": content});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, blocks("So")[0]]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t"}, result(json!("Plain")), result(parts)]},
    ]);
    let results = ["", "Plain", "Text\n[image omitted: this model reads only text]\nPage\n[tool: grep]"];
    let results = results.map(|text| format!("<tool_response>\n{text}\n</tool_response>")).join("\n\n");
    let expected = format!("<s>[|Hi][Hm|So][|{results}]");
    assert_eq!(prompt(&["--chat-template", template], &json!({"messages": messages})), expected);
}

#[test]
fn tool_choice_and_output_format_are_obeyed() {
    let server = Server::start("llama", &[]);
    for choice in
        [json!({"type": "tool", "name": "weather"}), json!({"type": "any", "disable_parallel_tool_use": true})]
    {
        let reply = server.ok(PATH, &request(json!({"tool_choice": choice, "logit_bias": [["\n", 20]]})));
        assert!(matches!(&reply["content"].as_array().unwrap()[..], [call] if call["name"] == "weather"), "{reply}");
    }
    let config = json!({"format": {"type": "json_schema", "schema": {"const": {"a": 1}}}});
    let reply = server.ok(PATH, &request(json!({"output_config": config, "tools": []})));
    assert_eq!(serde_json::from_str::<Value>(reply["content"][0]["text"].as_str().unwrap()).unwrap(), json!({"a": 1}));
}

#[test]
fn a_long_prompt_is_refused_in_the_words_that_make_the_client_compact() {
    let server = Server::start("llama", &["-c", "32"]);
    let count = &server.ok("/v1/messages/count_tokens", &request(json!({})))["input_tokens"];
    let error =
        json!({"type": "invalid_request_error", "message": format!("prompt is too long: {count} tokens > 31 maximum")});
    for stream in [false, true] {
        let reply = server.post(PATH, &request(json!({"stream": stream})));
        assert_eq!((reply.status, reply.json()), (400, json!({"type": "error", "error": error})));
    }
}
