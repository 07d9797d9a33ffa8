//! LoRA adapters, against llama-server's log-probabilities.

use serde_json::{Value, json};

use crate::support::{Client, Server, fixture, record, refusal, segno, start_on, with};

fn adapter() -> String {
    fixture("adapters/llama-lora.gguf")
}

fn at(scale: f64) -> Value {
    json!({"lora": [{"id": 0, "scale": scale}]})
}

fn request(more: Value) -> Value {
    let prompt = &record("adapters/llama-lora")["tokens"];
    with(&json!({"prompt": prompt, "n_predict": 1, "temperature": 0, "n_probs": 100}), more)
}

/// Asserts that the reply is llama-server's at `scale`, and returns the number of tokens that came from the cache.
#[track_caller]
fn assert_at(server: &Client, more: Value, scale: f64) -> u64 {
    let record = record("adapters/llama-lora");
    let case = record["cases"].as_array().unwrap().iter().find(|case| case["scale"].as_f64() == Some(scale)).unwrap();
    let reply = server.ok("/completion", &request(more));
    let found = reply["completion_probabilities"][0]["top_logprobs"].as_array().unwrap();
    for expected in case["top"].as_array().unwrap() {
        let found = found.iter().find(|entry| entry["id"] == expected[0]).unwrap()["logprob"].as_f64().unwrap();
        assert!((found - expected[1].as_f64().unwrap()).abs() <= 0.05, "at {scale}: {found} for {expected}");
    }
    reply["timings"]["cache_n"].as_u64().unwrap()
}

#[test]
fn each_scale_has_its_own_cache_on_every_backend() {
    for device in ["cpu", "cuda:0", "wgpu", "cuda:0,cuda:1"] {
        let Some(server) = start_on(device, "llama", &["--lora", &adapter(), "-c", "1024"]) else { continue };
        for cached in [0, 99] {
            for scale in [0.0, 0.5, 1.0] {
                assert_eq!(assert_at(&server, at(scale), scale), cached, "{device}");
            }
        }
    }
}

#[test]
fn requests_at_different_scales_share_steps() {
    let server = Server::start("llama", &["--lora", &adapter(), "--metrics", "-c", "100000"]);
    let _endless = server
        .begin("/completion", &request(json!({"n_predict": -1, "ignore_eos": true, "n_probs": 0, "prompt": [300]})));
    crate::support::wait_until("it runs", || server.metric("llamacpp:requests_processing") == 1.0);
    std::thread::scope(|scope| {
        for scale in [0.0, 0.5, 1.0] {
            let server: &Client = &server;
            scope.spawn(move || assert_eq!(assert_at(server, at(scale), scale), 0));
        }
    });
    assert_eq!(server.metric("llamacpp:requests_processing"), 1.0);
    assert!(server.metric("llamacpp:n_busy_slots_per_decode") > 1.0);
}

#[test]
fn flags_and_the_route_set_the_defaults() {
    let scaled = format!("{}:0.5", adapter());
    let server = Server::start("llama", &["--lora-scaled", &scaled, "--replicas", "2"]);
    assert_eq!(server.get("/lora-adapters").ok(), json!([{"id": 0, "path": adapter(), "scale": 0.5}]));
    assert_at(&server, json!({}), 0.5);
    assert_at(&server, json!({"lora": []}), 0.5);
    for (list, scale) in [(json!([{"id": 0, "scale": 1}]), 1.0), (json!([]), 0.0)] {
        server.ok("/lora-adapters", &list);
        for slot in [0, 4] {
            assert_at(&server, json!({"id_slot": slot}), scale);
        }
    }
    server.refuses("/lora-adapters", &json!([{"id": 1, "scale": 1}]), "no adapter 1");
    server.refuses("/lora-adapters", &json!({"id": 0, "scale": 1}), "must be a JSON array");
    server.refuses("/completion", &request(json!({"lora": [{"id": 1, "scale": 1}]})), "no adapter 1");
    server.refuses("/completion", &request(json!({"lora": [{"id": 0}]})), "lora[0].scale");
    server.refuses("/completion", &request(at(1e9)), "a scale must be");

    let twice = format!("{0},{0}", adapter());
    let server = Server::start("llama", &["--lora", &twice, "--lora-init-without-apply"]);
    assert_at(&server, json!({}), 0.0);
    assert_at(&server, json!({"lora": [{"id": 0, "scale": 0.25}, {"id": 1, "scale": 0.75}]}), 1.0);

    let line = refusal(&mut segno(&["-m", &fixture("qwen3.gguf"), "--lora", &adapter(), "--port", "0"]));
    assert!(line.contains("llama-lora.gguf") && line.contains("made for this model"), "{line}");
}

#[test]
fn stored_state_keeps_its_adapters() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    for store in ["--slot-save-path", "--cache-disk"] {
        let saves = store == "--slot-save-path";
        let server = Server::start("llama", &["--lora", &adapter(), store, path]);
        assert_at(&server, with(&at(0.5), json!({"id_slot": 0})), 0.5);
        saves.then(|| server.slot_action(0, "save", "half"));
        assert!(server.terminate().success());

        let plain = Server::start("llama", &[store, path]);
        saves.then(|| plain.slot_action(0, "restore", "half"));
        assert_eq!(assert_at(&plain, json!({}), 0.0), 0);
        assert!(plain.terminate().success());

        // The adapter now has another id, and one that is off changes nothing.
        let server = Server::start("llama", &["--lora", &format!("{0},{0}", adapter()), store, path]);
        saves.then(|| server.slot_action(0, "restore", "half"));
        assert_eq!(assert_at(&server, at(1.0), 1.0), 0);
        assert_eq!(assert_at(&server, json!({"lora": [{"id": 1, "scale": 0.5}]}), 0.5), 99);
        assert_eq!(assert_at(&server, at(0.0), 0.0), if saves { 0 } else { 99 });
    }
}
