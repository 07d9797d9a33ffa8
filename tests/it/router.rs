//! Several models behind one port: finding, loading, swapping and sleeping.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Client, Server, fixture, refusal, segno, tokens, wait_until, with};

/// A user's home folder, which is all that a command finds models in.
pub struct Home(tempfile::TempDir);

impl Home {
    /// With these models of tests/models in the folder `models`.
    pub fn new(models: &[&str]) -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        fs::create_dir(home.path("models")).unwrap();
        for model in models {
            home.copy(model, &format!("models/{}.gguf", model.rsplit('/').next().unwrap()));
        }
        home
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    pub fn copy(&self, model: &str, path: &str) {
        self.write(path, fs::read(fixture(&format!("{model}.gguf"))).unwrap());
    }

    pub fn segno(&self, args: &[&str]) -> Command {
        let mut command = segno(args);
        for name in ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "SEGNO_CACHE"] {
            command.env_remove(name);
        }
        command.env("HOME", self.0.path()).env("OLLAMA_MODELS", self.path(".ollama/models")).current_dir(self.0.path());
        command
    }

    pub fn serve(&self, flags: &[&str]) -> Server {
        let usual = ["--models-dir", "models", "--device", "cpu", "-t", "1", "--offline"];
        Server::spawn(self.segno(&usual).args(flags)).unwrap()
    }

    fn output(&self, args: &[&str]) -> String {
        let output = self.segno(args).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

fn entry(server: &Client, model: &str) -> Value {
    server.get(&format!("/v1/models/{model}")).ok()
}

fn status(server: &Client, model: &str) -> String {
    entry(server, model)["status"]["value"].as_str().unwrap().into()
}

fn ids(server: &Client, path: &str) -> Vec<String> {
    server.get(path).ok()["data"].as_array().unwrap().iter().map(|one| one["id"].as_str().unwrap().into()).collect()
}

fn request(model: &str, seed: u64, length: usize) -> Value {
    json!({"model": model, "prompt": tokens(seed, length), "n_predict": 4, "temperature": 0, "return_tokens": true,
        "ignore_eos": true})
}

fn computed(server: &Client, request: &Value) -> u64 {
    server.ok("/completion", request)["timings"]["prompt_n"].as_u64().unwrap()
}

/// A request that goes on until its client leaves.
fn occupy(server: &Client, model: &str) -> TcpStream {
    let endless = json!({"n_predict": -1, "n_keep": 1, "stream": true});
    let connection = server.begin("/completion", &with(&request(model, 1, 4), endless));
    BufReader::new(&connection).lines().find(|line| line.as_ref().unwrap().starts_with("data:")).unwrap().unwrap();
    connection
}

fn resident_kib(server: &Server) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

fn count(server: &Server, folder: &str) -> usize {
    fs::read_dir(format!("/proc/{}/{folder}", server.id())).unwrap().count()
}

fn bytes_below(path: &Path, extension: &str) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_below(&entry.path(), extension)).sum(),
        Err(_) if path.extension().is_some_and(|own| own == extension) => path.metadata().map_or(0, |file| file.len()),
        Err(_) => 0,
    }
}

#[test]
fn a_chat_model_an_embedder_and_a_reranker_run_side_by_side_in_every_dialect() {
    let server = Home::new(&["llama", "encoders/bert", "encoders/xlm-roberta-rank"]);
    let server = server.serve(&["-c", "512", "-n", "2"]);
    let chat = json!({"model": "llama", "messages": [{"role": "user", "content": "a"}], "input": "a", "stream": false});
    for path in ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"] {
        assert_eq!(server.ok(path, &chat)["model"], "llama", "{path}");
    }
    server.ok("/generate", &json!({"model": "llama", "text": "a"}));
    server.ok("/v1/embeddings", &json!({"model": "bert", "input": "a"}));
    server.ok("/v1/rerank", &json!({"model": "xlm-roberta-rank", "query": "a", "documents": ["b"]}));
    assert!(ids(&server, "/models").iter().all(|model| status(&server, model) == "loaded"));
    assert_eq!(server.get("/props?model=llama").ok()["model_alias"], "llama");
    assert_eq!(server.get("/props").ok()["role"], "router");
}

#[test]
fn a_swap_loses_no_conversation() {
    let home = Home::new(&["llama", "gemma3", "qwen35", "mamba2"]);
    let server = home.serve(&["--models-max", "1", "-c", "1024"]);
    let models = ["llama", "gemma3", "qwen35", "mamba2"];
    let first = models.map(|model| server.ok("/completion", &request(model, 1, 300)));
    for (model, first) in models.into_iter().zip(first) {
        assert_eq!(status(&server, model), "unloaded");
        let again = server.ok("/completion", &request(model, 1, 300));
        assert_eq!([&first, &again].map(|reply| reply["timings"]["prompt_n"].clone()), [300, 1], "{model}");
        assert_eq!(again["tokens"], first["tokens"], "{model}");
    }
}

#[test]
fn a_model_whose_file_has_changed_does_not_resume() {
    let home = Home::new(&["llama", "qwen3"]);
    let server = home.serve(&["--models-max", "1", "-c", "512"]);
    computed(&server, &request("llama", 1, 100));
    computed(&server, &request("qwen3", 1, 100));
    home.copy("quantised/llama-q6_k", "models/llama.gguf");
    assert_eq!(computed(&server, &request("llama", 1, 100)), 100);
}

#[test]
fn all_models_share_one_budget_and_the_latest_keep_most() {
    let home = Home::new(&[]);
    let models = ["a", "b", "c", "d"];
    for model in models {
        home.copy("llama", &format!("models/{model}.gguf"));
    }
    let flags =
        ["--models-max", "1", "-c", "1024", "--cache-ram", "1", "--cache-disk", "state", "--cache-disk-size", "1"];
    let server = home.serve(&flags);
    for model in models {
        computed(&server, &request(model, 1, 600));
    }
    server.ok("/models/unload", &json!({"model": "d"}));
    wait_until("it is unloaded", || status(&server, "d") == "unloaded");
    let in_ram = || models.map(|model| entry(&server, model)["cache_ram_bytes"].as_u64().unwrap());
    wait_until("both tiers are within the budget", || {
        in_ram().iter().sum::<u64>() <= 1 << 20 && bytes_below(&home.path("state"), "page") <= 1100 << 10
    });
    assert!(in_ram()[3] > 1 << 18, "four such conversations fit: {:?}", in_ram());
    assert_eq!(computed(&server, &request("d", 1, 600)), 1);
    assert!(computed(&server, &request("a", 1, 600)) > 500);
}

#[test]
fn a_sleeping_server_frees_its_weights_and_wakes_with_its_cache() {
    let home = Home::new(&[]);
    home.output(&[
        "synth",
        "llama-3.2-1b",
        "--layers",
        "2",
        "--vocabulary",
        "1000",
        "--type",
        "q8_0",
        "-o",
        "big.gguf",
    ]);
    let flags = ["-m", "big.gguf", "--device", "cpu", "-t", "1", "-c", "512", "--sleep-idle-seconds", "1", "--metrics"];
    let server = Server::spawn(&mut home.segno(&flags)).unwrap();
    let busy = occupy(&server, "any name");
    let first = server.ok("/completion", &request("", 2, 8));
    let awake = resident_kib(&server);
    drop(busy);
    wait_until("it sleeps", || server.get("/props").ok()["is_sleeping"] == true);
    wait_until("half of its memory is free", || resident_kib(&server) < awake / 2);
    assert!(server.metric("llamacpp:tokens_predicted_total") >= 4.0);
    assert_eq!([server.get("/health").status, server.get("/slots").status], [200; 2]);
    assert!(!fs::read_to_string(format!("/proc/{}/maps", server.id())).unwrap().contains("big.gguf"));
    let again = server.ok("/completion", &request("", 2, 8));
    assert_eq!((&again["timings"]["prompt_n"], &again["tokens"]), (&json!(1), &first["tokens"]));
    assert!(server.terminate().success());
}

#[test]
fn a_busy_model_stays_and_a_client_that_leaves_the_queue_unloads_nothing() {
    let home = Home::new(&["llama", "qwen3"]);
    let server = home.serve(&["--models-max", "1", "-c", "512", "--context-shift"]);
    let busy = occupy(&server, "llama");
    let queued = server.begin("/completion", &request("qwen3", 1, 4));
    wait_until("it waits", || status(&server, "qwen3") == "loading");
    drop(queued);
    wait_until("its load is given up", || status(&server, "qwen3") == "unloaded");
    computed(&server, &request("llama", 2, 4));

    let queued = server.begin("/completion", &request("qwen3", 1, 4));
    wait_until("it waits", || status(&server, "qwen3") == "loading");
    assert!(!server.log().contains("is unloaded"));
    drop(busy);
    assert_eq!(BufReader::new(queued).lines().next().unwrap().unwrap(), "HTTP/1.1 200 OK");
    assert_eq!(status(&server, "llama"), "unloaded");
}

#[test]
fn the_least_recently_used_gives_way_to_a_count_or_to_memory() {
    let home = Home::new(&["llama", "qwen3", "mamba"]);
    for (flags, expected) in [
        (["--models-max", "2"], ["loaded", "unloaded", "loaded"]),
        (["--models-memory-margin", "1000000000"], ["unloaded", "unloaded", "loaded"]),
    ] {
        let server = home.serve(&[&flags[..], &["-c", "256"]].concat());
        for model in ["llama", "qwen3", "llama", "mamba"] {
            computed(&server, &request(model, 1, 4));
        }
        assert_eq!(["llama", "qwen3", "mamba"].map(|model| status(&server, model)), expected);
    }
}

#[test]
fn two_hundred_swaps_under_concurrent_requests_answer_rightly_and_leak_nothing() {
    let models = ["llama", "gemma3", "qwen35"];
    let home = Home::new(&models);
    let alone = |model| {
        let server = Server::start(model, &["-c", "512"]);
        [0, 1].map(|seed| server.ok("/completion", &request(model, seed, 40))["tokens"].clone())
    };
    let expected = models.map(alone);
    let server = home.serve(&["--models-max", "1", "-c", "512", "--cache-disk", "state"]);
    let swaps = || server.log().matches("is unloaded").count();
    let swap_until = |total: usize| {
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let swaps = &swaps;
                let expected = &expected;
                let client = Client::new(server.url.clone());
                scope.spawn(move || {
                    let mut random = fastrand::Rng::with_seed(seed + total as u64);
                    while swaps() < total {
                        let model = random.usize(..models.len());
                        let prompt = random.usize(..2);
                        let reply = client.ok("/completion", &request(models[model], prompt as u64, 40));
                        assert_eq!(reply["tokens"], expected[model][prompt]);
                    }
                });
            }
        });
        computed(&server, &request("llama", 0, 40));
        server.ok("/models/unload", &json!({"model": "llama"}));
        wait_until("it is unloaded", || status(&server, "llama") == "unloaded");
        (resident_kib(&server), count(&server, "fd"), count(&server, "task"))
    };
    let (memory, files, threads) = swap_until(50);
    let end = swap_until(250);
    println!("KiB, files and threads after 50 swaps: {:?}; after {}: {end:?}", (memory, files, threads), swaps());
    assert!(end.0 < memory + (8 << 10), "{memory} KiB became {}", end.0);
    wait_until("files and threads end flat", || count(&server, "fd") <= files && count(&server, "task") <= threads + 4);
}

#[test]
fn a_bad_name_or_a_bad_model_fails_only_its_own_requests() {
    let home = Home::new(&["llama"]);
    home.write("models/broken.gguf", "<html>");
    let server = home.serve(&["--models-max", "1", "-c", "256"]);
    computed(&server, &request("llama", 1, 4));
    for name in ["nothing", "models/llama.gguf", &fixture("qwen3.gguf"), "owner/repository:Q8_0", ""] {
        server.refuses("/completion", &request(name, 1, 4), "the models are broken, llama");
    }
    let reply = server.post("/api/chat", &json!({"model": "nothing"}));
    assert!(reply.status == 404 && reply.json()["error"].as_str().unwrap().contains("broken, llama"), "{reply:?}");
    let reply = server.post("/completion", &request("broken", 1, 4));
    assert!(reply.status == 500 && reply.text.contains("HTML page"), "{reply:?}");
    assert_eq!(entry(&server, "broken")["status"]["failed"], true);
    assert_eq!((status(&server, "llama").as_str(), server.get("/health").status), ("loaded", 200));
    home.copy("qwen3", "models/broken.gguf");
    computed(&server, &request("broken", 1, 4));
}

#[test]
fn presets_configure_the_server_and_its_models_and_are_read_again() {
    let home = Home::new(&["llama", "qwen3"]);
    let presets = "\u{feff}[*]\r\nmodels-autoload = false\r\nc = 256\r\ntop-k = 7\r\n\r\n[llama]\r\nc = 512\r\ntemp = 2\r\n\
        alias = gpt-4\r\nload-on-startup = true\r\n[other]\r\nmodel = models/qwen3.gguf\r\n";
    home.write("segno.ini", presets);
    let server = home.serve(&["--models-preset", "segno.ini", "--temp", "0.5"]);
    let settings = |model| {
        let settings = &server.get(&format!("/props?model={model}")).ok()["default_generation_settings"];
        json!([settings["n_ctx"], settings["params"]["top_k"], settings["params"]["temperature"]])
    };
    assert_eq!(settings("gpt-4"), json!([512, 7, 0.5]));
    server.refuses("/completion", &request("other", 1, 4), "not loaded");

    let mut events = TcpStream::connect(&server.url["http://".len()..]).unwrap();
    events.write_all(b"GET /models/sse HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let mut lines = BufReader::new(events).lines().map(Result::unwrap);
    lines.next();
    server.ok("/models/load", &json!({"model": "other"}));
    let data = lines.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let states = data.filter(|event| event["model"] == "other").map(|event| event["data"]["status"].clone());
    assert_eq!(states.take(2).collect::<Vec<_>>(), ["loading", "loaded"]);
    assert_eq!(settings("other"), json!([256, 7, 0.5]));

    home.write("segno.ini", presets.replace("[other]", "[third]"));
    assert_eq!(ids(&server, "/models?reload=1"), ["llama", "qwen3", "third"]);
    assert_eq!(status(&server, "llama"), "loaded");
    home.write("segno.ini", "[llama]\nc = many");
    assert!(server.get("/models?reload=1").text.contains("[llama]: invalid value 'many'"));
    assert!(refusal(&mut home.segno(&["--models-preset", "segno.ini", "--port", "0"])).contains("'many'"));
}

const SNAPSHOT: &str = ".cache/huggingface/hub/models--o--r/snapshots/0123456789012345678901234567890123456789";

/// With a model in each store.
fn furnished() -> Home {
    let home = Home::new(&[]);
    home.copy("gemma3", &format!("{SNAPSHOT}/r-F16.gguf"));
    home.copy("gemma3-mmproj", &format!("{SNAPSHOT}/mmproj-F16.gguf"));
    home.copy("qwen3", ".cache/segno/old/r/r-Q8_0.gguf");
    home.copy("mamba", ".lmstudio/models/maker/Snake-GGUF/Snake-F16.gguf");
    home.copy("llama", ".ollama/models/blobs/sha256-0a");
    home.write(".ollama/models/blobs/sha256-0b", "Be brief.");
    home.write(".ollama/models/blobs/sha256-0c", r#"{"num_ctx": 384, "top_k": 3, "stop": ["x"]}"#);
    let layer = |(kind, digest)| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": digest});
    let layers = [("model", "sha256:0a"), ("system", "sha256:0b"), ("params", "sha256:0c")].map(layer);
    home.write(
        ".ollama/models/manifests/registry.ollama.ai/library/tiny/latest",
        json!({"layers": layers}).to_string(),
    );
    home
}

#[test]
fn every_store_is_read_in_place_and_only_the_cache_is_written() {
    let home = furnished();
    let names = ["o/r:F16", "old/r:Q8_0", "snake", "tiny:latest"];
    let listed = || {
        home.output(&["list"])
            .lines()
            .skip(1)
            .map(|line| line.split(' ').next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(listed(), names);
    let server = Server::spawn(&mut home.segno(&["--device", "cpu", "-t", "1"])).unwrap();
    assert_eq!(ids(&server, "/v1/models"), names);
    assert_eq!(entry(&server, "o%2Fr:F16")["architecture"]["input_modalities"], json!(["text", "image"]));
    assert_eq!(server.get("/props?model=o%2Fr").ok()["modalities"]["vision"], true);
    let settings = &server.get("/props?model=tiny").ok()["default_generation_settings"];
    assert_eq!([&settings["n_ctx"], &settings["params"]["top_k"]], [384, 3]);
    let prompt =
        |role| server.ok("/apply-template", &json!({"model": "tiny", "messages": [{"role": role, "content": "a"}]}));
    assert_eq!(["user", "system"].map(|role| prompt(role).to_string().contains("Be brief.")), [true, false]);
    let running = home.output(&["ps", "--port", server.url.rsplit(':').next().unwrap()]);
    assert!(running.contains("tiny:latest") && !running.contains("snake"), "{running}");

    assert!(refusal(&mut home.segno(&["rm", "old/r", "tiny"])).contains("ollama rm"));
    assert!(refusal(&mut home.segno(&["rm", "snake"])).contains("only reads"));
    assert_eq!(server.send("DELETE", "/models?model=snake", &[], b"").status, 400);
    assert_eq!(listed(), names);
    home.output(&["rm", "old/r"]);
    server.send("DELETE", "/models?model=o/r:F16", &[], b"").ok();
    assert_eq!(ids(&server, "/models"), names[2..]);
    assert_eq!(bytes_below(&home.path(".cache"), "gguf"), 0);
}

/// A mirror whose every repository has llama.gguf as `m-F16.gguf`. It sends a file slowly for as long as `is_slow`.
fn mirror(is_slow: Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let file = fs::read(fixture("llama.gguf")).unwrap();
    let listing = json!([{"type": "file", "path": "m-F16.gguf", "size": file.len()}]).to_string();
    let serve = move |mut stream: TcpStream| {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let body = if head[0].contains("/api/") { listing.as_bytes() } else { &file };
        write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len())?;
        for (index, chunk) in body.chunks(256).enumerate() {
            if index > 512 && is_slow.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(50));
            }
            stream.write_all(chunk)?;
        }
        std::io::Result::Ok(())
    };
    std::thread::spawn(move || {
        std::thread::scope(|scope| {
            for stream in listener.incoming().flatten() {
                scope.spawn(|| serve(stream));
            }
        });
    });
    url
}

#[test]
fn a_download_can_be_paused_cancelled_and_finished() {
    let home = Home::new(&[]);
    let is_slow = Arc::new(AtomicBool::new(true));
    let endpoint = mirror(is_slow.clone());
    let server = Server::spawn(home.segno(&["--device", "cpu", "-c", "256"]).env("HF_ENDPOINT", &endpoint)).unwrap();
    let model = json!({"model": "o/r:F16"});
    let state = || server.get("/models").ok()["data"][0]["status"]["value"].clone();
    let partial_bytes = || bytes_below(&home.path(".cache"), "incomplete");
    server.ok("/models", &model);
    wait_until("it has begun", || partial_bytes() > 0);
    assert_eq!(state(), "downloading");
    server.refuses("/models", &model, "already downloading");
    server.ok("/models/unload", &model);
    wait_until("it is paused", || state() == "incomplete");
    server.send("DELETE", "/models?model=o/r:F16", &[], b"").ok();
    assert_eq!((state(), partial_bytes()), (Value::Null, 0));

    is_slow.store(false, SeqCst);
    server.ok("/models", &model);
    wait_until("it is there", || state() == "unloaded");
    computed(&server, &request("o/r", 1, 4));
    assert!(home.segno(&["pull", "o/other"]).env("HF_ENDPOINT", &endpoint).output().unwrap().status.success());
    computed(&server, &request("o/other:f16", 1, 4));
}

#[test]
fn no_other_site_may_download_or_delete() {
    let home = furnished();
    let server = Server::spawn(home.segno(&["--device", "cpu"]).env("HF_ENDPOINT", "http://127.0.0.1:0")).unwrap();
    let rebound = [("origin", "http://a.example"), ("host", "a.example")];
    for headers in [&rebound[..1], &rebound, &[("origin", "null")], &[("sec-fetch-site", "cross-site")]] {
        assert_eq!(server.send("POST", "/models", headers, br#"{"model": "o/new"}"#).status, 403);
        assert_eq!(server.send("DELETE", "/v1/models?model=o/r:F16", headers, b"").status, 403);
        assert_eq!(server.send("GET", "/models", headers, b"").status, 200);
    }
    server.send("DELETE", "/models?model=o/r:F16", &[("origin", &server.url)], b"").ok();
}

#[test]
fn a_snapshot_is_not_converted_into_the_cache() {
    let home = Home::new(&[]);
    home.write(&format!("{SNAPSHOT}/config.json"), "{}");
    let mut command = home.segno(&["convert", "."]);
    assert!(refusal(command.current_dir(home.path(SNAPSHOT))).contains("outside it"));
}
