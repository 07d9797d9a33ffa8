//! llama-server's own routes, and what all routes share.

use std::io::Read;

use serde_json::{Value, json};

use crate::support::{Server, joined, record, script, tokens, wait_until, with};

/// The test models' token for a byte.
fn byte(value: u8) -> u32 {
    20 + u32::from(value)
}

/// A request whose reply starts with these tokens: each is favoured a little less, and none comes twice.
fn forced(tokens: &[u32]) -> Value {
    let biases: Vec<_> = tokens.iter().zip(0..).map(|(token, place)| json!([token, 900 - 100 * place])).collect();
    json!({
        "prompt": [1], "n_predict": tokens.len(), "temperature": 0, "logit_bias": biases, "presence_penalty": 1000,
    })
}

#[test]
fn greedy_tokens_and_probabilities_are_those_of_transformers() {
    let record = record("llama");
    let server = Server::start("llama", &[]);
    let request = json!({"prompt": record["tokens"], "n_predict": 1, "temperature": 0, "n_probs": 5});
    let reply = server.ok("/completion", &with(&request, json!({"return_tokens": true})));
    assert_eq!(reply["tokens"], json!([record["greedy"][0]]));
    assert_eq!(record["positions"].as_array().unwrap().last().unwrap(), 199);
    let expected = record["logprobs"].as_array().unwrap().last().unwrap();
    let top = reply["completion_probabilities"][0]["top_logprobs"].as_array().unwrap();
    assert_eq!(top.len(), 5);
    for entry in top {
        let expected = expected[entry["id"].as_u64().unwrap() as usize].as_f64().unwrap();
        assert!((entry["logprob"].as_f64().unwrap() - expected).abs() <= record["tolerance"].as_f64().unwrap());
    }
    let counts = |reply: &Value| json!([reply["timings"]["cache_n"], reply["timings"]["prompt_n"]]);
    assert_eq!(counts(&reply), json!([0, 200]));
    assert_eq!(counts(&server.ok("/completion", &request)), json!([199, 1]));
    assert_eq!(counts(&server.ok("/completion", &with(&request, json!({"cache_prompt": false})))), json!([0, 200]));
}

#[test]
fn every_prompt_form_gives_the_same_tokens() {
    let server = Server::start("llama", &[]);
    let ids = server.ok("/tokenize", &json!({"content": "the License", "add_special": true}))["tokens"].clone();
    assert_eq!(server.ok("/detokenize", &json!({"tokens": ids}))["content"], "<s>the License");
    let mixed = json!(["the", ids[ids.as_array().unwrap().len() - 1]]);
    let forms = [json!("the License"), json!("<s>the License"), ids, mixed, json!({"prompt_string": "the License"})];
    let run = |prompt: Value| server.ok("/completions", &json!({"prompt": prompt, "n_predict": 0}));
    assert!(forms.iter().all(|form| run(form.clone())["prompt"] == "<s>the License"));
    let batch = run(json!(["a", [1, 287], "c"]));
    let prompts: Value = batch.as_array().unwrap().iter().map(|one| json!([one["index"], one["prompt"]])).collect();
    assert_eq!(prompts, json!([[0, "<s>a"], [1, "<s> the"], [2, "<s>c"]]));
    let fields = json!({"prompt": "a", "n_predict": 1, "response_fields": ["stop", "generation_settings/n_predict"]});
    assert_eq!(server.ok("/completion", &fields), json!({"stop": true, "generation_settings/n_predict": 1}));
}

#[test]
fn characters_are_never_split_and_broken_ones_are_replaced() {
    let server = Server::start("llama", &[]);
    for (bytes, text) in [(&b"\xE2\x82\xAC"[..], "€"), (b"a\xE2\x82", "a\u{FFFD}"), (b"\xE2b", "\u{FFFD}b")] {
        let request = forced(&bytes.iter().copied().map(byte).collect::<Vec<_>>());
        assert_eq!(server.ok("/completion", &request)["content"], text);
        assert_eq!(joined(&server.stream("/completion", &request), "/content"), text);
        assert_eq!(joined(&server.stream("/v1/completions", &request), "/choices/0/text"), text);
    }
}

#[test]
fn a_stop_string_is_cut_across_tokens_and_a_false_start_is_flushed() {
    let server = Server::start("llama", &[]);
    for (written, text, stop_type) in [("xENDy", "x", "word"), ("xEN", "xEN", "limit"), ("xENy", "xENy", "limit")] {
        let request = with(&forced(&written.bytes().map(byte).collect::<Vec<_>>()), json!({"stop": ["END"]}));
        let reply = server.ok("/completion", &request);
        let frames = server.stream("/completion", &request);
        assert_eq!(json!([reply["content"], reply["stop_type"]]), json!([text, stop_type]));
        assert_eq!([joined(&frames, "/content"), joined(&frames, "/stop_type")], [text, stop_type]);
    }
}

#[test]
fn a_long_word_is_tokenised_whole() {
    let server = Server::start("llama", &[]);
    let word = "abcde".repeat(30_000);
    let tokens = server.ok("/tokenize", &json!({"content": word}));
    assert!(server.ok("/detokenize", &tokens)["content"] == word);
}

#[test]
fn progress_counts_up_to_the_whole_prompt() {
    let server = Server::start("llama", &["-ub", "32"]);
    let frames =
        server.stream("/completion", &json!({"prompt": tokens(1, 100), "n_predict": 1, "return_progress": true}));
    let done: Vec<_> = frames.iter().filter_map(|frame| frame["prompt_progress"]["processed"].as_u64()).collect();
    assert!(done.len() >= 5 && done.is_sorted() && (done[0], done[done.len() - 1]) == (0, 100), "{done:?}");
}

#[test]
fn a_suffix_makes_a_completion_an_infill_and_a_model_is_found_by_its_id() {
    let server = Server::start("llama", &["--alias", "owner/tiny"]);
    let reply =
        server.ok("/v1/completions", &json!({"prompt": "def f(", "suffix": "):", "max_tokens": 1, "verbose": true}));
    assert_eq!(reply["__verbose"]["prompt"], "<s><|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>");
    assert_eq!(server.get("/v1/models/owner/tiny").ok(), server.get("/v1/models").ok()["data"][0]);
}

#[test]
fn infill_lays_out_files_prefix_and_suffix() {
    let request = json!({
        "input_prefix": "def f(", "prompt": "x", "input_suffix": "):", "n_predict": 0,
        "input_extra": [{"filename": "a.py", "text": "A = 1\n"}],
    });
    assert_eq!(
        Server::start("llama", &[]).ok("/infill", &request)["prompt"],
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA = 1\n<|file_sep|>filename\n\
         <s><|fim_prefix|>def f(x<|fim_suffix|>):<|fim_middle|>"
    );
}

#[test]
fn a_full_context_ends_the_reply_or_is_shifted() {
    let request = json!({"prompt": tokens(1, 40), "n_predict": 100, "ignore_eos": true});
    for (flag, generated) in [("--no-context-shift", 24), ("--context-shift", 100)] {
        let server = Server::start("llama", &["-c", "64", flag]);
        let reply = server.ok("/completion", &request);
        assert_eq!(json!([reply["tokens_predicted"], reply["truncated"]]), json!([generated, true]));
        let error = &server.post("/completion", &json!({"prompt": tokens(1, 64)})).json()["error"];
        assert_eq!(
            json!([error["code"], error["type"], error["n_prompt_tokens"], error["n_ctx"]]),
            json!([400, "exceed_context_size_error", 64, 64])
        );
    }
}

#[test]
fn shared_fields_work_on_every_route() {
    let server = Server::start("llama", &[]);
    let messages = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let shared = json!({"id_slot": 2, "grammar": script("yes END no"), "stop": " END"});
    for (path, body, text) in [
        ("/completion", json!({"prompt": "Hi"}), "/content"),
        ("/infill", json!({"input_prefix": "a", "input_suffix": "b"}), "/content"),
        ("/v1/completions", json!({"prompt": "Hi"}), "/choices/0/text"),
        ("/v1/chat/completions", messages.clone(), "/choices/0/message/content"),
        ("/v1/responses", json!({"input": "Hi"}), "/output/0/content/0/text"),
        ("/v1/messages", messages.clone(), "/content/0/text"),
    ] {
        let reply = server.ok(path, &with(&body, shared.clone()));
        assert_eq!(json!([reply.pointer(text), reply["id_slot"]]), json!(["yes", 2]), "{path}");
        let sample = |seed| {
            let fields = json!({"seed": seed, "temperature": 2, "n_predict": 8, "cache_prompt": false});
            server.ok(path, &with(&body, fields)).pointer(text).unwrap().clone()
        };
        assert!(sample(1) == sample(1) && sample(1) != sample(2), "{path}");
        server.refuses(path, &with(&body, json!({"top_k": "many"})), "top_k");
        server.refuses(path, &with(&body, json!({"id_slot": 4})), "id_slot");
    }
}

#[test]
fn bodies_are_read_as_people_write_them() {
    let server = Server::start("llama", &[]);
    let text = "\u{FEFF}{\r\n\"prompt\": \"é\",\r\n\"n_predict\": 2.0, \"stop\": null, \"ignore_eos\": true}\r\n";
    for body in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let reply = server.send("POST", "/completion", &[], &body).ok();
        assert_eq!(json!([reply["prompt"], reply["tokens_predicted"]]), json!(["<s>é", 2]));
    }
}

#[test]
fn bad_requests_are_refused_and_the_server_carries_on() {
    let server = Server::start("llama", &[]);
    let deep = format!("{{\"prompt\": {}", "[".repeat(100_000));
    for (body, status) in [(&b"{\"prompt\": "[..], 400), (b"[]", 400), (b"\xFF", 400), (deep.as_bytes(), 400)] {
        assert_eq!(server.send("POST", "/completion", &[], body).json()["error"]["code"], status);
    }
    assert_eq!(server.send("POST", "/completion", &[], &vec![b' '; 33 << 20]).json()["error"]["code"], 413);
    for (fields, words) in [
        (json!({"prompt": null}), "prompt"),
        (json!({"prompt": [1, 768]}), "index 1"),
        (json!({"prompt": ["a", []]}), "prompt[1]"),
        (json!({"n_predict": 1.5}), "n_predict"),
        (json!({"n_cmpl": 5}), "n_cmpl"),
        (json!({"grammar": "root ::= missing"}), "grammar"),
        (json!({"json_schema": {"type": "nothing"}}), "json_schema"),
        (json!({"regex": "("}), "regex"),
        (json!({"stop": [1]}), "stop[0]"),
        (json!({"lora": [{"id": 0}]}), "lora"),
    ] {
        server.refuses("/completion", &with(&json!({"prompt": "a"}), fields), words);
    }
    for (path, status) in [("/v1/embeddings", 501), ("/rerank", 501), ("/nowhere", 404)] {
        assert_eq!(server.post(path, &json!({})).json()["error"]["code"], status);
    }
    assert_eq!(server.get("/metrics").status, 501);
    assert_eq!(server.ok("/completion", &json!({"prompt": "a", "n_predict": 1}))["tokens_predicted"], 1);
}

#[test]
fn work_stops_when_the_client_leaves() {
    let server = Server::start("llama", &["-np", "1", "-c", "512", "--context-shift", "--metrics"]);
    let endless = json!({"prompt": "a", "ignore_eos": true});
    let load = || ["processing", "deferred"].map(|state| server.metric(&format!("llamacpp:requests_{state}")));
    let running = server.begin("/completion", &endless);
    wait_until("the first runs", || load() == [1.0, 0.0]);
    let queued = server.begin("/completion", &with(&endless, json!({"stream": true})));
    wait_until("the second waits", || load() == [1.0, 1.0]);
    drop(queued);
    wait_until("the queue is empty", || load() == [1.0, 0.0]);
    drop(running);
    wait_until("the slot is idle", || load() == [0.0, 0.0]);
}

#[test]
fn what_was_prefilled_for_a_client_that_left_stays_cached() {
    let server = Server::start("llama", &["-ub", "1", "-np", "1"]);
    let prompt = tokens(1, 8000);
    let mut connection =
        server.begin("/completion", &json!({"prompt": prompt, "stream": true, "return_progress": true}));
    let mut seen = Vec::new();
    while !seen.ends_with(b"\"processed\":50,") {
        let mut byte = [0];
        connection.read_exact(&mut byte).unwrap();
        seen.extend(byte);
    }
    drop(connection);
    let reply = server.ok("/completion", &json!({"prompt": prompt[..51], "n_predict": 1}));
    assert_eq!(reply["timings"]["cache_n"], 50);
}

#[test]
fn a_waiting_stream_is_kept_alive_in_its_own_dialect() {
    let server = Server::start("llama", &["-np", "1", "-c", "512", "--context-shift", "--sse-ping-interval", "1"]);
    let _running = server.begin("/completion", &json!({"prompt": "a", "ignore_eos": true}));
    wait_until("the slot is busy", || server.get("/slots").ok()[0]["is_processing"] == true);
    let body = json!({"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "stream": true});
    let pings = [
        ("/v1/messages", "event: ping\n", 1),
        ("/v1/responses", "event: response.in_progress\n", 2),
        ("/v1/chat/completions", ":\n\n", 1),
    ];
    for (mut connection, ping, count) in pings.map(|(path, ping, count)| (server.begin(path, &body), ping, count)) {
        let mut seen = String::new();
        while seen.matches(ping).count() < count {
            let mut buffer = [0; 4096];
            let length = connection.read(&mut buffer).unwrap();
            assert!(length > 0, "{seen}");
            seen += &String::from_utf8_lossy(&buffer[..length]);
        }
    }
}
