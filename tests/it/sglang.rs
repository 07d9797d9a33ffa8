//! SGLang's `/generate`, and the routes that a gateway polls.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::support::{Server, script, tokens, wait_until, with};

fn greedy(more: Value) -> Value {
    let params = json!({"max_new_tokens": 4, "temperature": 0, "top_k": -1, "ignore_eos": true});
    with(&json!({"model": "unknown", "sampling_params": params}), more)
}

#[test]
fn text_and_ids_single_and_batched_give_what_completion_gives() {
    let server = Server::start("llama", &[]);
    let plain = |prompt: &Value| {
        let request =
            json!({"prompt": prompt, "n_predict": 4, "temperature": 0, "ignore_eos": true, "return_tokens": true});
        let reply = server.ok("/completion", &request);
        json!([reply["content"], reply["tokens"], reply["tokens_evaluated"]])
    };
    let summary = |one: &Value| json!([one["text"], one["output_ids"], one["meta_info"]["prompt_tokens"]]);
    let long = json!(tokens(1, 90));
    let short = json!(tokens(2, 3));
    let text = json!("the License");
    for (request, prompt) in [
        (json!({"text": text}), &text),
        (json!({"input_ids": long, "text": text}), &long),
        (json!({"input_ids": [], "text": text}), &text),
        (json!({"input_ids": [[], short], "text": text}), &text),
    ] {
        assert_eq!(summary(&server.ok("/generate", &greedy(request))), plain(prompt));
    }
    let batch = server.ok("/generate", &greedy(json!({"input_ids": [long, short], "rid": ["a", "b"]})));
    assert_eq!([summary(&batch[0]), summary(&batch[1])], [plain(&long), plain(&short)]);
    let meta = &batch[0]["meta_info"];
    assert_eq!(
        json!([meta["id"], meta["cached_tokens"], meta["completion_tokens"], meta["dp_rank"], meta["finish_reason"]]),
        json!(["a", 89, 4, 0, {"type": "length", "length": 4}])
    );
    assert_eq!(summary(&server.ok("/generate", &greedy(json!({"text": [text]})))[0]), plain(&text));

    let mut frames = server.stream("/generate", &greedy(json!({"input_ids": [long, short]})));
    assert_eq!(frames.pop().unwrap(), "[DONE]");
    for index in 0..2 {
        let own: Vec<_> = frames.iter().filter(|frame| frame["index"] == index).collect();
        let texts: Vec<_> = own.iter().map(|frame| frame["text"].as_str().unwrap()).collect();
        assert!(texts.len() >= 4 && texts.windows(2).all(|pair| pair[1].starts_with(pair[0])), "{texts:?}");
        assert_eq!(summary(own[own.len() - 1]), summary(&batch[index]));
    }
}

#[test]
fn sampling_params_are_obeyed() {
    let server = Server::start("llama", &[]);
    let run = |params: Value| server.ok("/generate", &json!({"text": "a", "sampling_params": params}));
    let ending = |params| Some(run(params)).map(|reply| json!([reply["text"], reply["meta_info"]["finish_reason"]]));
    let stop = |text: &str, matched: Value| Some(json!([text, {"type": "stop", "matched": matched}]));
    assert_eq!(ending(json!({"regex": "ab{2}c", "stop": "c"})), stop("abb", json!("c")));
    assert_eq!(ending(json!({"ebnf": script("yes"), "logit_bias": {"4": 100}})), stop("yes", json!(4)));
    assert_eq!(ending(json!({"json_schema": r#"{"const": 12}"#, "logit_bias": {"4": 100}})), stop("12", json!(4)));
    assert_eq!(ending(json!({"logit_bias": {"287": 100}, "stop_token_ids": [287]})), stop("", json!(287)));
    assert_eq!(run(json!({"ignore_eos": true}))["meta_info"]["completion_tokens"], 128);
    let texts = |seed| {
        let pair =
            run(json!({"sampling_seed": seed, "temperature": 2, "max_new_tokens": 8, "n": 2, "cache_prompt": false}));
        [pair[0]["text"].clone(), pair[1]["text"].clone()]
    };
    assert!(texts(1) == texts(1) && texts(1) != texts(7) && texts(1)[0] != texts(1)[1]);

    let meta = &server.ok("/generate", &greedy(json!({"text": "a", "return_logprob": true, "top_logprobs_num": 2})))["meta_info"];
    assert!(meta["output_token_logprobs"][3][0].as_f64().unwrap() < 0.0);
    assert_eq!(meta["output_token_logprobs"][3], meta["output_top_logprobs"][3][0]);
}

#[test]
fn an_unusable_prompt_is_refused_with_its_index() {
    let server = Server::start("llama", &[]);
    for (request, words) in [
        (json!({}), "text or input_ids"),
        (json!({"input_ids": []}), "text or input_ids"),
        (json!({"text": []}), "text"),
        (json!({"text": ["a", ""]}), "text[1]"),
        (json!({"input_ids": [[], [1]]}), "input_ids[0]"),
        (json!({"input_ids": [[1], []], "text": "a"}), "input_ids[1]"),
        (json!({"input_ids": [[1], [1, 1, 768]]}), "input_ids[1]: the item at index 2"),
        (json!({"input_ids": [1, "2"]}), "index 1"),
        (json!({"text": "a", "sampling_params": {"max_new_tokens": "4"}}), "max_new_tokens"),
        (json!({"text": "a", "sampling_params": {"repetition_penalty": "high"}}), "repetition_penalty"),
    ] {
        server.refuses("/generate", &request, words);
    }
}

#[test]
fn a_chunked_body_is_read() {
    let server = Server::start("llama", &[]);
    let mut connection = std::net::TcpStream::connect(&server.url["http://".len()..]).unwrap();
    let head = "POST /generate HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n";
    write!(connection, "{head}9\r\n{{\"input_i\r\nb\r\nds\":[1,99]}}\r\n0\r\n\r\n").unwrap();
    let mut reply = String::new();
    connection.read_to_string(&mut reply).unwrap();
    assert!(reply.contains("\"prompt_tokens\":2,"), "{reply}");
}

#[test]
fn a_gateway_sees_a_worker_whose_usage_leaves_out_evictable_cache() {
    let server = Server::start("llama", &["--alias", "tiny", "-c", "1024", "--context-shift"]);
    for (path, key) in [("server_info", "served_model_name"), ("model_info", "model_path")] {
        assert!(["/", "/get_"].iter().all(|start| server.get(&format!("{start}{path}")).ok()[key] == "tiny"));
    }
    assert_eq!(server.get("/version").status, 404);
    let cached =
        || server.ok("/generate", &greedy(json!({"input_ids": tokens(1, 900)})))["meta_info"]["cached_tokens"].clone();
    let load = || server.get("/v1/loads").ok()["loads"][0].clone();
    assert_eq!(json!([cached(), load()["token_usage"], cached()]), json!([0, 0.0, 899]));

    let running = server.begin("/completion", &json!({"prompt": tokens(2, 200), "ignore_eos": true}));
    wait_until("it holds its prompt", || load()["num_used_tokens"].as_u64().unwrap() >= 200);
    assert!(load()["token_usage"].as_f64().unwrap() > 0.15);
    assert_eq!(server.get("/get_load").ok()[0]["num_reqs"], 1);
    server.refuses("/flush_cache", &json!({}), "while requests run");
    drop(running);
    wait_until("the cache is flushed", || server.post("/flush_cache", &json!({})).status == 200);
    assert_eq!(cached(), 0);
}
