//! Flags, variables, and the ways in which a start fails.

use serde_json::json;

use crate::support::{Client, Server, fixture, ptxsim, refusal, segno};

#[test]
fn bad_model_files_are_refused_in_one_line() {
    let folder = tempfile::tempdir().unwrap();
    let model = std::fs::read(fixture("llama.gguf")).unwrap();
    std::fs::write(folder.path().join("cut.gguf"), &model[..model.len() / 2]).unwrap();
    std::fs::write(folder.path().join("page.gguf"), "<!doctype html><html>Not found</html>").unwrap();
    for (name, words) in [("none.gguf", "none.gguf"), ("cut.gguf", "download"), ("page.gguf", "HTML page")] {
        let line = refusal(segno(&["-m", name, "--port", "0"]).current_dir(&folder));
        assert!(line.contains(words), "{line}");
    }
}

#[test]
fn bad_flags_are_refused_by_name() {
    for (flags, words) in [
        (&["--override-kv", "general.architecture=str:bert"][..], "bert"),
        (&["--device", "tpu"], "tpu"),
        (&["--device", "Vulkan63"], "wgpu"),
        (&["--control-vector", "vector.gguf"], "--control-vector is not supported"),
        (&["--tts-voice", "alto"], "--tts-voice is not supported"),
        (&["--temp", "warm"], "--temp"),
        (&["--slot-save-path", "no such folder"], "--slot-save-path"),
        (&["--chat-template", "{% if %}"], "not valid Jinja"),
        (&["-np", "0"], "-np"),
        (&["--grammar-file", "/dev/null"], "--grammar-file: /dev/null is empty"),
        (&["-ot", "attn=CPU"], "--override-tensor names blk.0.attn"),
        (&["--device", "cpu", "-mg", "1"], "--main-gpu is 1"),
    ] {
        let line = refusal(segno(&["-m", &fixture("llama.gguf"), "--port", "0"]).args(flags));
        assert!(line.contains(words), "{line}");
    }
}

#[test]
fn a_model_too_big_for_the_device_is_refused_with_the_sizes() {
    let mut command =
        segno(&["-m", &fixture("llama.gguf"), "--port", "0", "--device", "cuda", "-ngl", "all", "-c", "1000000"]);
    let line = refusal(command.env("LD_LIBRARY_PATH", ptxsim()).env("PTXSIM_MEMORY_MB", "64"));
    assert!(line.contains("MiB") && line.contains("would fit"), "{line}");
}

#[test]
fn a_port_in_use_is_named_with_the_remedy() {
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port().to_string();
    let line = refusal(&mut segno(&["-m", &fixture("llama.gguf"), "--port", &port]));
    assert!(line.contains(&format!("port {port}")) && line.contains("--port"), "{line}");
}

#[test]
fn routes_answer_503_while_the_model_loads() {
    let [hub, free] = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let port = free.local_addr().unwrap().port().to_string();
    let cache = tempfile::tempdir().unwrap();
    drop(free);
    let mut command = segno(&["-hf", "owner/name", "--port", &port]);
    command
        .env_clear()
        .env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()))
        .env("SEGNO_CACHE", cache.path());
    let mut child = command.stderr(std::process::Stdio::null()).spawn().unwrap();
    // The hub never answers.
    let _download = hub.accept().unwrap();
    let client = Client::new(format!("http://127.0.0.1:{port}"));
    let replies = [client.get("/health"), client.post("/completion", &json!({"prompt": "a"}))];
    child.kill().and_then(|()| child.wait()).unwrap();
    let error = json!({"code": 503, "message": "Loading model", "type": "unavailable_error"});
    assert!(replies.iter().all(|reply| reply.status == 503 && reply.json()["error"] == error), "{replies:?}");
}

#[test]
fn devices_are_listed_without_a_model() {
    let output = segno(&["--list-devices"]).env("LD_LIBRARY_PATH", ptxsim()).output().unwrap();
    let listed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success());
    assert!(["cuda:0: ", "cpu: "].iter().all(|name| listed.lines().any(|line| line.starts_with(name))), "{listed}");
}

#[test]
fn a_llama_server_command_line_works_unchanged() {
    let line =
        "-dev none -c 1024 -np 2 -fa on --no-warmup --no-jinja -a tiny --temp 0.25 --top_k 7 -n 3 -s 5 -ctk q8_0";
    let mut command = segno(&line.split(' ').collect::<Vec<_>>());
    command.env("LLAMA_ARG_MODEL", fixture("llama.gguf")).env("LLAMA_ARG_ENDPOINT_METRICS", "1");
    let server = Server::spawn(command.env("LLAMA_ARG_TOP_K", "9").env("LLAMA_ARG_NO_ENDPOINT_SLOTS", "")).unwrap();
    assert_eq!(server.get("/slots").status, 501);
    let props = server.get("/props").ok();
    let defaults = &props["default_generation_settings"];
    assert_eq!(
        json!([props["total_slots"], props["model_alias"], defaults["n_ctx"], props["endpoint_metrics"]]),
        json!([2, "tiny", 512, true])
    );
    assert_eq!(json!([defaults["params"]["temperature"], defaults["params"]["top_k"]]), json!([0.25, 7]));
    assert_eq!(server.ok("/completion", &json!({"prompt": "a", "ignore_eos": true}))["tokens_predicted"], 3);
    let log = server.log();
    let warnings: Vec<_> = log.lines().filter(|line| line.contains("no effect")).collect();
    assert!(matches!(warnings[..], [line] if line.contains("--flash-attn") && line.contains("--no-warmup")), "{log}");
}

#[test]
fn auto_says_which_device_it_took_and_why() {
    let mut command = segno(&["-m", &fixture("llama.gguf"), "-c", "256"]);
    let server = Server::spawn(command.env("LD_LIBRARY_PATH", ptxsim())).unwrap();
    assert!(server.log().contains("device: cuda:0") && server.log().contains("self-test"), "{}", server.log());
    assert_eq!(server.get("/health").ok(), json!({"status": "ok"}));
}

#[test]
fn version_and_completions_are_printed() {
    let printed = |args: &[&str]| String::from_utf8(segno(args).output().unwrap().stdout).unwrap();
    assert_eq!(printed(&["--version"]), concat!("segno ", env!("CARGO_PKG_VERSION"), "\n"));
    assert!(["bash", "zsh", "fish"].iter().all(|shell| printed(&["completions", shell]).contains("cache-disk")));
}

#[test]
fn a_default_grammar_is_checked_at_the_start_and_a_request_can_lift_it() {
    let flags = ["-m", &fixture("llama.gguf"), "--device", "cpu", "--port", "0", "--grammar", "root ::= oops"];
    assert!(refusal(&mut segno(&flags)).contains("grammar"));
    let server = Server::start("llama", &["--grammar", "root ::= \"zz\""]);
    let is_bound = |grammar: Option<&str>| {
        server.ok("/completion", &json!({"prompt": "a", "n_predict": 5, "seed": 1, "grammar": grammar}))["content"]
            == "zz"
    };
    assert_eq!([None, Some("")].map(is_bound), [true, false]);
}
