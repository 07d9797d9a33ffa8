//! What users stored with a release opens in every later one. tests/formats has a file of each version, which is never
//! made again. The states are those of qwen35.gguf, with qwen3.gguf as its draft model, after the prompt below.

use std::path::Path;

use serde_json::json;

use crate::support::{Server, fixture, segno};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats");

fn start(flags: &[&str]) -> Server {
    Server::start("qwen35", &[&["-c", "256", "-md", &fixture("qwen3.gguf")], flags].concat())
}

/// A resend needs a checkpoint, and a longer prompt the state at the end.
fn assert_state_is_whole(server: &Server) {
    let fresh = Server::start("qwen35", &["-c", "256"]);
    for (length, cached) in [(40, 39), (45, 40)] {
        let request =
            json!({"prompt": (300..300 + length).collect::<Vec<_>>(), "n_predict": 1, "temperature": 0, "n_probs": 1});
        let [found, expected] = [server, &fresh].map(|server| server.ok("/completion", &request));
        assert_eq!(found["timings"]["cache_n"], cached);
        let [found, expected] = [&found, &expected].map(|reply| &reply["completion_probabilities"][0]);
        assert_eq!(found["id"], expected["id"]);
        assert!((found["logprob"].as_f64().unwrap() - expected["logprob"].as_f64().unwrap()).abs() < 0.01);
    }
}

fn copy(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().flatten() {
        let from = entry.path();
        let to = to.join(entry.file_name());
        if from.is_dir() { copy(&from, &to) } else { _ = std::fs::copy(from, to).unwrap() }
    }
}

#[test]
fn slot_file_of_version_1_restores() {
    let server = start(&["--slot-save-path", FOLDER]);
    let reply = server.slot_action(0, "restore", "slot-v1");
    assert_eq!(json!([reply["n_restored"], reply["n_damaged_checkpoints"]]), json!([40, 0]));
    assert_state_is_whole(&server);
}

/// This one is of llama.gguf, with its adapter at scale 0.5.
#[test]
fn slot_file_of_version_2_restores() {
    let server = Server::start("llama", &["--slot-save-path", FOLDER, "--lora", &fixture("adapters/llama-lora.gguf")]);
    server.slot_action(0, "restore", "slot-v2");
    let ask = |scale: f32, cache_prompt: bool| {
        let lora = json!([{"id": 0, "scale": scale}]);
        let prompt: Vec<_> = (300..312).collect();
        let request =
            json!({"prompt": prompt, "n_predict": 1, "n_probs": 1, "lora": lora, "cache_prompt": cache_prompt});
        let reply = server.ok("/completion", &request);
        let best = &reply["completion_probabilities"][0]["top_logprobs"][0];
        (reply["timings"]["cache_n"].as_u64().unwrap(), best["logprob"].as_f64().unwrap())
    };
    assert_eq!(ask(1.0, true).0, 0);
    let (cached, found) = ask(0.5, true);
    assert_eq!(cached, 10);
    assert!((found - ask(0.5, false).1).abs() < 0.01);
}

#[test]
fn disk_cache_of_version_1_is_used() {
    let folder = tempfile::tempdir().unwrap();
    copy(&Path::new(FOLDER).join("disk-v1"), folder.path());
    assert_state_is_whole(&start(&["--cache-disk", folder.path().to_str().unwrap()]));
}

/// Its later sections split a node of that prompt, and add others whose pages are not kept here.
#[test]
fn disk_cache_with_an_index_of_version_2_is_used() {
    let folder = tempfile::tempdir().unwrap();
    for part in ["disk-v1", "index-v2"] {
        copy(&Path::new(FOLDER).join(part), folder.path());
    }
    assert_state_is_whole(&start(&["--cache-disk", folder.path().to_str().unwrap()]));
}

/// The expected log-probabilities are those of the safetensors that it was converted from, computed in NumPy.
#[test]
fn conversion_of_version_1_is_served_without_its_source() {
    let mut command = segno(&["-hf", "owner/tiny:F16", "--offline", "--device", "cpu", "-t", "1"]);
    let folder = tempfile::tempdir().unwrap();
    copy(&Path::new(FOLDER).join("models-v1"), folder.path());
    let server = Server::spawn(command.env("SEGNO_CACHE", folder.path())).unwrap();
    let reply = server.ok("/completion", &json!({"prompt": "ab ab ba", "n_predict": 1, "n_probs": 8}));
    let top = reply["completion_probabilities"][0]["top_logprobs"].as_array().unwrap();
    for (id, expected) in [-3.202, -2.548, -2.689, -1.234, -3.235, -2.007, -1.169, -3.283].into_iter().enumerate() {
        let found = top.iter().find(|entry| entry["id"] == id).unwrap()["logprob"].as_f64().unwrap();
        assert!((found - expected).abs() < 0.005, "token {id}: {found}");
    }
}
