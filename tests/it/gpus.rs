//! What the GPU backends do on other drivers and in trouble, as the environment of ptxsim and of lavapipe arranges it.

use std::process::Command;

use serde_json::json;

use crate::support::{Server, fixture, ptxsim, refusal, segno, skip};

/// A few tokens on a simulated card with these settings.
fn decode(device: &str, settings: &[(&str, &str)], more: &[&str]) -> Command {
    let mut command =
        segno(&["bench", "-m", &fixture("llama.gguf"), "--device", device, "-p", "0", "-n", "3", "-r", "1"]);
    command.args(more).env("LD_LIBRARY_PATH", ptxsim()).envs(settings.iter().copied());
    command
}

#[test]
fn cuda_failures_name_their_cause_and_a_remedy() {
    for (setting, words) in [
        (("PTXSIM_DRIVER_VERSION", "12020"), ["CUDA 12.2", "install release 550"]),
        (("PTXSIM_DEVICES", "0"), ["no CUDA-capable device", "CUDA_VISIBLE_DEVICES"]),
        (("PTXSIM_MEMORY_MB", "1"), ["has 1 MiB free", "-ngl 1 would fit"]),
        // The weights fit, so it is the driver that refuses the scratch memory.
        (("PTXSIM_MEMORY_MB", "5"), ["out of memory", "use a smaller model"]),
        (("PTXSIM_LOSE_AFTER", "20"), ["the GPU is lost", "nvidia-smi"]),
        (("SEGNO_CUDA_TUNING", "gemm_warps=3"), ["SEGNO_CUDA_TUNING", "one of [8, 4]"]),
    ] {
        let error = refusal(&mut decode("cuda", &[setting], &["-ngl", "all"]));
        assert!(words.iter().all(|word| error.contains(word)), "{setting:?}: {error}");
    }
}

#[test]
fn auto_passes_over_a_card_that_fails_its_self_test() {
    let output = decode("auto", &[("PTXSIM_LOSE_AFTER", "1")], &[]).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && log.contains("passing over cuda:0"), "{log}");
}

#[test]
fn a_profile_splits_a_step_by_op() {
    let output = decode("cuda", &[], &["--profile", "-o", "json"]).output().unwrap();
    let rows: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let attention =
        rows[0]["profile"].as_array().unwrap().iter().find(|share| share["op"] == "rope_store, attend").unwrap();
    assert!(attention["count"] == 2 && attention["seconds"].as_f64().unwrap() > 0.0, "{attention}");
}

#[test]
fn a_request_samples_the_same_from_the_logits_that_the_card_picks() {
    let folder = tempfile::tempdir().unwrap();
    let [model, counts] = ["model.gguf", "counts"].map(|name| folder.path().join(name).display().to_string());
    let synth = segno(&["synth", "llama-3.2-1b", "--layers", "1", "--vocabulary", "8192", "-o", &model]).output();
    assert!(synth.unwrap().status.success());
    let mut command = segno(&["-m", &model, "--device", "cuda", "-c", "256", "--port", "0"]);
    let server = Server::spawn(command.env("LD_LIBRARY_PATH", ptxsim()).env("PTXSIM_COUNT", &counts)).unwrap();
    // Probabilities need every logit.
    let [picked, whole] = [(0, 16 * 516), (1, 4 * 8192)].map(|(n_probs, bytes)| {
        std::fs::write(&counts, "").unwrap();
        let request =
            json!({"prompt": [300], "n_predict": 2, "top_k": 9, "seed": 3, "n_probs": n_probs, "return_tokens": true});
        let tokens = server.post("/completion", &request).ok()["tokens"].clone();
        let downloads =
            std::fs::read_to_string(&counts).unwrap().matches(&format!(r#""download","bytes":{bytes}}}"#)).count();
        assert_eq!(downloads, 2, "n_probs {n_probs}");
        tokens
    });
    assert!(picked == whole && whole.as_array().unwrap().len() == 2, "{picked} and {whole}");
}

#[test]
fn shaders_do_not_depend_on_the_subgroup_size() {
    // lavapipe's subgroups have a lane for every 32 bits. The unit tests run at the CPU's own width.
    for bits in [128, 256, 512] {
        let mut command = segno(&["check", "--device", "wgpu"]);
        for name in ["matmul glu Q8_0", "norm 1x5376", "attend 1/1x64 long window", "top 13"] {
            command.args(["--only", name]);
        }
        let output = command.env("LP_NATIVE_VECTOR_WIDTH", bits.to_string()).output().unwrap();
        let (table, log) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
        if !table.contains("llvmpipe") {
            return skip(format_args!("wgpu:0 is not lavapipe: {table} {log}"));
        }
        assert!(output.status.success() && table.contains("4 passed"), "{bits} bits: {table} {log}");
        assert!(table.contains(&format!("{bits} bits")) && table.contains("subgroups=on"), "{table}");
    }
}
