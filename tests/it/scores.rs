//! The log-probabilities of a prompt's own tokens, against transformers'.

use serde_json::{Value, json};

use crate::support::{Client, Server, record, start_on, tokens, with};

fn echo(prompt: &Value) -> Value {
    json!({"prompt": prompt, "echo": true, "logprobs": 2, "max_tokens": 1, "temperature": 0})
}

/// `scores` has one for each of the record's tokens, and the first has none.
#[track_caller]
fn assert_scores(scores: &Value, record: &Value) {
    assert!(scores[0].is_null());
    let tokens = record["tokens"].as_array().unwrap();
    let mut compared = 0;
    for (position, row) in record["positions"].as_array().unwrap().iter().zip(record["logprobs"].as_array().unwrap()) {
        let next = position.as_u64().unwrap() as usize + 1;
        let Some(token) = tokens.get(next) else { continue };
        let expected = row[token.as_u64().unwrap() as usize].as_f64().unwrap();
        let found = scores[next].as_f64().unwrap();
        assert!((found - expected).abs() <= record["tolerance"].as_f64().unwrap(), "{next}: {found} for {expected}");
        compared += 1;
    }
    assert!(compared > 5);
}

fn assert_echo_matches(server: &Client, record: &Value) {
    // The second time, the whole prompt is in the cache.
    for _ in 0..2 {
        let reply = server.ok("/v1/completions", &with(&echo(&record["tokens"]), json!({"n": 2})));
        for choice in reply["choices"].as_array().unwrap() {
            let scores = &choice["logprobs"]["token_logprobs"];
            assert_eq!(scores.as_array().unwrap().len(), record["tokens"].as_array().unwrap().len() + 1);
            assert_scores(scores, record);
        }
    }
}

#[test]
fn echo_scores_the_prompt_on_every_kind_of_cache() {
    for model in ["llama", "gemma3", "mamba2", "qwen35"] {
        assert_echo_matches(&Server::start(model, &["-ub", "50"]), &record(model));
    }
}

#[test]
fn echo_scores_the_prompt_on_gpus() {
    for device in ["cuda:0", "wgpu"] {
        let Some(server) = start_on(device, "qwen3", &["-c", "1024"]) else { return };
        let record = record("qwen3");
        let reply = server.ok("/v1/completions", &echo(&record["tokens"]));
        assert_scores(&reply["choices"][0]["logprobs"]["token_logprobs"], &record);
    }
}

#[test]
fn scored_prompts_share_steps_with_each_other_and_with_drafts() {
    let server = Server::start("llama", &["-np", "4", "--spec-type", "ngram-simple"]);
    let record = record("llama");
    let prompts = json!([record["tokens"], tokens(1, 70), record["tokens"], [300], tokens(2, 33)]);
    let reply = server.ok("/v1/completions", &with(&echo(&prompts), json!({"max_tokens": 20, "ignore_eos": true})));
    for index in [0, 2] {
        assert_scores(&reply["choices"][index]["logprobs"]["token_logprobs"], &record);
    }
    assert_eq!(reply["choices"][3]["logprobs"]["tokens"].as_array().unwrap().len(), 21);
}

#[test]
fn a_greedy_continuation_is_its_own_likeliest_token() {
    let server = Server::start("llama", &[]);
    let record = record("llama");
    let [prompt, greedy] = ["tokens", "greedy"].map(|key| record[key].as_array().unwrap().clone());
    let body = with(&echo(&json!([&prompt[..], &greedy[..]].concat())), json!({"max_tokens": 0}));
    let logprobs = &server.ok("/v1/completions", &body)["choices"][0]["logprobs"];
    assert_eq!(logprobs["tokens"].as_array().unwrap().len(), prompt.len() + greedy.len());
    for index in prompt.len()..prompt.len() + greedy.len() {
        let tops = logprobs["top_logprobs"][index].as_object().unwrap().values().map(|top| top.as_f64().unwrap());
        assert_eq!(logprobs["token_logprobs"][index], tops.fold(f64::MIN, f64::max));
    }
}

#[test]
fn echo_starts_the_text_with_the_prompt_once() {
    let server = Server::start("llama", &[]);
    let body = json!({"prompt": "Dal segno", "max_tokens": 3, "temperature": 0});
    let plain = server.ok("/v1/completions", &body);
    let expected = format!("Dal segno{}", plain["choices"][0]["text"].as_str().unwrap());
    let body = with(&body, json!({"echo": true}));
    assert_eq!(server.ok("/v1/completions", &body)["choices"][0]["text"], expected);
    assert_eq!(crate::support::joined(&server.stream("/v1/completions", &body), "/choices/0/text"), expected);
}

#[test]
fn sglang_scores_from_where_it_is_told_and_reuses_what_comes_before() {
    let server = Server::start("llama", &[]);
    let record = record("llama");
    let body = json!({"input_ids": record["tokens"], "return_logprob": true, "sampling_params": {"max_new_tokens": 1}});
    let meta =
        |start: usize| server.ok("/generate", &with(&body, json!({"logprob_start_len": start})))["meta_info"].clone();
    let scores =
        |meta: &Value| meta["input_token_logprobs"].as_array().unwrap().iter().map(|entry| entry[0].clone()).collect();
    let all: Value = scores(&meta(0));
    assert_scores(&all, &record);

    let late = meta(100);
    assert_eq!(late["cached_tokens"], 100);
    assert_eq!(late["input_token_logprobs"][0], json!([null, record["tokens"][100], null]));
    let found = late["input_token_logprobs"][1][0].as_f64().unwrap();
    assert!((found - all[101].as_f64().unwrap()).abs() < 0.01);
}
