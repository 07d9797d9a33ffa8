//! `segno bench` as people who benchmark use it.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{fixture, ptxsim, refusal, segno};

#[track_caller]
fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn rates(flags: &str) -> Command {
    let mut command = segno(&["bench", "-m", &fixture("llama.gguf"), "--device", "cpu", "-r", "2"]);
    command.args(flags.split(' '));
    command
}

fn kernels(flags: &[&str]) -> Command {
    segno(&[&["bench", "kernels", "-r", "2", "--rotate", "1"], flags].concat())
}

#[test]
fn drafts_are_measured_on_the_first_tokens_of_the_vocabulary() {
    let model = fixture("llama.gguf");
    let drafts = |first_tokens: &str| {
        let mut command = segno(&["bench", "drafts", "-m", &model, "--device", "cpu", "-n", "40", "-r", "1"]);
        command.args(["--spec-type", "ngram-simple", "--spec-draft-n-max", "3", "--first-tokens", first_tokens]);
        command
    };
    // A reply of one token is all repeats.
    let table = printed(&mut drafts("1"));
    let row: Vec<_> = table.lines().last().unwrap().split('|').map(str::trim).collect();
    let ["", "ngram-simple", _, _, _, accepted, drafted, ""] = row[..] else { panic!("{table}") };
    assert!(accepted == drafted && accepted != "0", "{table}");
    assert!(refusal(&mut drafts("100000")).contains("--first-tokens is 100000, and the model has"));
}

#[test]
fn lists_sweep_and_every_row_names_its_run() {
    let mut command = rates("-p 4 -n 2 -t 1,2 -ub 2,4 -ctk f16,q8_0 --sequences 1,3 -o json");
    let rows: Vec<Value> = serde_json::from_str(&printed(command.args(["-m", &fixture("qwen3.gguf")]))).unwrap();
    let fields = ["model_filename", "n_threads", "n_ubatch", "type_k", "n_gen", "sequences"];
    let runs: std::collections::HashSet<_> =
        rows.iter().map(|row| fields.map(|field| row[field].to_string())).collect();
    assert_eq!([rows.len(), runs.len()], [2 * 2 * 2 * 2 * 3; 2]);
    let last = &rows[rows.len() - 1];
    assert_eq!(json!(fields.map(|field| &last[field])), json!(["qwen3.gguf", 2, 4, "q8_0", 2, 3]));
    assert!(
        last["version"] == env!("CARGO_PKG_VERSION") && last["device"] == "cpu" && last["type_v"] == "f16",
        "{last}"
    );
    assert!(last["kernels"].as_str().unwrap().starts_with("kernels=") && last["build"].as_str().unwrap().len() == 16);
    assert!(last["description"].as_str().unwrap().contains("2 threads"), "{last}");
}

#[test]
fn csv_keeps_its_first_columns_and_markdown_shows_what_is_swept() {
    let csv = printed(&mut rates("-p 2 -n 0 -t 1,2 -o csv"));
    let lines: Vec<_> = csv.lines().collect();
    assert!(lines[0].starts_with("model_filename,device,n_prompt,n_gen,n_depth,avg_ts,stddev_ts,"), "{csv}");
    assert!(["version", "kernels", "n_threads", "n_ubatch", "type_v"].iter().all(|name| lines[0].contains(name)));
    assert!(lines.len() == 3 && lines[2].starts_with("llama.gguf,cpu,2,0,0,"), "{csv}");
    let markdown = printed(&mut rates("-p 2 -n 0 -t 1,2"));
    assert!(markdown.starts_with("| model | device | threads | test | t/s |"), "{markdown}");
    assert!(markdown.contains("| llama.gguf | cpu | 2 | pp2 | "), "{markdown}");
}

#[test]
fn a_bad_member_of_a_list_is_refused_before_anything_is_measured() {
    for (flags, words) in [("-ctk f16,q3", "q8_0"), ("-ub 4,0", "ubatch"), ("-m none.gguf", "none.gguf")] {
        let line = refusal(&mut rates(flags));
        assert!(line.contains(words), "{line}");
        assert!(rates(flags).output().unwrap().stdout.is_empty());
    }
}

#[test]
fn two_saved_runs_are_compared() {
    let folder = tempfile::tempdir().unwrap();
    let save = |name: &str, command: &mut Command| {
        std::fs::write(folder.path().join(name), printed(command.args(["-o", "json"]))).unwrap();
    };
    save("a.json", &mut rates("-p 4 -n 2 -t 1"));
    save("b.json", &mut rates("-p 4,8 -n 2 -t 2"));
    save("k.json", &mut kernels(&["--shape", "matmul f16 64x64"]));
    let compare = |a: &str, b: &str| {
        let mut command = segno(&["bench", "compare", a, b]);
        command.current_dir(&folder);
        command
    };
    let table = printed(&mut compare("a.json", "b.json"));
    assert!(
        ["| n_threads | 1 | 2 |", "| pp4 |", "| tg2 |", "only in B: pp8"].iter().all(|text| table.contains(text)),
        "{table}"
    );
    let table = printed(&mut compare("k.json", "k.json"));
    assert!(
        table.contains("| matmul F16 64x64, rows 512 |") && table.contains("0 slower, 2 within the noise"),
        "{table}"
    );
    assert!(refusal(&mut compare("a.json", "k.json")).contains("kernels"));
    assert!(refusal(&mut compare("a.json", "none.json")).contains("none.json"));
}

#[test]
fn kernels_take_any_shape_or_those_of_a_model() {
    let shapes = ["matmul iq2_xs 33x512", "experts q8_0 2 of 5, 64x96", "attend 6/2x96 q8_0", "scan mamba2 3x24x32"];
    let mut command = kernels(&["--rows", "3", "-d", "40", "-o", "json"]);
    for shape in shapes {
        command.args(["--shape", shape]);
    }
    let json: Value = serde_json::from_str(&printed(&mut command)).unwrap();
    let rows = json["kernels"].as_array().unwrap();
    assert_eq!(rows[0]["name"], "matmul IQ2_XS 33x512, rows 3");
    assert_eq!(rows[0]["operations"], 2.0 * 33.0 * 512.0 * 3.0);
    assert!(rows.len() == 4 && rows[2]["type_k"] == "q8_0" && rows.iter().all(|row| row["version"].is_string()));

    let model = fixture("qwen3next.gguf");
    let names = printed(&mut kernels(&["-m", &model, "--rows", "2", "--list"]));
    for op in ["embed", "matmul", "rope_store", "attend", "conv", "scan", "norm", "route", "experts", "elementwise"] {
        assert!(names.lines().any(|name| name.starts_with(op)), "{op}: {names}");
    }
    let csv = printed(&mut kernels(&["-m", &model, "--rows", "2", "-o", "csv"]));
    assert_eq!(csv.lines().count(), 1 + names.lines().count());
}

#[test]
fn bad_shapes_are_refused_with_the_reason() {
    for (shape, words) in [
        ("matmul Q4_K 64x100", "multiple of 256"),
        ("matmul Q9 64x256", "Q4_K"),
        ("matmul F16 0x4", "sizes from 1"),
        ("matmul F16 500000x500000", "weights"),
        ("attend 7/2x64", "multiple of the KV heads"),
        ("attend 2/2x48 q8_0", "multiple of 32"),
        ("experts F16 9 of 8, 4x4", "at most 8"),
        ("softmax 5", "such as"),
    ] {
        let line = refusal(&mut kernels(&["--shape", shape]));
        assert!(line.contains(shape) && line.contains(words), "{line}");
    }
}

#[test]
fn a_changed_kernel_is_checked_and_then_timed_against_the_shipped_one() {
    let packed = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/ptx/matmul_F32.ptx.gz")).unwrap();
    let ptx = std::io::read_to_string(flate2::read::GzDecoder::new(&packed[..])).unwrap();
    let with_file = |name: &str, text: &str| {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), text).unwrap();
        let mut command = kernels(&["--device", "cuda", "--shape", "matmul F32 16x64", "--rows", "1", "-o", "json"]);
        command.arg("--changed").arg(folder.path()).env("LD_LIBRARY_PATH", ptxsim()).env("PTXSIM_MULTIPROCESSORS", "2");
        (command, folder)
    };
    let json: Value = serde_json::from_str(&printed(&mut with_file("matmul_F32.ptx", &ptx).0)).unwrap();
    let row = &json["kernels"][0];
    assert!(row["speed_up"].as_f64() > Some(0.0) && row["driver"].as_str().unwrap().contains("changed"), "{row}");
    let wrong = ptx.replace("add.f32", "sub.f32");
    for (name, text, words) in
        [("matmul_F32.ptx", &wrong, "fails against the reference"), ("matmul.ptx", &ptx, "use none of")]
    {
        let line = refusal(&mut with_file(name, text).0);
        assert!(line.contains(words), "{line}");
    }
}

#[test]
fn the_tuner_shows_every_candidate_and_a_later_start_uses_the_winner() {
    let cache = tempfile::tempdir().unwrap();
    let mut command = segno(&["bench", "tuning", "-m", &fixture("llama.gguf"), "-t", "1"]);
    let output = command.env("SEGNO_CACHE", cache.path()).output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    if String::from_utf8(output.stderr).unwrap().contains("nothing to choose") {
        return crate::support::skip("this CPU has one kernel set");
    }
    assert!(table.contains("| kernels | portable |") && table.contains("prefill of 64: "), "{table}");
    let winner = table.trim_end().rsplit(' ').next().unwrap();
    let rows = printed(rates("-p 0 -n 1 -t 1 -o json").env("SEGNO_CACHE", cache.path()));
    assert_eq!(serde_json::from_str::<Value>(&rows).unwrap()[0]["kernels"], winner);
}
