//! Requests whose cost would be out of all proportion to their size.

use serde_json::{Value, json};

use crate::support::Server;

#[test]
fn what_would_multiply_is_refused() {
    let server = Server::start("llama", &["-c", "512"]);
    let long = "n".repeat(257);
    let call = json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": long}}]});
    let biases: Value = (0..5000).map(|id| json!([id, 1])).collect();
    for (path, body, words) in [
        ("/v1/chat/completions", json!({"messages": [call]}), "name: must be at most 256 bytes"),
        (
            "/v1/messages",
            json!({"messages": [{"role": "user", "content": "a"}], "tools": [{"name": long}]}),
            "at most 256 bytes",
        ),
        ("/v1/responses", json!({"input": "a", "tools": [{"type": "namespace", "name": long}]}), "at most 256 bytes"),
        ("/completion", json!({"prompt": vec!["a"; 256], "logit_bias": biases}), "logit_bias: all completions"),
        ("/tokenize", json!({"content": vec![300; 262_145], "with_pieces": true}), "at most 262144 tokens"),
    ] {
        server.refuses(path, &body, words);
    }
}

/// Its start has a token in each byte and the rest one in eleven, so the count shows that the rest was not read.
#[test]
fn huge_prompt_is_refused_by_its_start_in_each_dialects_words() {
    let server = Server::start("llama", &["-c", "512"]);
    let text = "你".repeat(10_000) + &"<tool_call>".repeat(100_000);
    let messages = json!([{"role": "user", "content": text}]);
    for (path, body) in
        [("/completion", json!({"prompt": text})), ("/v1/chat/completions", json!({"messages": messages}))]
    {
        let error = &server.post(path, &body).json()["error"];
        assert_eq!(error["type"], "exceed_context_size_error");
        assert!(error["n_prompt_tokens"].as_u64() > Some(1_000_000), "{error}");
    }
    server.refuses("/v1/messages", &json!({"messages": messages}), "prompt is too long");
    assert!(server.post("/v1/responses", &json!({"input": text, "stream": true})).text.contains("response.failed"));
    let counted = server.ok("/v1/messages/count_tokens", &json!({"messages": messages}))["input_tokens"].as_u64();
    assert!((130_000..130_100).contains(&counted.unwrap()), "{counted:?}");
}
