//! One model over several devices.

use serde_json::json;

use crate::support::{Server, fixture, limit, ptxsim, record, refusal, segno, start_on, tokens};

/// The prefill, a slot file's round trip, and decoding with drafts, each across the split.
fn assert_split_models_match(devices: &str) {
    let halves = ["-ts", "1,1"];
    let models = [("gemma3", &halves[..]), ("qwen35", &halves), ("gpt-oss", &["-ts", "1,1", "--n-cpu-moe", "1"])];
    assert_placed_models_match(devices, &models, "placement: ");
}

/// The same for models with these flags, of which the log has these words.
fn assert_placed_models_match(devices: &str, models: &[(&str, &[&str])], words: &str) {
    for &(model, more) in models {
        let folder = tempfile::tempdir().unwrap();
        let record = record(model);
        let path = folder.path().to_str().unwrap();
        let draft = fixture("qwen3.gguf");
        let flags = [&["-c", "512", "--slot-save-path", path, "-md", &draft], more].concat();
        let Some(server) = start_on(devices, model, &flags) else { return };
        let plan = server.log().lines().find(|line| line.contains("placement: ")).unwrap().to_owned();
        assert!(devices.split(',').all(|device| plan.contains(device)), "{plan}");
        assert!(server.log().contains(words), "{}", server.log());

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
    let server = Server::spawn(&mut command(&[])).unwrap();
    let record = record("gpt-oss");
    assert!(server.log().contains("cpu has layer 0 and the experts of layers 1 to 2"), "{}", server.log());
    let prompt = json!(record["tokens"].as_array().unwrap()[..=record["positions"][0].as_u64().unwrap() as usize]);
    server.assert_matches(prompt, &record, 0);

    let message = refusal(&mut command(&["-ngl", "99", "--port", "0"]));
    assert!(message.contains("MiB on cuda:0, which has"), "{message}");
    let advice = message.rsplit(": ").next().unwrap().strip_suffix(" would fit").unwrap();
    Server::spawn(&mut command(&advice.split(' ').collect::<Vec<_>>())).unwrap();
}

#[test]
fn cached_experts_match_transformers_with_drafts_and_after_a_restore() {
    let flags = ["--cpu-moe", "--moe-cache-mib", "1", "--moe-send-from", "2"];
    for device in ["cuda", "wgpu"] {
        assert_placed_models_match(device, &[("gpt-oss", &flags), ("qwen3next", &flags)], "expert cache: 1 MiB");
    }
}

#[test]
fn fit_prints_the_plan_that_a_start_then_takes() {
    let flags =
        ["-m", &fixture("gpt-oss.gguf"), "--device", "cuda", "-np", "1", "--fit-ctx", "5000", "--fit-target", "8180"];
    let output = segno(&["fit"]).args(flags).env("LD_LIBRARY_PATH", ptxsim()).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let server = Server::spawn(segno(&flags).env("LD_LIBRARY_PATH", ptxsim())).unwrap();
    let context = &server.get("/props").ok()["default_generation_settings"]["n_ctx"];
    assert!(printed.starts_with(&format!("context: {context} tokens")), "{printed}");
    let holds = printed.lines().find(|line| line.starts_with("cuda:0 has ")).unwrap();
    let row: Vec<_> = printed.lines().rfind(|line| line.starts_with("cuda:0")).unwrap().split_whitespace().collect();
    assert!(row[7].parse::<u32>().unwrap() <= 12 && row[8] == "8192", "{printed}");
    assert!(server.log().contains(&format!("{holds} ({} MiB)", row[7])), "{printed}{}", server.log());
}

#[test]
fn an_adapter_is_fitted_by_its_memory() {
    let mut command = segno(&["fit", "-m", &fixture("gpt-oss.gguf"), "--device", "wgpu", "-c", "262144", "-np", "1"]);
    let output = command.env("SEGNO_WGPU_MEMORY", "360").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    if !log.contains("device: ") {
        return crate::support::skip(log);
    }
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(printed.contains("wgpu:0 has layers 1 to 2 and the head\ncpu has layer 0"), "{printed}{log}");
}

#[test]
fn a_model_larger_than_ram_gives_the_same_reply_from_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let model = path.to_str().unwrap();
    let written = segno(&["synth", "qwen3-30b-a3b", "--layers", "1", "--vocabulary", "1024", "-o", model]).output();
    assert!(written.unwrap().status.success());
    let command = |mib: u64| {
        let mut command = segno(&["-m", model, "--device", "cpu", "-t", "1", "-c", "256", "-ub", "16"]);
        limit(&mut command, libc::RLIMIT_DATA, mib << 20, mib << 20).env("SEGNO_CPU_KERNELS", "portable");
        command.env("SEGNO_SELF_TEST", "off");
        command
    };
    let request = |seed| json!({"prompt": tokens(seed, 5), "n_predict": 3, "temperature": 0, "n_probs": 3});
    let expected = Server::spawn(&mut command(4096)).unwrap().ok("/completion", &request(1));

    let message = refusal(command(200).args(["--no-mmap", "--port", "0"]));
    assert!(message.contains("MiB on cpu, which has") && message.contains("--load-mode mmap"), "{message}");
    let server = Server::spawn(&mut command(200)).unwrap();
    assert!(server.log().contains("are read from the file as they are needed"), "{}", server.log());
    assert_eq!(server.ok("/completion", &request(1))["completion_probabilities"], expected["completion_probabilities"]);

    std::fs::File::options().write(true).open(&path).unwrap().set_len(1 << 20).unwrap();
    let failed = server.post("/completion", &request(2));
    assert!(failed.status == 500 && failed.text.contains("the model file model.gguf"), "{failed:?}");
}
