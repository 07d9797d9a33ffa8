//! One model over several devices.

use serde_json::json;

use crate::support::{Server, fixture, ptxsim, record, refusal, segno, start_on};

/// The prefill, a slot file's round trip, and decoding with drafts, each across the split.
fn assert_split_models_match(devices: &str) {
    for (model, more) in [("gemma3", &[][..]), ("qwen35", &[]), ("gpt-oss", &["--n-cpu-moe", "1"])] {
        let (folder, record) = (tempfile::tempdir().unwrap(), record(model));
        let (path, draft) = (folder.path().to_str().unwrap(), fixture("qwen3.gguf"));
        let flags = [&["-ts", "1,1", "-c", "512", "--slot-save-path", path, "-md", &draft], more].concat();
        let Some(server) = start_on(devices, model, &flags) else { return };
        let plan = server.log().lines().find(|line| line.contains("placement: ")).unwrap().to_owned();
        assert!(devices.split(',').all(|device| plan.contains(device)), "{plan}");

        let last = record["positions"].as_array().unwrap().len() - 1;
        let prompt =
            json!(record["tokens"].as_array().unwrap()[..=record["positions"][last].as_u64().unwrap() as usize]);
        let cold = server.assert_matches(prompt.clone(), &record, last);
        let slot = cold["id_slot"].as_u64().unwrap() as usize;
        for action in ["save", "erase", "restore"] {
            server.slot_action(slot, action, "split");
        }
        assert_eq!(server.assert_matches(prompt, &record, last)["timings"]["prompt_n"], 1, "{model}");

        let request = json!({"prompt": record["tokens"], "n_predict": 4, "temperature": 0, "return_tokens": true});
        let reply = server.ok("/completion", &request);
        let tolerance = record["tolerance"].as_f64().unwrap();
        let sure = (0..4).take_while(|&step| record["greedy_margin"][step].as_f64().unwrap() > 2.0 * tolerance).count();
        assert_eq!(
            reply["tokens"].as_array().unwrap()[..sure],
            record["greedy"].as_array().unwrap()[..sure],
            "{model}"
        );
        assert!(reply["timings"]["draft_n"].as_u64() > Some(0));
    }
}

#[test]
fn split_over_cpu_and_wgpu_matches_transformers() {
    assert_split_models_match("cpu,wgpu");
}

#[test]
fn split_over_cpu_and_cuda_matches_transformers() {
    assert_split_models_match("cpu,cuda");
}

#[test]
fn split_over_two_cuda_cards_matches_transformers() {
    assert_split_models_match("cuda:0,cuda:1");
}

#[test]
fn llama_cpps_flags_move_experts_and_choose_the_card() {
    let flags = ["-c", "256", "-ot", "exps=CPU", "-mg", "1", "-sm", "none"];
    let log = start_on("auto", "gpt-oss", &flags).unwrap().log();
    let plan = log.lines().find(|line| line.contains("placement: ")).unwrap();
    assert!(plan.contains("cuda:1 has layers 0 to") && !plan.contains("cuda:0"), "{plan}");
    assert!(plan.contains("cpu has the experts of layers 0 to"), "{plan}");
}

#[test]
fn model_larger_than_the_card_is_fitted_unless_flags_forbid_it() {
    let command = |flags: &[&str]| {
        let mut command = segno(&["-m", &fixture("gpt-oss.gguf"), "--device", "cuda", "-c", "262144", "-np", "1"]);
        command.args(flags).env("LD_LIBRARY_PATH", ptxsim()).env("PTXSIM_MEMORY_MB", "360");
        command
    };
    let (server, record) = (Server::spawn(&mut command(&[])).unwrap(), record("gpt-oss"));
    assert!(server.log().contains("cpu has layer 0 and the experts of layers 1 to 2"), "{}", server.log());
    let prompt = json!(record["tokens"].as_array().unwrap()[..=record["positions"][0].as_u64().unwrap() as usize]);
    server.assert_matches(prompt, &record, 0);

    let message = refusal(&mut command(&["-ngl", "99", "--port", "0"]));
    assert!(message.contains("MiB on cuda:0, which has"), "{message}");
    let advice = message.rsplit(": ").next().unwrap().strip_suffix(" would fit").unwrap();
    Server::spawn(&mut command(&advice.split(' ').collect::<Vec<_>>())).unwrap();
}
