//! Starts the binary on a free loopback port, and talks to it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(600);

/// A file in tests/models.
pub fn fixture(name: &str) -> String {
    format!("{}/tests/models/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Skips aloud on a bare machine. CI installs everything, so there a skip is a failure.
pub fn skip(reason: impl std::fmt::Display) {
    assert!(std::env::var_os("CI").is_none(), "cannot skip in CI: {reason}");
    // The harness captures `eprintln!` but not the stream itself.
    let _ = writeln!(std::io::stderr(), "SKIPPED: {reason}");
}

/// The binary with these arguments, and none of the developer's own settings.
pub fn segno(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_segno"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("LLAMA_")) {
        command.env_remove(name);
    }
    // The cards here are simulated, and a self-test at full size would take them long.
    command.env("SEGNO_SELF_TEST", "small");
    command.args(args).stdin(Stdio::null());
    command
}

/// A folder for `LD_LIBRARY_PATH` in which ptxsim is libcuda.so.
pub fn ptxsim() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ptxsim");
    std::fs::create_dir_all(&folder).unwrap();
    let library = std::env::current_exe().unwrap().with_file_name("libptxsim.so");
    let _ = std::os::unix::fs::symlink(library, folder.join("libcuda.so"));
    folder
}

/// The one line with which a command fails.
#[track_caller]
pub fn refusal(command: &mut Command) -> String {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = String::new();
    for line in BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap) {
        log.extend([&line, "\n"]);
        if line.contains("listening on ") {
            child.kill().unwrap();
        }
    }
    assert_eq!(child.wait().unwrap().code(), Some(1), "{log}");
    let errors: Vec<_> = log.lines().filter(|line| line.starts_with("error")).collect();
    assert!(errors.len() == 1 && !log.contains("panicked"), "{log}");
    errors[0].into()
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// `base` with the members of `more` on top.
pub fn with(base: &Value, more: Value) -> Value {
    let mut merged = base.as_object().unwrap().clone();
    merged.extend(more.as_object().unwrap().clone());
    merged.into()
}

/// Ordinary tokens of the test models' vocabulary.
pub fn tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(280..760)).collect()
}

/// A `grammar` that makes a model write exactly this text.
pub fn script(text: &str) -> String {
    format!("root ::= {}", Value::from(text))
}

/// The strings at `pointer` in a stream's frames, joined.
pub fn joined(frames: &[Value], pointer: &str) -> String {
    frames.iter().filter_map(|frame| frame.pointer(pointer)?.as_str()).collect()
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub text: String,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json()
    }

    /// The data of a stream's events, with `[DONE]` as a string. An event has a name exactly if its data has a type.
    #[track_caller]
    pub fn frames(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        assert_eq!(self.headers["content-type"], "text/event-stream");
        let frame = |event: &str| {
            let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
            let data = field("data: ")?;
            let data = if data == "[DONE]" { json!(data) } else { serde_json::from_str(data).unwrap() };
            assert_eq!(field("event: "), data["type"].as_str());
            Some(data)
        };
        self.text.split("\n\n").filter_map(frame).collect()
    }
}

pub struct Client {
    /// As `http://127.0.0.1:port`.
    pub url: String,
    agent: ureq::Agent,
}

impl Client {
    pub fn new(url: String) -> Self {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        Self { url, agent: config.timeout_global(Some(PATIENCE)).build().into() }
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let request = ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = match body {
            [] if method != "POST" => self.agent.run(request.body(()).unwrap()),
            _ => self.agent.run(request.body(body).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        let text = body.with_config().limit(u64::MAX).read_to_string().unwrap();
        Reply { status: head.status.as_u16(), headers: head.headers, text }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], b"")
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.send("POST", path, &[("content-type", "application/json")], body.to_string().as_bytes())
    }

    /// The reply to a request that must succeed.
    #[track_caller]
    pub fn ok(&self, path: &str, body: &Value) -> Value {
        self.post(path, body).ok()
    }

    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        self.post(path, &with(body, json!({"stream": true}))).frames()
    }

    /// Asserts a 400 whose message has these words.
    #[track_caller]
    pub fn refuses(&self, path: &str, body: &Value, words: &str) {
        let reply = self.post(path, body);
        let message = reply.json()["error"]["message"].as_str().unwrap_or_default().to_owned();
        assert!(reply.status == 400 && message.contains(words), "{body:.300} got {} {:.300}", reply.status, reply.text);
    }

    /// Sends a request and leaves the reply unread. Dropping the connection is a client that leaves.
    pub fn begin(&self, path: &str, body: &Value) -> TcpStream {
        let mut connection = TcpStream::connect(&self.url["http://".len()..]).unwrap();
        let body = body.to_string();
        let request =
            format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        connection.write_all(request.as_bytes()).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection
    }

    /// One series of `/metrics`, which needs `--metrics`.
    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").text;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
    }
}

/// Dropping it kills the process.
pub struct Server {
    client: Client,
    child: Child,
    log: Arc<Mutex<String>>,
}

impl Server {
    /// A model of tests/models on one CPU thread.
    #[track_caller]
    pub fn start(model: &str, flags: &[&str]) -> Self {
        let model = fixture(&format!("{model}.gguf"));
        Self::spawn(segno(&["-m", &model, "--device", "cpu", "-t", "1"]).args(flags)).unwrap()
    }

    /// Fails with the log if the process ends before it serves.
    pub fn spawn(command: &mut Command) -> Result<Self, String> {
        let mut child = command.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let log = Arc::new(Mutex::new(String::new()));
        let (found, address) = mpsc::channel();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let shared = log.clone();
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                shared.lock().unwrap().extend([&line, "\n"]);
                let _ = line.split_once("listening on ").map(|(_, url)| found.send(url.to_owned()));
            }
        });
        let url = address.recv_timeout(PATIENCE);
        let server = Self { client: Client::new(url.clone().unwrap_or_default()), child, log };
        if url.is_ok() { Ok(server) } else { Err(server.log()) }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: `kill` takes no pointers, and the id is still the child's, which has not been waited for.
        unsafe { libc::kill(self.id() as libc::pid_t, signal) };
    }

    /// Until the process has ended and all of its log is read.
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the log ends", || Arc::strong_count(&self.log) == 1);
        self.child.wait().unwrap()
    }

    /// Sends SIGTERM and waits.
    pub fn terminate(mut self) -> ExitStatus {
        self.signal(libc::SIGTERM);
        self.wait()
    }
}

impl std::ops::Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

/// A JSON file in tests/models.
pub fn record(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(&format!("{name}.json"))).unwrap()).unwrap()
}

/// A model of tests/models on these devices, where two simulated cards are at hand. `None` if a wgpu adapter is needed
/// and there is none.
pub fn start_on(devices: &str, model: &str, flags: &[&str]) -> Option<Server> {
    start_file_on(devices, &fixture(&format!("{model}.gguf")), flags)
}

/// One of the folders that `.ci/references` makes.
pub fn references(part: &str) -> Option<PathBuf> {
    let usual = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("target/references");
    let folder = std::env::var_os("SEGNO_TEST_REFERENCES").map_or_else(usual, PathBuf::from).join(part);
    if !folder.is_dir() {
        skip(format_args!("{} is missing: run .ci/references", folder.display()));
    }
    folder.is_dir().then_some(folder)
}

/// The files of the families whose kinds of state no model in tests/models has.
pub fn families_with_other_state() -> Vec<String> {
    let Some(folder) = references("families") else { return Vec::new() };
    let path = |name| folder.join(format!("{name}.gguf")).display().to_string();
    ["kimi-linear", "qwen4exp", "glm5-next", "deepseek4"].map(path).into()
}

/// As [`start_on`], for any file.
pub fn start_file_on(devices: &str, path: &str, flags: &[&str]) -> Option<Server> {
    let search = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let search = std::env::join_paths([ptxsim()].into_iter().chain(std::env::split_paths(&search))).unwrap();
    let mut command = segno(&["-m", path, "--device", devices, "-t", "1"]);
    match Server::spawn(command.args(flags).env("LD_LIBRARY_PATH", search).env("PTXSIM_DEVICES", "2")) {
        Err(log) if devices.contains("wgpu") && !log.contains("device: ") => skip(log),
        server => return Some(server.unwrap()),
    }
    None
}

impl Client {
    /// Asserts that the ten likeliest tokens after `prompt` are within a record's tolerance at its `index`th position.
    #[track_caller]
    pub fn assert_matches(&self, prompt: Value, record: &Value, index: usize) -> Value {
        let reply =
            self.ok("/completion", &json!({"prompt": prompt, "n_predict": 1, "temperature": 0, "n_probs": 100}));
        let found = reply["completion_probabilities"][0]["top_logprobs"].as_array().unwrap();
        let mut expected: Vec<_> =
            record["logprobs"][index].as_array().unwrap().iter().map(|x| x.as_f64().unwrap()).zip(0..).collect();
        expected.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (expected, id) in &expected[..10] {
            let found = found.iter().find(|entry| entry["id"] == *id).unwrap()["logprob"].as_f64().unwrap();
            assert!(
                (found - expected).abs() <= record["tolerance"].as_f64().unwrap(),
                "token {id}: {found} for {expected}"
            );
        }
        reply
    }

    #[track_caller]
    pub fn slot_action(&self, slot: usize, action: &str, name: &str) -> Value {
        self.ok(&format!("/slots/{slot}?action={action}"), &json!({"filename": name}))
    }
}

/// Past a limit on the size of files, writing fails as on a full disk.
#[cfg(target_os = "linux")]
pub fn limit(command: &mut Command, resource: libc::__rlimit_resource_t, soft: u64, hard: u64) -> &mut Command {
    let set = move || {
        // SAFETY: the limit outlives the call, and ignoring a signal installs no handler.
        unsafe {
            libc::setrlimit(resource, &libc::rlimit { rlim_cur: soft, rlim_max: hard });
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        }
        Ok(())
    };
    // SAFETY: between fork and exec it only makes two system calls.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, set) }
}
