//! On the CPU, how a prompt's cells came about changes no bit of a reply.

use serde_json::{Value, json};

use crate::support::{Server, fixture, start_file_on, tokens, with};

fn assert_same_bits(model: &str) {
    let folder = tempfile::tempdir().unwrap();
    let start = |flags: &[&str]| {
        let common = ["-c", "2048", "--slot-save-path", folder.path().to_str().unwrap()];
        start_file_on("cpu", model, &[&common, flags].concat()).unwrap()
    };
    // The repeats let the context draft.
    let prompt = [tokens(1, 330), tokens(1, 300)].concat();
    let request = json!({"prompt": prompt, "n_predict": 16, "seed": 5, "n_probs": 3, "ignore_eos": true, "id_slot": 0});
    let ask = |server: &Server| server.ok("/completion", &request)["completion_probabilities"].take();

    let plain = start(&["--spec-type", "none"]);
    plain.ok("/completion", &with(&request, json!({"prompt": prompt[..411], "n_predict": 1})));
    plain.slot_action(0, "save", "slot");
    let expected = ask(&plain);
    assert_eq!(expected.as_array().map(Vec::len), Some(16));
    assert_eq!(ask(&plain), expected, "{model}, cached");

    let drafted = start(&["-md", model, "--spec-draft-n-max", "5", "-t", "2"]);
    drafted.slot_action(0, "restore", "slot");
    assert_eq!(ask(&drafted), expected, "{model}, restored and drafted");

    let chunked = start(&["-b", "50", "-ub", "50", "-t", "3"]);
    let neighbour = json!({"prompt": tokens(2, 200), "n_predict": 20, "ignore_eos": true, "id_slot": 1});
    let found: Value = std::thread::scope(|scope| {
        scope.spawn(|| chunked.ok("/completion", &neighbour));
        ask(&chunked)
    });
    assert_eq!(found, expected, "{model}, cold, in chunks and beside another");
}

#[test]
fn every_kind_of_model_gives_the_same_bits_cold_cached_restored_chunked_batched_and_drafted() {
    for model in ["llama", "gemma3", "gemma4", "gpt-oss", "mamba", "mamba2", "qwen35", "qwen3next"] {
        assert_same_bits(&fixture(&format!("{model}.gguf")));
    }
}
