//! Calls as they are constrained, streamed and cut off, in every dialect.

use serde_json::{Value, json};

use crate::chat::{request, streamed_arguments, tool, weather};
use crate::support::{Server, joined, script, start_on, with};

const CHAT: &str = "/v1/chat/completions";

#[test]
fn under_auto_a_call_that_opens_gets_a_declared_name_and_listed_values() {
    // A named length keeps the machine's timings out of what is drafted.
    let server = Server::start("llama", &["--spec-type", "ngram-simple", "--spec-draft-n-max", "8"]);
    let opens = json!({"tools": [tool("weather", weather())], "logit_bias": [["<tool_call>", 100]], "parallel_tool_calls": false});
    for seed in 0..4 {
        let reply = server.ok(CHAT, &with(&request(opens.clone()), json!({"seed": seed})));
        let choice = &reply["choices"][0];
        let function = &choice["message"]["tool_calls"][0]["function"];
        assert_eq!(
            [&choice["finish_reason"], &choice["message"]["content"], &function["name"]],
            ["tool_calls", "", "weather"]
        );
        let arguments: Value = serde_json::from_str(function["arguments"].as_str().unwrap()).unwrap();
        assert!(arguments == json!({"city": "Oslo"}) || arguments == json!({"city": "Łódź"}), "{arguments}");
    }
    let repeats = server.ok(
        CHAT,
        &request(json!({"tools": opens["tools"], "logit_bias": [["a", 100]], "max_tokens": 40, "ignore_eos": true})),
    );
    assert_eq!(repeats["choices"][0]["message"]["content"], "a".repeat(40));
    assert!(repeats["timings"]["draft_n_accepted"].as_u64().unwrap() > 20, "{repeats}");
}

#[test]
fn arguments_stream_and_a_call_that_is_cut_says_so_in_every_dialect() {
    let server = Server::start("llama", &[]);
    let lines: String = (0..30).map(|line| format!("line \"{line}\"\n")).collect();
    let arguments = json!({"input": lines}).to_string();
    let grammar = script(&format!(
        "<think></think><tool_call>\n{{\"name\": \"write\", \"arguments\": {arguments}}}\n</tool_call>"
    ));
    let schema = json!({"type": "object", "properties": {"input": {"type": "string"}}});
    let messages = json!([{"role": "user", "content": "Hi"}]);
    for (limit, is_cut) in [(2000, false), (150, true)] {
        let ask = |more| with(&json!({"grammar": grammar, "max_tokens": limit, "temperature": 0}), more);
        let check = |pieces: &[&str], whole: &str| {
            let text = pieces.concat();
            assert!(pieces.len() > 30 && whole.starts_with(&text) && (text == whole) != is_cut, "{pieces:?}");
        };
        let pieces = |frames: &[Value], pointer| -> Vec<String> {
            frames.iter().filter_map(|frame| Some(frame.pointer(pointer)?.as_str()?.into())).collect()
        };
        let check_at = |frames: &[Value], pointer, whole: &str| {
            check(&pieces(frames, pointer).iter().map(String::as_str).collect::<Vec<_>>(), whole);
        };

        let asked = ask(json!({"messages": messages, "tools": [tool("write", schema.clone())]}));
        let frames = server.stream(CHAT, &asked);
        check(&streamed_arguments(&frames)[0], &arguments);
        let plain = &server.ok(CHAT, &asked)["choices"][0];
        assert_eq!(plain["message"]["tool_calls"][0]["function"]["arguments"], streamed_arguments(&frames)[0].concat());
        let ending = json!([joined(&frames, "/choices/0/delta/content"), joined(&frames, "/choices/0/finish_reason")]);
        assert_eq!(ending, json!(["", if is_cut { "length" } else { "tool_calls" }]));
        assert_eq!(json!([plain["message"]["content"], plain["finish_reason"]]), ending);

        let asked = ask(json!({"messages": messages, "tools": [{"name": "write", "input_schema": schema}]}));
        let frames = server.stream("/v1/messages", &asked);
        check_at(&frames, "/delta/partial_json", &arguments);
        assert_eq!(joined(&frames, "/content_block/type"), "tool_use");
        assert_eq!(joined(&frames, "/delta/stop_reason"), if is_cut { "max_tokens" } else { "tool_use" });
        let input = &server.ok("/v1/messages", &asked)["content"][0]["input"];
        assert_eq!(*input, if is_cut { json!({}) } else { json!({"input": lines}) });

        for (kind, key, whole) in [("function", "arguments", &arguments), ("custom", "input", &lines)] {
            let tools = json!([{"type": kind, "name": "write", "parameters": schema}]);
            let frames = server.stream("/v1/responses", &ask(json!({"input": "Hi", "tools": tools})));
            check_at(&frames, "/delta", whole);
            let response = &frames[frames.len() - 1]["response"];
            let [item] = &response["output"].as_array().unwrap()[..] else { panic!("{response}") };
            assert_eq!(item[key], joined(&frames, "/delta"));
            assert_eq!([&item["status"], &response["status"]], [if is_cut { "incomplete" } else { "completed" }; 2]);
        }
    }
}

#[test]
fn a_lazy_grammar_starts_at_its_trigger() {
    let server = Server::start("llama", &[]);
    let tokens = server.ok("/tokenize", &json!({"content": "a"}));
    let asked = json!({
        "prompt": "Hi", "n_predict": 12, "logit_bias": [["a", 100]], "grammar": "root ::= \"a\"{1,3} \"!\"", "grammar_lazy": true,
    });
    for (trigger, text) in [
        (json!({"type": 0, "value": "a", "token": tokens["tokens"][0]}), "aaa!"),
        (json!({"type": 1, "value": "aa"}), "aaa!"),
        (json!({"type": 1, "value": "b"}), "aaaaaaaaaaaa"),
        (json!({"type": 2, "value": "a{4}(a)"}), "aaaaaaa!"),
        (json!({"type": 3, "value": "aa(aa)"}), "aaaaa!"),
    ] {
        let reply = server.ok("/completion", &with(&asked, json!({"grammar_triggers": [trigger]})));
        assert_eq!(
            json!([reply["content"], reply["generation_settings"]["grammar_lazy"]]),
            json!([text, true]),
            "{trigger}"
        );
    }
    server.refuses("/completion", &asked, "grammar_triggers");
    server.refuses(
        "/completion",
        &with(&asked, json!({"grammar_triggers": [{"type": 2, "value": "("}]})),
        "grammar_triggers[0].value",
    );
    let foreign = json!({"grammar": "root ::= \"b\"", "grammar_triggers": [{"type": 1, "value": "aa"}]});
    server.refuses("/completion", &with(&asked, foreign), "does not start with its trigger");
}

/// Probabilities need every logit, so that request never has a shortlist.
#[cfg(target_os = "linux")]
#[test]
fn a_token_that_the_devices_shortlist_lacks_is_found() {
    for model in ["llama", "qwen35"] {
        let server = start_on("cuda", model, &[]).unwrap();
        let asked = json!({"prompt": "Hi", "temperature": 0, "regex": "(?s:.){3}[0-9]{3}€", "return_tokens": true});
        let [short, whole] = [0, 1].map(|count| server.ok("/completion", &with(&asked, json!({"n_probs": count}))));
        assert!(
            short["content"].as_str().unwrap().ends_with('€') && short["tokens"] == whole["tokens"],
            "{short}\n{whole}"
        );
    }
}
