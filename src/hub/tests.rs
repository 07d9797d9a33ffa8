use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    convert::tests::{Files, checkpoint},
    *,
};

/// The repository `o/r` on a hub that lists two files a page and redirects downloads, as the real one does.
#[derive(Default)]
struct State {
    files: Files,
    token: Option<&'static str>,
    /// Closes a download after this many bytes.
    cut_after: Option<usize>,
    /// Answers 503 to downloads after this many.
    downloads_left: Option<usize>,
    ignore_ranges: bool,
    /// Serves `main`, and not the commit that it names.
    branch_only: bool,
    corrupt: bool,
    down: bool,
    /// Answers so many requests with 429.
    limited: usize,
    /// Each download's path and first byte.
    downloads: Vec<(String, usize)>,
    requests: usize,
}

impl State {
    fn commit(&self) -> String {
        let mut hasher = Sha256::new();
        for (path, bytes) in &self.files {
            hasher.update(path);
            hasher.update(bytes);
        }
        client::hex(&hasher.finalize()[..20])
    }

    fn answer(&mut self, head: &[String]) -> (u16, String, Vec<u8>) {
        self.requests += 1;
        let target = head[0].split(' ').nth(1).unwrap();
        let header = |name| head.iter().find_map(|line| line.strip_prefix(name));
        let empty = |status| (status, String::new(), Vec::new());
        if self.down {
            return empty(503);
        }
        if self.limited > 0 {
            self.limited -= 1;
            return (429, "Retry-After: 0\r\n".into(), Vec::new());
        }
        if header("authorization: Bearer ") != self.token {
            return empty(401);
        }
        let commit = self.commit();
        if target == "/api/models/o/r/revision/main" {
            return (200, String::new(), json!({"sha": commit}).to_string().into());
        }
        let served = if self.branch_only { "main" } else { &commit };
        if let Some(query) = target.strip_prefix(&format!("/api/models/o/r/tree/{served}?")) {
            let first: usize = query.strip_prefix("cursor=").map_or(0, |cursor| cursor.parse().unwrap());
            let entry = |(path, bytes): (&String, &Vec<u8>)| {
                let lfs = (!path.ends_with(".json")).then(|| json!({"oid": client::hex(&Sha256::digest(bytes))}));
                json!({"type": "file", "path": path, "size": bytes.len(), "oid": "0a", "lfs": lfs})
            };
            let page: Vec<_> = self.files.iter().skip(first).take(2).map(entry).collect();
            let link = format!("Link: </elsewhere?cursor={}>; rel=\"next\"\r\n", first + 2);
            return (200, if page.is_empty() { String::new() } else { link }, json!(page).to_string().into());
        }
        if let Some(path) = target.strip_prefix(&format!("/o/r/resolve/{served}/")) {
            return (302, format!("Location: /blobs/{path}\r\n"), Vec::new());
        }
        let blob = |path: &str| format!("/blobs/{}", client::percent_encoded(path));
        let Some((path, bytes)) = self.files.iter().find(|(path, _)| blob(path) == target) else { return empty(404) };
        let Some(range) = header("range: bytes=") else { return empty(400) };
        if let Some(Ok(last)) = range.strip_prefix("0-").map(str::parse::<usize>) {
            return (206, String::new(), bytes[..bytes.len().min(last + 1)].into());
        }
        if self.downloads_left == Some(0) {
            return empty(503);
        }
        self.downloads_left = self.downloads_left.map(|left| left - 1);
        let range = Some(range).filter(|_| !self.ignore_ranges);
        let from = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.downloads.push((path.clone(), from));
        let body = bytes[from..].iter().map(|byte| byte ^ u8::from(self.corrupt)).collect();
        let range = format!("Content-Range: bytes {from}-{}/{}\r\n", bytes.len() - 1, bytes.len());
        (if from > 0 { 206 } else { 200 }, range, body)
    }

    fn serve(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let (status, headers, body) = self.answer(&head);
        let _ = write!(
            stream,
            "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
            body.len()
        );
        let sent = self.cut_after.filter(|_| head[0].contains("/blobs/")).unwrap_or(body.len());
        let _ = stream.write_all(&body[..sent.min(body.len())]);
    }
}

struct StandIn {
    hub: Hub,
    state: Arc<Mutex<State>>,
    _cache: tempfile::TempDir,
}

impl StandIn {
    fn new(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let served = state.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| served.lock().unwrap().serve(stream.unwrap()))
        });
        let cache = tempfile::tempdir().unwrap();
        let hub = Hub {
            endpoint,
            token: None,
            cache: cache.path().join("segno"),
            shared_cache: cache.path().join("hub"),
            offline: false,
            takes_any_architecture: false,
            headers: None,
            retry_delay: Duration::ZERO,
        };
        Self { hub, state, _cache: cache }
    }

    /// Each file holds its own name a hundred times.
    fn with(names: &[&str]) -> Self {
        Self::new(names.iter().map(|name| (name.to_string(), name.repeat(100).into())).collect())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The name of the file that a spec gives, once its content is checked.
    fn get(&self, spec: &str) -> String {
        let path = self.hub.resolve(spec).unwrap();
        let snapshot = self.hub.shared_cache.join("models--o--r/snapshots").join(self.state().commit());
        let name = path.strip_prefix(snapshot).unwrap().to_str().unwrap().replace('\\', "/");
        assert_eq!(fs::read(&path).unwrap(), self.state().files[&name]);
        name
    }

    #[track_caller]
    fn refuses(&self, spec: &str, cause: &str) {
        let message = self.hub.resolve(spec).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_quant_picks_its_file() {
    let hub = StandIn::with(&["m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "mé l-Q4_K_M.gguf", "m-Q8_0.gguf"]);
    assert_eq!(hub.get("o/r:q8_0"), "m-Q8_0.gguf");
    assert_eq!(hub.get("o/r"), "mé l-Q4_K_M.gguf");
    assert_eq!(hub.get("https://huggingface.co/o/r:F16"), "m.f16.gguf");
    assert_eq!(hub.get("o/r:m-BF16.gguf"), "m-BF16.gguf");
    hub.refuses("o/r:Q4_K", "choose from m.f16.gguf, m-BF16.gguf");
    hub.refuses("o/other", "not found");
    for spec in ["r", "../r", "o/..", "o/r/x", "o/r?x"].iter() {
        hub.refuses(spec, "OWNER/NAME");
    }
}

#[test]
fn every_part_of_a_split_model_is_fetched() {
    let parts = ["Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf"];
    let hub = StandIn::with(&[parts[0], parts[1], "m-Q2_K-00001-of-00002.gguf"]);
    hub.state().downloads_left = Some(1);
    hub.refuses("o/r:Q6_K", "503");
    hub.state().downloads_left = None;
    assert_eq!(hub.get("o/r:Q6_K"), parts[0]);
    hub.refuses("o/r:Q2_K", "lacks m-Q2_K-00002-of-00002.gguf");
    assert_eq!(hub.state().downloads, parts.map(|part| (part.to_owned(), 0)));
}

#[test]
fn a_broken_download_resumes_within_a_run_and_in_the_next() {
    let hub = StandIn::with(&["m.gguf"]);
    hub.state().cut_after = Some(250);
    hub.state().downloads_left = Some(2);
    hub.refuses("o/r", "try again");
    hub.state().downloads_left = None;
    hub.get("o/r");
    assert_eq!(hub.state().downloads.iter().map(|download| download.1).collect::<Vec<_>>(), [0, 250, 500]);
}

#[test]
fn a_download_starts_over_if_the_file_changed_or_ranges_are_ignored() {
    for changed in [true, false] {
        let hub = StandIn::with(&["m.gguf"]);
        hub.state().cut_after = Some(250);
        hub.state().ignore_ranges = true;
        hub.refuses("o/r", "broke off");
        hub.state().cut_after = None;
        if changed {
            hub.state().ignore_ranges = false;
            hub.state().files.insert("m.gguf".into(), vec![7; 600]);
        }
        hub.get("o/r");
    }
}

#[test]
fn a_damaged_download_is_not_kept() {
    let hub = StandIn::with(&["m.gguf"]);
    hub.state().corrupt = true;
    hub.refuses("o/r", "checksum");
    hub.state().corrupt = false;
    hub.get("o/r");
}

#[test]
fn the_cache_serves_offline_and_when_the_hub_is_down() {
    let mut hub = StandIn::with(&["m-Q4_K_M.gguf", "m-Q5_0.gguf"]);
    hub.get("o/r:Q5_0");
    let requests = hub.state().requests;
    hub.get("o/r:Q5_0");
    hub.hub.offline = true;
    assert_eq!(hub.get("o/r"), "m-Q5_0.gguf");
    hub.refuses("o/r:Q4_K_M", "without --offline");
    assert_eq!(hub.state().requests, requests);
    hub.hub.offline = false;
    hub.state().down = true;
    assert_eq!(hub.get("o/r"), "m-Q5_0.gguf");
}

#[test]
fn a_gated_repository_needs_its_token() {
    let mut hub = StandIn::with(&["m.gguf"]);
    hub.state().token = Some("right");
    hub.refuses("o/r", "set HF_TOKEN");
    hub.hub.token = Some("wrong".into());
    hub.refuses("o/r", "licence");
    hub.hub.token = Some("right".into());
    hub.get("o/r");
}

#[test]
fn listed_paths_cannot_leave_the_cache() {
    StandIn::with(&["../m.gguf", "a/../../m.gguf"]).refuses("o/r", "no GGUF");
}

#[test]
fn safetensors_are_fetched_and_converted_once_however_many_ask() {
    let mut hub = StandIn::new(checkpoint());
    hub.state().files.insert("consolidated.safetensors".into(), vec![0]);
    let paths = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| hub.hub.resolve("o/r").unwrap())).map(|thread| thread.join().unwrap())
    });
    assert!(paths.iter().all(|path| path.ends_with("r-Q8_0.gguf") && crate::gguf::Gguf::open(path).is_ok()));
    assert_eq!(hub.state().downloads.len(), checkpoint().len());
    hub.refuses("o/r:Q4_K_M", "F16, Q8_0 or Q4_0");

    // The weights stay, so another type needs no network; an older converter's output is not used.
    hub.hub.offline = true;
    assert!(hub.hub.resolve("o/r:f16").unwrap().ends_with("r-F16.gguf"));
    let folder = paths[0].parent().unwrap();
    fs::rename(folder, folder.with_file_name("converted-v0")).unwrap();
    assert_eq!(hub.hub.resolve("o/r").unwrap(), paths[0]);
}

#[test]
fn another_architecture_is_refused_before_its_weights_are_fetched() {
    let hub = StandIn::new(checkpoint());
    hub.state().files.insert("config.json".into(), br#"{"model_type": "t5"}"#.into());
    hub.refuses("o/r", "\"t5\"");
    assert_eq!(hub.state().downloads.len(), 1);
}

#[test]
fn projector_or_its_absence_is_asked_for_once() {
    for (names, expected) in [
        (&["m.gguf", "mmproj-BF16.gguf", "mmproj-model-f16.gguf"][..], Some("mmproj-model-f16.gguf")),
        (&["m.gguf"], None),
    ] {
        let stand_in = StandIn::with(names);
        let found = || {
            stand_in
                .hub
                .companion("o/r:Q8_0", Companion::Projector)
                .unwrap()
                .map(|path| fs::read_to_string(path).unwrap())
        };
        assert_eq!(found(), expected.map(|name| name.repeat(100)));
        let requests = stand_in.state().requests;
        assert_eq!(found(), expected.map(|name| name.repeat(100)));
        assert_eq!(stand_in.state().requests, requests);
    }
}

#[test]
fn heads_and_importance_matrices_are_not_taken_for_the_model() {
    let hub = StandIn::with(&["MTP/g-it-F16-MTP.gguf", "gemma-4-E2B-it-instruct-F16.gguf", "mtp-g-Q8_0.gguf"]);
    assert_eq!(hub.get("o/r:F16"), "gemma-4-E2B-it-instruct-F16.gguf");
    assert!(hub.hub.companion("o/r:F16", Companion::Mtp).unwrap().unwrap().ends_with("mtp-g-Q8_0.gguf"));
    let hub = StandIn::with(&["model-imatrix.gguf", "dspark-m-Q4_K_M.gguf", "a-much-longer-name-Q5_K_M.gguf"]);
    assert_eq!(hub.get("o/r"), "a-much-longer-name-Q5_K_M.gguf");
    assert_eq!(StandIn::with(&["Qwen-MTP-Q4_K_M.gguf"]).get("o/r"), "Qwen-MTP-Q4_K_M.gguf");
}

#[test]
fn a_rate_limit_is_waited_out_as_its_headers_say() {
    let hub = StandIn::with(&["m.gguf"]);
    hub.state().limited = 3;
    hub.get("o/r");
    let wait = |name, value: &str| {
        let headers = [(ureq::http::HeaderName::from_static(name), value.parse().unwrap())];
        client::told_wait(&headers.into_iter().collect()).map(|wait| wait.as_secs())
    };
    assert_eq!(wait("retry-after", "12"), Some(12));
    assert_eq!(wait("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT"), Some(0));
    assert_eq!(wait("ratelimit", r#""api";r=0;t=55"#), Some(55));
    assert_eq!(wait("ratelimit", "soon"), None);
}

#[test]
fn an_unknown_architecture_is_refused_from_its_header() {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let key = |key, value| [text(key), 8u32.to_le_bytes().into(), text(value)].concat();
    let counts = [&b"GGUF"[..], &3u32.to_le_bytes(), &0u64.to_le_bytes(), &2u64.to_le_bytes()].concat();
    let file = |name| [counts.clone(), key("general.type", "model"), key("general.architecture", name)].concat();
    let mut hub = StandIn::new([("m-F16.gguf".into(), file("t5")), ("m-Q8_0.gguf".into(), file("llama"))].into());
    hub.refuses("o/r:F16", "unknown architecture \"t5\"");
    assert_eq!(hub.state().downloads, []);
    hub.get("o/r:Q8_0");
    hub.hub.takes_any_architecture = true;
    hub.get("o/r:F16");
}

#[test]
fn a_mirror_that_serves_only_the_branch_fills_the_snapshot_of_its_commit() {
    let stand_in = StandIn::with(&["m-Q8_0.gguf"]);
    stand_in.state().branch_only = true;
    let path = stand_in.hub.resolve("o/r:Q8_0").unwrap();
    assert!(path.ends_with(format!("{}/m-Q8_0.gguf", stand_in.state().commit())), "{path:?}");
    assert_eq!(fs::read(path).unwrap(), stand_in.state().files["m-Q8_0.gguf"]);
}

#[test]
fn a_pull_updates_only_what_has_changed_and_a_removal_frees_every_revision() {
    let stand_in = StandIn::with(&["m-Q8_0.gguf", "m-F16.gguf", "mmproj-F16.gguf"]);
    let hub = &stand_in.hub;
    let pull = |spec| Pull::plan(hub, spec, &Companion::ALL).unwrap().run(UNWATCHED).unwrap();
    let names = || stores::cached(hub).into_iter().map(|model| model.name).collect::<Vec<_>>();
    let first = pull("o/r:Q8_0");
    pull("o/r:F16");
    assert_eq!(names(), ["o/r:F16", "o/r:Q8_0"]);

    stand_in.state().files.insert("m-Q8_0.gguf".into(), vec![7; 600]);
    assert_eq!(hub.resolve("o/r:Q8_0").unwrap(), first);
    stand_in.state().downloads.clear();
    assert_eq!(fs::read(pull("o/r:Q8_0")).unwrap(), [7; 600]);
    assert_eq!(stand_in.state().downloads, [("m-Q8_0.gguf".into(), 0)]);
    assert_eq!(stand_in.get("o/r:F16"), "m-F16.gguf");
    let folder = hub.shared_cache.join("models--o--r");
    assert_eq!(fs::read_to_string(folder.join("refs/main")).unwrap(), stand_in.state().commit());
    assert!(folder.join("blobs").join(client::hex(&Sha256::digest([7; 600]))).is_file());

    assert_eq!(hub.remove("o/r:Q8_0").unwrap(), 1100 + 600);
    assert_eq!(names(), ["o/r:F16"]);
    assert_eq!(hub.remove("o/r:F16").unwrap(), 1000 + 1500);
    assert!(!folder.exists());
}

#[test]
fn a_header_stands_in_for_a_file_that_is_not_downloaded() {
    let real = crate::testing::fixture("gpt-oss.gguf");
    let mut stand_in = StandIn::new([("m-Q4_K_M.gguf".to_owned(), fs::read(&real).unwrap())].into_iter().collect());
    let folder = tempfile::tempdir().unwrap();
    stand_in.hub.headers = Some(folder.path().into());
    let [found, expected] = [stand_in.hub.resolve("o/r").unwrap(), real].map(|path| {
        let model = crate::models::Model::new(&crate::gguf::Gguf::open(&path).unwrap()).unwrap();
        format!("{:?}", model.program.weights())
    });
    assert_eq!(found, expected);
    assert!(stand_in.state().downloads.is_empty() && stand_in.hub.cached("o/r").is_none());
}
