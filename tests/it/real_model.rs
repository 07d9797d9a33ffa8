//! SmolLM2, fetched with `-hf`, on each backend.

use serde_json::json;

use crate::support::{Server, ptxsim, segno, skip};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn start(device: &str, flags: &[&str]) -> Option<Server> {
    let mut command = segno(&["serve", "-hf", MODEL, "--device", device, "-c", "256", "-np", "1", "-ub", "64"]);
    if device == "cuda" {
        command.env("LD_LIBRARY_PATH", ptxsim());
    }
    match Server::spawn(command.args(flags)) {
        Ok(server) => Some(server),
        // The device is announced once it is open and the model is at hand.
        Err(log) if log.contains("device: ") => panic!("{log}"),
        Err(log) => {
            skip(log);
            None
        }
    }
}

fn ask_for_the_capital(device: &str) {
    let Some(server) = start(device, &[]) else { return };
    let messages = json!([{"role": "user", "content": "What is the capital of France?"}]);
    let reply = server.ok("/v1/chat/completions", &json!({"messages": messages, "temperature": 0, "max_tokens": 8}));
    assert!(reply["choices"][0]["message"]["content"].as_str().unwrap().contains("Paris"), "{reply}");
    assert_eq!(reply["model"], MODEL);
}

#[test]
fn cpu_names_the_capital_of_france() {
    ask_for_the_capital("cpu");
}

/// A model that drafts for itself from the whole vocabulary is always right, so what is rejected here is what the smaller
/// vocabulary costs.
#[test]
fn cpu_guesses_from_part_of_the_vocabulary_and_misses_few_tokens() {
    let Some(plain) = start("cpu", &["--spec-type", "none"]) else { return };
    let drafted = start("cpu", &["-hfd", MODEL, "--spec-type", "draft-simple", "--spec-draft-n-max", "1"]).unwrap();
    let mut guesses = 0;
    let mut accepted = 0;
    for prompt in ["The largest animals of the sea are", "To make bread, you need", "The planets of the Sun are"] {
        let request = json!({"prompt": prompt, "temperature": 0, "n_predict": 60, "ignore_eos": true});
        let reply = drafted.ok("/completion", &request);
        assert_eq!(reply["content"], plain.ok("/completion", &request)["content"]);
        guesses += reply["timings"]["draft_n"].as_u64().unwrap();
        accepted += reply["timings"]["draft_n_accepted"].as_u64().unwrap();
    }
    assert!(accepted < guesses && accepted * 10 >= guesses * 9, "{accepted} of {guesses}");
}

#[test]
fn wgpu_names_the_capital_of_france() {
    ask_for_the_capital("wgpu");
}

#[test]
fn simulated_cuda_names_the_capital_of_france() {
    let Some(server) = start("cuda", &[]) else { return };
    let reply =
        server.ok("/completion", &json!({"prompt": "The capital of France is", "temperature": 0, "n_predict": 2}));
    assert!(reply["content"].as_str().unwrap().contains("Paris"), "{reply}");
}

#[cfg(target_os = "linux")]
#[test]
fn cpu_replicas_share_one_copy_of_the_weights() {
    let resident = |replicas| {
        let server = start("cpu", &["--replicas", replicas])?;
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")).unwrap();
        Some((
            kib.parse::<u64>().unwrap() << 10,
            server.get("/models").ok()["data"][0]["meta"]["size"].as_u64().unwrap(),
        ))
    };
    let Some(((one, weights), (four, _))) = resident("1").zip(resident("4")) else { return };
    assert!(one > weights / 2 && four < one + weights / 2, "{weights} bytes of weights, {one} alone, {four} with four");
}
