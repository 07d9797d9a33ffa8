//! The projectors whose images have their own size, on the models that `.ci/references` makes.

use std::path::PathBuf;

use base64::prelude::*;
use serde_json::{Value, json};

use crate::support::{Server, references, start_file_on};

const MODELS: [&str; 5] = ["qwen35", "qwen3vl", "qwen25vl", "gemma4", "gemma4e"];

struct Sighted {
    folder: PathBuf,
    name: &'static str,
    record: Value,
}

impl Sighted {
    fn all() -> Vec<Self> {
        let Some(folder) = references("vision") else { return Vec::new() };
        let record =
            |name| serde_json::from_slice(&std::fs::read(folder.join(format!("{name}.json"))).unwrap()).unwrap();
        MODELS.map(|name| Self { folder: folder.clone(), name, record: record(name) }).into()
    }

    fn start(&self, devices: &str, flags: &[&str]) -> Option<Server> {
        let [model, projector] =
            ["", "-mmproj"].map(|end| format!("{}/{}{end}.gguf", self.folder.display(), self.name));
        let [least, most] = ["min_tokens", "max_tokens"].map(|key| self.record[key].to_string());
        let own = ["--mmproj", &projector, "--image-min-tokens", &least, "--image-max-tokens", &most, "-c", "1024"];
        start_file_on(devices, &model, &[&own, flags].concat())
    }

    fn images(&self, case: &Value) -> Vec<String> {
        let read =
            |name: &Value| BASE64_STANDARD.encode(std::fs::read(self.folder.join(name.as_str().unwrap())).unwrap());
        case["images"].as_array().unwrap().iter().map(read).collect()
    }

    #[track_caller]
    fn assert_close(&self, found: &Value, case: &Value, index: usize) {
        let [ids, logprobs] = ["top_ids", "top_logprobs"].map(|key| case[key][index].as_array().unwrap());
        for (id, expected) in ids.iter().zip(logprobs) {
            let entry = found["top_logprobs"].as_array().unwrap().iter().find(|entry| entry["id"] == *id);
            let error = entry.map_or(f64::MAX, |entry| entry["logprob"].as_f64().unwrap()) - expected.as_f64().unwrap();
            let is_close = error.abs() <= self.record["tolerance"].as_f64().unwrap();
            assert!(is_close, "{}, {}, prefix {index}: token {id} is off by {error}", self.name, case["images"]);
        }
    }

    fn assert_case_matches(&self, server: &Server, case: &Value) {
        for (index, prefix) in case["prefixes"].as_array().unwrap().iter().enumerate() {
            let prompt = json!({"prompt_string": prefix, "multimodal_data": self.images(case)});
            let reply =
                server.ok("/completion", &json!({"prompt": prompt, "n_predict": 1, "temperature": 0, "n_probs": 100}));
            assert_eq!(reply["tokens_evaluated"], case["positions"][index].as_u64().unwrap() + 1);
            self.assert_close(&reply["completion_probabilities"][0], case, index);
        }
    }

    /// Returns how many of the prompt's tokens were computed.
    fn assert_chat_matches(&self, server: &Server, case: &Value) -> u64 {
        let url = format!("data:image/png;base64,{}", self.images(case)[0]);
        let content =
            json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]);
        let messages = json!([{"role": "user", "content": content}]);
        let body =
            json!({"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": true, "top_logprobs": 20});
        let reply = server.ok("/v1/chat/completions", &body);
        assert_eq!(reply["usage"]["prompt_tokens"], case["positions"][0].as_u64().unwrap() + 1, "{}", case["images"]);
        self.assert_close(&reply["choices"][0]["logprobs"]["content"][0], case, 0);
        reply["timings"]["prompt_n"].as_u64().unwrap()
    }
}

/// The last case has two images.
fn assert_cases_match(devices: &str, flags: &[&str], cases: std::ops::Range<usize>) {
    for model in Sighted::all() {
        let Some(server) = model.start(devices, flags) else { return };
        for case in cases.clone() {
            model.assert_case_matches(&server, &model.record["cases"][case]);
        }
    }
}

#[test]
fn the_cpu_matches_transformers_in_steps_smaller_than_an_image() {
    assert_cases_match("cpu", &["-ub", "11"], 0..3);
}

#[test]
fn two_devices_match_transformers() {
    assert_cases_match("cpu,reference", &["-ts", "1,1"], 2..3);
}

#[test]
fn cuda_matches_transformers() {
    assert_cases_match("cuda", &[], 2..3);
}

#[test]
fn wgpu_matches_transformers() {
    assert_cases_match("wgpu", &[], 2..3);
}

#[test]
fn odd_sizes_match_transformers_and_cost_one_token_when_resent_also_after_a_restart() {
    for model in Sighted::all() {
        let disk = tempfile::tempdir().unwrap();
        let flags = ["--cache-disk", disk.path().to_str().unwrap(), "--metrics"];
        let chats = model.record["chats"].as_array().unwrap();
        let server = model.start("cpu", &flags).unwrap();
        for chat in chats {
            assert!(model.assert_chat_matches(&server, chat) > 12);
            assert_eq!(model.assert_chat_matches(&server, chat), 1, "{}", model.name);
        }
        assert!(server.terminate().success());
        let restarted = model.start("cpu", &flags).unwrap();
        for chat in chats {
            assert_eq!(model.assert_chat_matches(&restarted, chat), 1, "{}", model.name);
        }
        assert_eq!(restarted.metric("segno:images_encoded_total"), 0.0);
    }
}
