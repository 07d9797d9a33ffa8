//! Embeddings and reranking, against what transformers and sentence-transformers give.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::support::{Client, Server, fixture, ptxsim, record, refusal, segno, skip, start_on, tokens, with};

const TINY: [&str; 8] = [
    "bert",
    "xlm-roberta-rank",
    "nomic-bert",
    "modern-bert",
    "modern-bert-rank",
    "gemma-embedding",
    "qwen3",
    "qwen3-reranker",
];

fn floats(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn column(list: &Value, key: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn cosine(a: &[f32], b: &[f32]) -> f32 {
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

#[track_caller]
fn assert_near(found: &[f32], expected: &[f32], tolerance: f32) {
    let is_near = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= tolerance);
    assert!(is_near && found.len() == expected.len(), "{found:?} for {expected:?}");
}

fn embed(server: &Client, body: Value) -> Vec<Vec<f32>> {
    column(&server.ok("/v1/embeddings", &body)["data"], "embedding").iter().map(floats).collect()
}

/// For each of a record's texts, its vector as the model gives it, or its score.
fn answers(server: &Client, record: &Value) -> Vec<Vec<f32>> {
    let texts = column(&record["cases"], "text");
    if record["query"].is_null() {
        return embed(server, json!({"input": texts, "embd_normalize": -1}));
    }
    let reply = server.ok("/v1/rerank", &json!({"query": record["query"], "documents": texts}));
    let mut scores = vec![Vec::new(); texts.len()];
    for result in reply["results"].as_array().unwrap() {
        scores[result["index"].as_u64().unwrap() as usize].push(result["relevance_score"].as_f64().unwrap() as f32);
    }
    scores
}

fn tiny_models_match_transformers(device: &str) {
    for name in TINY.map(|name| format!("encoders/{name}")) {
        // The longest text is more than a step.
        let Some(server) = start_on(device, &name, &["-ub", "48", "-c", "512"]) else { return };
        let record = record(&name);
        for (found, case) in answers(&server, &record).iter().zip(record["cases"].as_array().unwrap()) {
            let reply = server.ok("/tokenize", &json!({"content": case["text"], "add_special": true}));
            assert_eq!(reply["tokens"], case["tokens"], "{name}: {}", case["text"]);
            assert_near(found, &floats(&case["values"]), 0.01);
        }
    }
}

fn real_models_match_sentence_transformers(device: &str) {
    for name in ["all-minilm", "ms-marco"] {
        let record = record(&format!("encoders/{name}"));
        let mut command = segno(&["-hf", &format!("{}:f16", record["model"].as_str().unwrap()), "--device", device]);
        if device == "cuda" {
            command.env("LD_LIBRARY_PATH", ptxsim());
        }
        let server = match Server::spawn(&mut command) {
            Ok(server) => server,
            Err(log) if log.contains("device: ") => panic!("{log}"),
            Err(log) => return skip(log),
        };
        for (found, expected) in answers(&server, &record).iter().zip(column(&record["cases"], "values")) {
            let expected = floats(&expected);
            if record["query"].is_null() {
                println!("{device}, {name}: a cosine of {}", cosine(found, &expected));
                assert!(cosine(found, &expected) >= 0.999);
            } else {
                println!("{device}, {name}: {found:?} for {expected:?}");
                assert_near(found, &expected, 0.1);
            }
        }
    }
}

#[test]
fn cpu_matches_transformers() {
    tiny_models_match_transformers("cpu");
    real_models_match_sentence_transformers("cpu");
}

#[test]
fn wgpu_matches_transformers() {
    tiny_models_match_transformers("wgpu");
    real_models_match_sentence_transformers("wgpu");
}

#[test]
fn simulated_cuda_matches_transformers() {
    tiny_models_match_transformers("cuda:0");
    real_models_match_sentence_transformers("cuda");
}

#[test]
fn the_reference_and_a_split_match_transformers() {
    tiny_models_match_transformers("reference");
    tiny_models_match_transformers("cuda:0,cuda:1");
}

#[test]
fn every_form_of_request_gives_the_same_vector() {
    let server = Server::start("encoders/bert", &[]);
    let case = &record("encoders/bert")["cases"][0];
    let text = &case["text"];
    let unit = |values: &[f32]| values.iter().map(|x| x / dot(values, values).sqrt()).collect::<Vec<_>>();
    let whole = floats(&case["values"]);
    let expected = unit(&whole);
    for input in [text.clone(), json!([text]), case["tokens"].clone(), json!([case["tokens"]])] {
        let reply = server.ok("/v1/embeddings", &json!({"input": input, "model": "mine"}));
        assert_near(&floats(&reply["data"][0]["embedding"]), &expected, 0.002);
        assert_eq!(reply["usage"]["prompt_tokens"], case["tokens"].as_array().unwrap().len());
        assert_eq!(reply["model"], "mine");
    }
    assert_near(&embed(&server, json!({"input": text, "dimensions": 5}))[0], &unit(&whole[..5]), 0.005);

    let reply = server.ok("/v1/embeddings", &json!({"input": text, "encoding_format": "base64"}));
    let bytes = BASE64_STANDARD.decode(reply["data"][0]["embedding"].as_str().unwrap()).unwrap();
    assert_near(&bytemuck::pod_collect_to_vec(&bytes), &expected, 0.002);
    for route in ["/embedding", "/embeddings"] {
        assert_near(&floats(&server.ok(route, &json!({"content": text}))[0]["embedding"][0]), &expected, 0.002);
    }

    let unpooled = Server::start("encoders/bert", &["--pooling", "none"]);
    let rows = &unpooled.ok("/embedding", &json!({"content": text}))[0]["embedding"];
    assert_eq!(rows.as_array().unwrap().len(), case["tokens"].as_array().unwrap().len());
    assert_near(&floats(&rows[0]), &whole, 0.01);
    unpooled.refuses("/v1/embeddings", &json!({"input": text}), "Pooling type 'none'");
}

#[test]
fn inputs_share_steps_and_do_not_see_each_other() {
    let server = Server::start("encoders/modern-bert", &["--metrics"]);
    let inputs: Vec<Vec<u32>> = (0..150).map(|seed| tokens(seed, 1 + seed as usize % 9)).collect();
    let inputs: Vec<Vec<u32>> = inputs.iter().map(|input| input.iter().map(|token| token % 60).collect()).collect();
    let together = embed(&server, json!({"input": inputs}));
    assert_eq!(server.metric("llamacpp:n_decode_total"), 3.0);
    for index in [0, 63, 64, 149] {
        assert_near(&embed(&server, json!({"input": inputs[index]}))[0], &together[index], 0.002);
    }
}

#[test]
fn a_decoder_pools_the_same_whatever_is_cached() {
    for model in ["llama", "qwen35"] {
        let input = tokens(1, 90);
        let unpooled = Server::start(model, &["--embeddings"]);
        let reply = unpooled.ok("/embedding", &json!({"content": input}));
        let rows: Vec<_> = reply[0]["embedding"].as_array().unwrap().iter().map(floats).collect();
        let mean = (0..rows[0].len()).map(|column| rows.iter().map(|row| row[column]).sum::<f32>() / 90.0).collect();
        for (pooling, expected) in [("mean", &mean), ("cls", &rows[0]), ("last", &rows[89])] {
            let server = Server::start(model, &["--pooling", pooling, "-ub", "32"]);
            server.ok("/completion", &json!({"prompt": input, "n_predict": 2}));
            for found in embed(&server, json!({"input": [input, input], "embd_normalize": -1})) {
                assert_near(&found, expected, 0.02);
            }
        }
    }
}

#[test]
fn reranking_answers_in_both_forms() {
    let server = Server::start("encoders/xlm-roberta-rank", &[]);
    let record = record("encoders/xlm-roberta-rank");
    let texts = column(&record["cases"], "text");
    let scores: Vec<_> = column(&record["cases"], "values").iter().map(floats).collect();
    let mut order: Vec<usize> = (0..texts.len()).collect();
    order.sort_by(|&a, &b| scores[b][0].total_cmp(&scores[a][0]));
    let query = json!({"query": record["query"]});
    for route in ["/rerank", "/reranking", "/v1/rerank", "/v1/reranking"] {
        let reply = server.ok(route, &with(&query, json!({"documents": texts, "top_n": 2, "return_documents": true})));
        assert_eq!(column(&reply["results"], "index"), order[..2]);
        assert_eq!(reply["results"][0]["document"]["text"], texts[order[0]]);
        let reply = server.ok(route, &with(&query, json!({"texts": texts, "return_text": true})));
        assert_eq!(column(&reply, "index"), order);
        assert_eq!(reply[1]["text"], texts[order[1]]);
    }
    server.refuses("/rerank", &with(&query, json!({"documents": ["a", ""]})), "documents[1]: must not be empty");
    server.refuses("/rerank", &json!({"documents": ["a"]}), "query");
    server.refuses("/rerank", &query, "documents");
    server.refuses("/v1/embeddings", &json!({"input": "a"}), "is a reranker");
}

#[test]
fn bad_input_is_named() {
    let server = Server::start("encoders/bert", &[]);
    let refusals = [
        (json!({}), "must be provided"),
        (json!({"input": ""}), "input: must not be empty"),
        (json!({"input": []}), "input: must not be empty"),
        (json!({"input": ["a", ""]}), "input[1]: must not be empty"),
        (json!({"input": [[1], []]}), "input[1]: must not be empty"),
        (json!({"input": ["a", "a ".repeat(255), "a"]}), "input[1]: has 257 tokens, and the model takes 256"),
        (json!({"input": [[1], [9999]]}), "input[1]"),
        (json!({"input": vec!["a"; 2049]}), "at most 2048 inputs"),
        (json!({"input": "a", "dimensions": 33}), "from 1 to 32"),
        (json!({"input": "a", "encoding_format": "int8"}), "float or base64"),
    ];
    for (body, words) in refusals {
        server.refuses("/v1/embeddings", &body, words);
    }
    assert_eq!(embed(&server, json!({"input": "a ".repeat(254)})).len(), 1);
    server.refuses("/completion", &json!({"prompt": "a"}), "is an encoder");
    server.refuses("/v1/chat/completions", &json!({"messages": [{"role": "user", "content": "a"}]}), "is an encoder");
    server.refuses("/rerank", &json!({"query": "a", "documents": ["a"]}), "does not rank");

    let model = fixture("encoders/bert.gguf");
    assert!(refusal(&mut segno(&["-m", &model, "--reranking", "--port", "0"])).contains("no classifier"));
    assert!(refusal(&mut segno(&["run", "-m", &model, "-p", "a"])).contains("is an encoder"));
    assert!(refusal(&mut segno(&["bench", "-m", &model])).contains("is an encoder"));
    assert_eq!(Server::start("llama", &[]).post("/v1/embeddings", &json!({"input": "a"})).status, 501);
}
