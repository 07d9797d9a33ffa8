//! Requests whose cost would be out of all proportion to their size.

use serde_json::{Value, json};

use crate::support::Server;

#[test]
fn what_would_multiply_is_refused() {
    let (server, long) = (Server::start("llama", &["-c", "512"]), "n".repeat(257));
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
