//! What the log and the help say.

use serde_json::{Value, json};

use crate::support::{Server, fixture, refusal, script, segno, tokens, wait_until, with};

#[track_caller]
fn line_with(server: &Server, words: &str) -> String {
    wait_until(words, || server.log().contains(words));
    server.log().lines().find(|line| line.contains(words)).unwrap().into()
}

#[test]
fn the_start_names_the_model_its_type_the_context_the_slots_and_the_drafts() {
    let server = Server::start("llama", &["-c", "128", "-np", "2", "--spec-type", "ngram-simple"]);
    let line = line_with(&server, "loaded ");
    assert!(line.contains(&format!("{}: llama, ", fixture("llama.gguf"))), "{line}");
    let weights = server.get("/props").ok()["model_ftype"].as_str().unwrap().to_owned();
    let rest = format!("mostly {weights}; 2 slots with a context of 64 tokens; drafts: ngram-simple");
    assert!(line.ends_with(&rest), "{line}");
}

#[test]
fn each_request_ends_with_its_tokens_rates_and_reason() {
    let server = Server::start("llama", &["-c", "64", "--spec-type", "none"]);
    let request = json!({"prompt": tokens(1, 20), "ignore_eos": true});
    let reply = server.ok("/completion", &with(&request, json!({"n_predict": 5})));
    let rate = |name: &str| reply["timings"][name].as_f64().unwrap();
    let expected = format!(
        " INFO request 0 ended: 0 prompt tokens reused, 20 computed at {:.1} a second, 5 written at {:.1} a second; \
         it reached its limit",
        rate("prompt_per_second"),
        rate("predicted_per_second")
    );
    assert_eq!(line_with(&server, "request 0 ended"), expected);
    server.ok("/completion", &request);
    let line = line_with(&server, "request 1 ended");
    assert!(line.contains("19 prompt tokens reused, 1 computed") && line.ends_with("the context is full"), "{line}");
    let scripted = json!({"prompt": "a", "grammar": script("one two")});
    server.ok("/completion", &scripted);
    assert!(line_with(&server, "request 2 ended").ends_with("the model finished"));
    server.ok("/completion", &with(&scripted, json!({"stop": "two"})));
    assert!(line_with(&server, "request 3 ended").ends_with("a stop string came"));
}

#[test]
fn a_client_that_leaves_is_logged() {
    let server = Server::start("llama", &["-c", "64", "--context-shift"]);
    let connection = server.begin("/completion", &json!({"prompt": "a", "ignore_eos": true, "stream": true}));
    line_with(&server, "request 0 started");
    drop(connection);
    assert!(line_with(&server, "request 0 ended").ends_with("the client stopped it"));
}

#[test]
fn a_refusal_is_logged_with_its_cause_and_the_time() {
    let server = Server::start("llama", &["--log-timestamps", "--no-log-prefix"]);
    let reply =
        server.post("/v1/chat/completions", &json!({"messages": [{"role": "user", "content": [{"type": "a\nb"}]}]}));
    let cause = reply.json()["error"]["message"].as_str().unwrap().replace('\n', "\\n");
    let line = line_with(&server, "refused");
    let (time, message) = line.split_once(' ').unwrap();
    assert_eq!(message, format!("POST /v1/chat/completions was refused with 400: {cause}"));
    chrono::DateTime::parse_from_rfc3339(time).unwrap();
}

#[test]
fn json_lines_go_to_standard_output_and_the_file_with_the_last_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let flags = ["-m", "absent.gguf", "--port", "0", "--no-warmup", "--log-jsonl", "--log-file"];
    let output = segno(&flags).arg(file.path()).output().unwrap();
    assert_eq!(output.stdout, std::fs::read(&file).unwrap());
    let text = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines.iter().map(|line| line["level"].as_str().unwrap()).collect::<Vec<_>>(), ["warn", "error"]);
    assert!(lines[1]["msg"].as_str().unwrap().contains("absent.gguf") && lines[1]["type"] == "log", "{text}");
}

#[test]
fn short_help_fits_a_screen_and_has_examples() {
    let help = |words: &[&str]| String::from_utf8(segno(words).output().unwrap().stdout).unwrap();
    for words in [&["-h"][..], &["serve", "-h"], &["run", "-h"], &["inspect", "-h"]] {
        let text = help(words);
        assert!(text.lines().count() <= 45 && text.contains("Examples:\n"), "{text}");
    }
    assert!(help(&["serve", "--help"]).contains("--mirostat-lr"));
}

#[test]
fn a_mistyped_flag_gets_a_suggestion() {
    for (typed, meant) in [("-ngll", "-ngl"), ("--ctx-sise", "--ctx-size"), ("--tmep", "--temp"), ("-ctkk", "-ctk")] {
        let line = refusal(&mut segno(&["-m", "absent.gguf", typed, "1"]));
        assert_eq!(line, format!("error: there is no flag {typed}: did you mean {meant}?"));
    }
    let attached = ["-mabsent.gguf", "--port", "0", "-c64", "-ang", "--alias", "-", "-r", "-ngll"];
    assert!(refusal(&mut segno(&attached)).contains("absent.gguf"));
}

#[test]
fn inspect_takes_a_repository() {
    let cache = tempfile::tempdir().unwrap();
    let folder = cache.path().join("owner/name");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::copy(fixture("mamba.gguf"), folder.join("name-Q4_K_M.gguf")).unwrap();
    for words in [&["-hf", "owner/name"][..], &["owner/name"]] {
        let output =
            segno(&["inspect", "--json", "--offline"]).args(words).env("SEGNO_CACHE", cache.path()).output().unwrap();
        let described: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(described["metadata"]["general.architecture"], "mamba");
    }
}
