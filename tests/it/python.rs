//! Clients from Python packages: `pip install -r tests/python/requirements.txt`.

use std::process::Command;

use crate::support::{Server, skip};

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

#[test]
fn the_openai_and_anthropic_sdks_work() {
    let Some(mut python) = python(&["pytest", "openai", "anthropic"]) else { return };
    let server = Server::start("llama", &["--alias", "tiny", "--api-key", "made-up", "--seed", "1"]);
    python.args(["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/python/test_sdks.py"]);
    let output = python.env("SEGNO_URL", &server.url).env("SEGNO_KEY", "made-up").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}
