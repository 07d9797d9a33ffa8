//! Clients from Python packages: `pip install -r tests/python/requirements.txt`.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use serde_json::json;

use crate::support::{Client, Server, fixture, skip, tokens, wait_until};

/// `python3` on the path, if it has these modules.
fn python(modules: &[&str]) -> Option<Command> {
    let check = format!("import importlib.util as u; assert all(map(u.find_spec, {modules:?}))");
    if !Command::new("python3").args(["-c", &check]).output().is_ok_and(|output| output.status.success()) {
        skip(format_args!("python3 lacks one of {modules:?}: install tests/python/requirements.txt"));
        return None;
    }
    let mut command = Command::new("python3");
    command.arg("-B").env("no_proxy", "127.0.0.1").current_dir(env!("CARGO_MANIFEST_DIR"));
    Some(command)
}

fn assert_succeeds(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

/// Runs a file of tests against a server that has a key.
fn pytest(mut python: Command, file: &str, model: &str, flags: &[&str]) {
    let server = Server::start(model, &[&["--alias", "tiny", "--api-key", "made-up", "--seed", "1"], flags].concat());
    python.args(["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", file]);
    assert_succeeds(python.env("SEGNO_URL", &server.url).env("SEGNO_KEY", "made-up"));
}

#[test]
fn the_openai_and_anthropic_sdks_work() {
    let Some(python) = python(&["pytest", "openai", "anthropic"]) else { return };
    pytest(python, "tests/python/test_sdks.py", "llama", &[]);
}

#[cfg(target_os = "linux")]
#[test]
fn ollamas_client_works() {
    let Some(mut python) = python(&["pytest", "ollama"]) else { return };
    let home = crate::router::Home::new(&["llama", "encoders/bert"]);
    home.copy("gemma3", "models/gemma3/model.gguf");
    home.copy("gemma3-mmproj", "models/gemma3/mmproj.gguf");
    let call = json!({"name": "weather", "arguments": {"city": "Łódź"}});
    let grammar = crate::support::script(&format!("<think>Hm</think><tool_call>\n{call}\n</tool_call>"));
    home.write("segno.ini", format!("[caller]\nmodel = models/llama.gguf\ngrammar = {grammar}"));
    let server = home.serve(&["--models-preset", "segno.ini"]);
    python.args(["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/python/test_ollama.py"]);
    assert_succeeds(python.env("SEGNO_URL", &server.url));
}

#[test]
fn the_page_works_in_chromium() {
    let Some(python) = python(&["pytest", "playwright"]) else { return };
    if Command::new("chromium").arg("--version").output().is_err() {
        return skip("chromium is not on the path");
    }
    let folder = tempfile::tempdir().unwrap();
    let projector = fixture("gemma3-mmproj.gguf");
    // With drafts, a reply that repeats itself is over before the page can be seen busy.
    let flags = ["--mmproj", &projector, "--slot-save-path", folder.path().to_str().unwrap(), "--spec-type", "none"];
    pytest(python, "tests/python/test_page.py", "gemma3", &flags);
}

#[cfg(target_os = "linux")]
#[test]
fn a_short_soak_ends_with_every_answer_right() {
    for model in ["gemma3.gguf", "qwen35.gguf"] {
        let Some(mut python) = python(&[]) else { return };
        python.args(["tools/soak", "--segno", env!("CARGO_BIN_EXE_segno"), "--seconds", "4", "--rounds", "2"]);
        python.args(["--prompts", "20", &fixture(model), "--device", "cpu", "-t", "1", "--spec-type", "ngram-simple"]);
        assert_succeeds(&mut python);
    }
}

/// Dropping it kills the process.
struct Gateway(Child);

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn smg_routes_by_prefix_and_outlives_a_worker() {
    let Some(mut python) = python(&["smg"]) else { return };
    let mut workers: Vec<_> = (0..2).map(|_| Server::start("llama", &["--alias", "tiny", "--metrics"])).collect();
    let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [port, metrics_port] = free.map(|socket| socket.local_addr().unwrap().port().to_string());
    python.args(["-m", "smg.cli", "launch", "--policy", "cache_aware", "--disable-tokenizer-autoload"]);
    python.args(["--host", "127.0.0.1", "--port", &port, "--log-level", "error", "--worker-urls"]);
    python.args(workers.iter().map(|worker| &worker.url));
    python.args(["--prometheus-host", "127.0.0.1", "--prometheus-port", &metrics_port]);
    let (mut process, gateway) =
        (Gateway(python.stdout(Stdio::null()).spawn().unwrap()), Client::new(format!("http://127.0.0.1:{port}")));
    wait_until("the gateway has both workers", || {
        assert!(process.0.try_wait().unwrap().is_none(), "the gateway has ended");
        let is_listening = TcpStream::connect(format!("127.0.0.1:{port}")).is_ok();
        is_listening && gateway.get("/workers").text.matches("\"is_healthy\":true").count() == 2
    });

    let cached = |prefix: u64, ending: u64| {
        let batch = [ending, ending + 1].map(|ending| [tokens(prefix, 300), tokens(ending, 10)].concat());
        let reply = gateway.ok("/generate", &json!({"input_ids": batch, "sampling_params": {"max_new_tokens": 2}}));
        reply[0]["meta_info"]["cached_tokens"].as_u64().unwrap()
    };
    for prefix in 0..6 {
        assert!(cached(prefix, 10) < 300 && cached(prefix, 20) >= 300);
    }
    workers.sort_by_key(|worker| worker.metric("llamacpp:prompt_tokens_total") as u64);
    assert!(workers.pop().unwrap().terminate().success());
    for prefix in 0..6 {
        cached(prefix, 30);
        assert!(cached(prefix, 40) >= 300);
    }
}
