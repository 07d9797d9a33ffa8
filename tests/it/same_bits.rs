//! On the CPU, and on a GPU with `--deterministic`, how a prompt's cells came about changes no bit of a reply.

use serde_json::{Value, json};

use crate::support::{Server, families_with_other_state, fixture, start_file_on, tokens, with};

fn assert_same_bits(device: &str, model: &str, length: usize, placement: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let start = |flags: &[&str]| {
        let common = ["-c", "2048", "--slot-save-path", folder.path().to_str().unwrap()];
        let flag: &[&str] = if device == "cpu" { &[] } else { &["--deterministic"] };
        start_file_on(device, model, &[&common, flag, placement, flags].concat()).unwrap()
    };
    // The repeats let the context draft.
    let prompt = [tokens(1, length + 30), tokens(1, length)].concat();
    let request = json!({"prompt": prompt, "n_predict": 16, "seed": 5, "n_probs": 3, "ignore_eos": true, "id_slot": 0});
    let ask = |server: &Server| server.ok("/completion", &request)["completion_probabilities"].take();

    let plain = start(&["--spec-type", "none"]);
    plain.ok("/completion", &with(&request, json!({"prompt": prompt[..length * 137 / 100], "n_predict": 1})));
    plain.slot_action(0, "save", "slot");
    let expected = ask(&plain);
    assert_eq!(expected.as_array().map(Vec::len), Some(16));
    assert_eq!(ask(&plain), expected, "{model}, cached");

    let drafted = start(&["-md", model, "--spec-draft-n-max", "5", "-t", "2"]);
    drafted.slot_action(0, "restore", "slot");
    assert_eq!(ask(&drafted), expected, "{model}, restored and drafted");

    let chunked = start(&["-b", "50", "-ub", "50", "-t", "3"]);
    let neighbour = json!({"prompt": tokens(2, length * 2 / 3), "n_predict": 20, "ignore_eos": true, "id_slot": 1});
    let found: Value = std::thread::scope(|scope| {
        scope.spawn(|| chunked.ok("/completion", &neighbour));
        ask(&chunked)
    });
    assert_eq!(found, expected, "{model}, cold, in chunks and beside another");
}

#[test]
fn every_kind_of_model_gives_the_same_bits_cold_cached_restored_chunked_batched_and_drafted() {
    for model in ["llama", "gemma3", "gemma4", "gpt-oss", "mamba", "mamba2", "qwen35", "qwen3next"] {
        assert_same_bits("cpu", &fixture(&format!("{model}.gguf")), 300, &[]);
    }
}

#[test]
fn so_do_those_with_sparse_attention_streams_and_ngrams() {
    for model in families_with_other_state() {
        assert_same_bits("cpu", &model, 150, &[]);
    }
}

#[test]
fn so_does_a_gpu_that_is_asked_to() {
    assert_same_bits("cuda", &fixture("qwen35.gguf"), 30, &[]);
}

#[test]
fn so_does_one_whose_experts_are_in_ram() {
    assert_same_bits("cuda", &fixture("gpt-oss.gguf"), 20, &["--cpu-moe", "--moe-cache-mib", "1"]);
}

#[test]
fn a_gpu_answers_the_same_request_with_the_same_bits_unasked() {
    for (device, model) in [("cuda", "llama"), ("cuda", "gemma3"), ("wgpu", "llama"), ("wgpu", "qwen35")] {
        let Some(server) = start_file_on(device, &fixture(&format!("{model}.gguf")), &["-c", "512"]) else { continue };
        let request = json!({"prompt": tokens(1, 50), "n_predict": 4, "seed": 5, "n_probs": 3, "ignore_eos": true});
        let [first, second] = [(); 2].map(|()| server.ok("/completion", &request));
        assert_eq!(second["timings"]["cache_n"], 49, "{model} on {device}");
        assert_eq!(first["completion_probabilities"], second["completion_probabilities"], "{model} on {device}");
    }
}
