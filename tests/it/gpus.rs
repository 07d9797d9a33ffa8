//! What the GPU backends do on other drivers and in trouble, as the environment of ptxsim and of lavapipe arranges it.

use std::process::Command;

use serde_json::json;

use crate::support::{Server, fixture, ptxsim, refusal, segno, skip, start_on, tokens, with};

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
fn hoppers_paths_are_refused_on_cards_that_lack_them() {
    for (card, tuning, words) in [
        ("rtx4090", "dependent_launch=1", "9.0 or later"),
        ("rtx4090", "wgmma=1", "has 8.9"),
        ("rtx5090", "wgmma=1", "has 12.0"),
    ] {
        let error = refusal(&mut decode("cuda", &[("PTXSIM_CARD", card), ("SEGNO_CUDA_TUNING", tuning)], &[]));
        assert!(error.contains("SEGNO_CUDA_TUNING") && error.contains(words), "{error}");
    }
}

/// A folder in which a kernel starts with one more instruction.
fn changed_ptx(module: &str, kernel: &str, instruction: &str) -> tempfile::TempDir {
    let packed = std::fs::read(format!("{}/kernels/ptx/{module}.ptx.gz", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut ptx = std::io::read_to_string(flate2::read::GzDecoder::new(&packed[..])).unwrap();
    let entry = ptx.find(&format!(".entry {kernel}(")).unwrap();
    ptx.insert_str(entry + ptx[entry..].find("{\n").unwrap() + 2, instruction);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(format!("{module}.ptx")), ptx).unwrap();
    folder
}

fn broken_matvec() -> tempfile::TempDir {
    changed_ptx("matmul_F16", "matvec", "ret;")
}

#[test]
fn a_card_that_fails_its_self_test_is_passed_over_or_if_named_refused() {
    let kernels = broken_matvec();
    let settings = [("SEGNO_KERNELS", kernels.path().to_str().unwrap())];
    let output = decode("auto", &settings, &[]).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && log.contains("passing over cuda:0"), "{log}");
    let error = refusal(&mut decode("cuda", &settings, &[]));
    assert!(error.contains("cuda:0 fails the self-test in matmul F16") && error.contains("--device"), "{error}");
    assert!(decode("cuda", &settings, &[]).env("SEGNO_SELF_TEST", "off").output().unwrap().status.success());
}

#[test]
fn a_pass_is_remembered_for_the_card_and_driver() {
    let cache = tempfile::tempdir().unwrap();
    let is_tested = |setting| {
        let output = decode("cuda", &[setting], &[]).env("SEGNO_CACHE", cache.path()).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{log}");
        log.contains("self-test: cuda:0 passes")
    };
    let [h100, rtx4090] = ["h100", "rtx4090"].map(|card| ("PTXSIM_CARD", card));
    let starts = [h100, h100, rtx4090, ("PTXSIM_DRIVER_VERSION", "12080"), rtx4090];
    assert_eq!(starts.map(is_tested), [true, false, true, true, false]);
}

#[test]
fn a_whole_model_is_checked_against_the_cpu_and_against_itself() {
    let check = |settings: &[(&str, &str)]| {
        let mut command = segno(&["check", "--device", "cuda", "-m", &fixture("llama.gguf"), "-p", "9"]);
        command.args(["--replays", "3", "--only", "logits", "--only", "replays"]).env("LD_LIBRARY_PATH", ptxsim());
        String::from_utf8(command.envs(settings.iter().copied()).output().unwrap().stdout).unwrap()
    };
    let table = check(&[]);
    assert!(table.contains("4 passed, 0 failed"), "{table}");
    let kernels = broken_matvec();
    let table = check(&[("SEGNO_KERNELS", kernels.path().to_str().unwrap()), ("SEGNO_SELF_TEST", "off")]);
    assert!(table.lines().any(|line| line.starts_with("logits of decode") && line.contains("FAILED")), "{table}");
}

#[test]
fn the_widest_kernels_fit_the_card_with_the_least_shared_memory() {
    let mut command = segno(&["check", "--device", "cuda"]);
    for name in ["attend 8/1x512", "attend 2/1x256 cache", "matmul F16 9x20000", "scan mamba2 2x80x256"] {
        command.args(["--only", name]);
    }
    let output = command.env("LD_LIBRARY_PATH", ptxsim()).env("PTXSIM_CARD", "rtx4090").output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.contains("rtx4090") && table.contains("4 passed, 0 failed"), "{table}");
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
        let table = String::from_utf8(output.stdout).unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        if !table.contains("llvmpipe") {
            return skip(format_args!("wgpu:0 is not lavapipe: {table} {log}"));
        }
        assert!(output.status.success() && table.contains("4 passed"), "{bits} bits: {table} {log}");
        assert!(table.contains(&format!("{bits} bits")) && table.contains("subgroups=on"), "{table}");
    }
}

#[test]
fn gpu_check_runs_each_failed_case_again_alone_and_prints_its_figures_last() {
    use std::os::unix::fs::PermissionsExt;

    // It stands in for NVIDIA's, which cannot watch the simulator.
    let folder = tempfile::tempdir().unwrap();
    let sanitizer = folder.path().join("compute-sanitizer");
    std::fs::write(&sanitizer, "#!/bin/sh\n[ \"$1\" = --error-exitcode ] && shift 2\necho watched\nexec \"$@\"\n")
        .unwrap();
    std::fs::set_permissions(&sanitizer, std::fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/gpu-check"));
    command.args(["--quick", "--stages", "kernels", env!("CARGO_BIN_EXE_segno")]).current_dir(&folder);
    command.env("PATH", format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap()));
    // A trap ends the context, so every case after that of the experts fails with it.
    let kernels = changed_ptx("experts", "route", "trap;");
    let output = command.env("LD_LIBRARY_PATH", ptxsim()).env("SEGNO_KERNELS", kernels.path()).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let report = std::fs::read_to_string(folder.path().join("gpu-check.md")).unwrap();
    assert!(output.status.code() == Some(1) && report.ends_with(&printed) && report.contains("watched"), "{report}");
    let (summary, figures) = printed.split_once("## Figures").unwrap();
    assert!(summary.contains("| cuda kernels, again: experts Q4_K 2 of 5 | FAILED |"), "{report}");
    assert!(summary.contains("| cuda kernels, again: top 13 of 8269 | passed |"), "{report}");
    assert!(figures.contains("0 passed") && figures.contains("ptxsim"), "{report}");
}

#[test]
fn a_card_draws_the_tokens_that_the_host_would_and_runs_ahead_on_them() {
    for (device, model) in [("cuda", "qwen35"), ("wgpu", "llama")] {
        let Some(server) = start_on(device, model, &["--metrics", "--spec-type", "none"]) else { continue };
        let body = json!({"prompt": tokens(1, 5), "n_predict": 20, "seed": 4, "ignore_eos": true, "return_tokens": true, "cache_prompt": false});
        // Probabilities need all the logits, so the host alone draws.
        let by_host = server.ok("/completion", &with(&body, json!({"n_probs": 1})));
        assert_eq!(server.metric("segno:early_steps_total"), 0.0);
        assert_eq!(server.ok("/completion", &body)["tokens"], by_host["tokens"], "{device}");
        assert!(server.metric("segno:early_steps_total") >= 15.0, "{device}");
        assert_eq!(server.metric("segno:wasted_steps_total"), 0.0, "{device}");
    }
}
