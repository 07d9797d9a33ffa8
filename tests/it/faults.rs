//! What a server does when its process, disk, device or clients fail it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Server, fixture, limit, ptxsim, refusal, segno, tokens, wait_until, with};

pub fn request(seed: u64, length: usize) -> Value {
    json!({"prompt": tokens(seed, length), "id_slot": 0, "n_predict": 3, "temperature": 0, "return_tokens": true})
}

/// It runs until it is stopped.
pub fn endless() -> Value {
    json!({"prompt": [300], "id_slot": 0, "ignore_eos": true, "stream": true})
}

pub fn is_busy(server: &Server) -> bool {
    server.get("/slots").ok()[0]["is_processing"] == true
}

fn files(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap().flatten();
    let names = |entry: std::fs::DirEntry| match entry.path() {
        path if path.is_dir() => files(&path),
        _ => vec![entry.file_name().into_string().unwrap()],
    };
    entries.flat_map(names).collect()
}

#[track_caller]
pub fn assert_cached(server: &Server, request: &Value, before: &Value) {
    let reply = server.ok("/completion", request);
    assert_eq!((&reply["timings"]["prompt_n"], &reply["tokens"]), (&json!(1), &before["tokens"]));
}

#[test]
fn kill_during_a_save_leaves_the_earlier_file() {
    let folder = tempfile::tempdir().unwrap();
    let start = || Server::start("mamba2", &["-c", "4096", "--slot-save-path", folder.path().to_str().unwrap()]);
    let is_saving = || files(folder.path()).len() > 1;
    // A save may finish before the signal lands, and then the attempt shows nothing.
    let interrupted = (0..50).find_map(|_| {
        let server = start();
        let before = server.ok("/completion", &request(1, 50));
        server.slot_action(0, "save", "slot");
        server.ok("/completion", &request(2, 1100));
        let (_saving, size) = (server.begin("/slots/0?action=save", &json!({"filename": "slot"})), || {
            folder.path().join("slot").metadata().unwrap().len()
        });
        let earlier = size();
        (0..100_000).find(|_| is_saving() || size() != earlier);
        drop(server);
        is_saving().then_some(before)
    });
    let server = start();
    assert_eq!(files(folder.path()), ["slot"]);
    server.slot_action(0, "restore", "slot");
    assert_cached(&server, &request(1, 50), &interrupted.expect("no save was interrupted"));
}

#[test]
fn kill_while_the_disk_cache_is_written_loses_nothing_earlier() {
    let folder = tempfile::tempdir().unwrap();
    let start = || Server::start("qwen35", &["-c", "4096", "--cache-disk", folder.path().to_str().unwrap()]);
    let mut server = start();
    let before = server.ok("/completion", &request(1, 200));
    assert!(server.terminate().success());
    for seed in 2..5 {
        server = start();
        assert_cached(&server, &request(1, 200), &before);
        let known = files(folder.path());
        let _writing = server.begin("/completion", &request(seed, 600));
        while files(folder.path()).iter().filter(|name| !known.contains(name)).count() < seed as usize {
            assert_eq!(server.get("/health").status, 200);
        }
        drop(server);
    }
    assert_cached(&start(), &request(1, 200), &before);
}

#[test]
fn full_disk_fails_the_save_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    let mut command = segno(&["-m", &fixture("llama.gguf"), "--device", "cpu", "-t", "1", "-c", "4096"]);
    limit(&mut command, libc::RLIMIT_FSIZE, 100_000, 100_000);
    let server = Server::spawn(command.args(["--slot-save-path", path])).unwrap();
    let before = server.ok("/completion", &request(1, 20));
    server.slot_action(0, "save", "slot");
    let long = server.ok("/completion", &request(2, 500));
    let failed = server.post("/slots/0?action=save", &json!({"filename": "slot"}));
    assert!(failed.status == 500 && failed.text.contains("cannot save"), "{failed:?}");
    assert_eq!(files(folder.path()), ["slot"]);
    assert_cached(&server, &request(2, 500), &long);
    server.slot_action(0, "erase", "");
    server.slot_action(0, "restore", "slot");
    assert_cached(&server, &request(1, 20), &before);
}

pub fn caching_in(folder: &Path) -> Command {
    let mut command =
        segno(&["-m", &fixture("qwen35.gguf"), "--device", "cpu", "-t", "1", "-c", "1024", "--cache-disk"]);
    command.arg(folder);
    command
}

#[test]
fn conversations_that_met_a_full_disk_are_reused_after_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let server =
        Server::spawn(limit(&mut caching_in(folder.path()), libc::RLIMIT_FSIZE, 10, libc::RLIM_INFINITY)).unwrap();
    let finished = server.ok("/completion", &request(1, 100));
    let mut last = server.ok("/completion", &request(2, 300));
    wait_until("a write fails", || server.log().contains("cannot write to the disk cache"));
    let room = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the limit outlives the call, and the id is still the child's.
    assert_eq!(unsafe { libc::prlimit(server.id() as _, libc::RLIMIT_FSIZE, &room, std::ptr::null_mut()) }, 0);
    for turn in 1..=10 {
        last = server.ok("/completion", &request(2, 300 + 20 * turn));
    }
    assert_eq!(server.log().matches("cannot write to the disk cache").count(), 1);
    assert!(server.terminate().success());
    let server = Server::spawn(&mut caching_in(folder.path())).unwrap();
    assert_cached(&server, &request(1, 100), &finished);
    assert_cached(&server, &request(2, 500), &last);
}

#[test]
fn deleted_cache_folder_comes_back_with_what_is_in_memory() {
    for goes_on in [true, false] {
        let folder = tempfile::tempdir().unwrap();
        let cache = folder.path().join("cache");
        let server = Server::spawn(&mut caching_in(&cache)).unwrap();
        let before = server.ok("/completion", &request(1, 200));
        let has_index = || cache.exists() && files(&cache).contains(&"index".into());
        wait_until("it is written", has_index);
        std::fs::remove_dir_all(&cache).unwrap();
        if goes_on {
            server.ok("/completion", &request(2, 100));
            wait_until("it is written again", has_index);
            assert!(refusal(caching_in(&cache).args(["--port", "0"])).contains("another server"));
        }
        assert!(server.terminate().success());
        assert_cached(&Server::spawn(&mut caching_in(&cache)).unwrap(), &request(1, 200), &before);
    }
}

#[test]
fn index_that_a_crash_cut_short_gives_its_earlier_sections() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::spawn(&mut caching_in(folder.path())).unwrap();
    let before = server.ok("/completion", &request(1, 100));
    wait_until("it is written", || files(folder.path()).contains(&"index".into()));
    server.ok("/completion", &request(2, 100));
    assert!(server.terminate().success());
    let index = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path().join("index");
    let whole = std::fs::read(&index).unwrap();
    std::fs::write(&index, &whole[..whole.len() - 3]).unwrap();
    let server = Server::spawn(&mut caching_in(folder.path())).unwrap();
    assert_cached(&server, &request(1, 100), &before);
    assert_eq!(server.ok("/completion", &request(2, 100))["timings"]["prompt_n"], 100);
}

#[test]
fn overwritten_model_file_is_an_error_and_nothing_wrong_is_stored() {
    let intact = std::fs::read(fixture("llama.gguf")).unwrap();
    let expected = Server::start("llama", &["-c", "512"]).ok("/completion", &request(1, 100));
    for other in [intact.iter().rev().copied().collect(), Vec::new()] {
        let folder = tempfile::tempdir().unwrap();
        let model = folder.path().join("model.gguf");
        let start = || {
            std::fs::write(&model, &intact).unwrap();
            let mut command = segno(&["-m", model.to_str().unwrap(), "--device", "cpu", "-t", "1", "-c", "512"]);
            Server::spawn(command.arg("--cache-disk").arg(folder.path())).unwrap()
        };
        let server = start();
        std::fs::write(&model, other).unwrap();
        let failed = server.post("/completion", &request(1, 100));
        assert!(failed.status == 500 && failed.text.contains("model.gguf has been overwritten"), "{failed:?}");
        assert_eq!(server.get("/health").status, 503);
        assert!(server.terminate().success());

        // A file that takes its name leaves the loaded one as it is.
        let server = start();
        std::fs::write(folder.path().join("new"), "GGUF").unwrap();
        std::fs::rename(folder.path().join("new"), &model).unwrap();
        let reply = server.ok("/completion", &request(1, 100));
        assert_eq!((&reply["timings"]["prompt_n"], &reply["tokens"]), (&json!(100), &expected["tokens"]));
    }
}

fn on_ptxsim(variable: &str, value: &str) -> Command {
    let mut command = segno(&["-m", &fixture("qwen3.gguf"), "--device", "cuda", "-c", "256"]);
    command.env("LD_LIBRARY_PATH", ptxsim()).env(variable, value);
    command
}

#[test]
fn device_out_of_memory_is_named_at_the_start() {
    let message = refusal(on_ptxsim("PTXSIM_MEMORY_MB", "1").args(["-ngl", "all", "--port", "0"]));
    assert!(message.contains("MiB"), "{message}");
}

#[test]
fn lost_device_fails_requests_and_health_without_hanging() {
    let server = Server::spawn(&mut on_ptxsim("PTXSIM_LOSE_AFTER", "400")).unwrap();
    let failed = server.post("/completion", &with(&endless(), json!({"stream": false})));
    assert!(failed.status == 500 && failed.text.contains("restart the server"), "{failed:?}");
    assert_eq!(server.get("/health").status, 503);
    assert!(server.post("/completion", &request(1, 5)).text.contains("restart the server"));
    server.terminate();
}

#[test]
fn sigterm_tells_running_and_waiting_clients() {
    let server = Server::start("llama", &["-c", "100000"]);
    let running = server.begin("/completion", &endless());
    wait_until("it runs", || is_busy(&server));
    let waiting = server.begin("/completion", &request(1, 5));
    wait_until("another waits", || server.get("/cache").ok()["engines"][0]["queued"] == 1);
    let readers = [running, waiting].map(|connection| std::thread::spawn(|| std::io::read_to_string(connection)));
    assert!(server.terminate().success());
    for reader in readers {
        assert!(reader.join().unwrap().unwrap().contains("the engine has stopped"));
    }
}

#[test]
fn stalled_connections_time_out() {
    let server = Server::start("llama", &["-c", "100000", "--timeout", "1"]);
    let stall = |sent: &str| {
        let mut connection = TcpStream::connect(&server.url["http://".len()..]).unwrap();
        connection.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
        connection.write_all(sent.as_bytes()).unwrap();
        connection
    };
    let in_headers = stall("POST /completion HT");
    let in_body = stall("POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 50\r\n\r\n{");
    let mut not_reading = server.begin("/completion", &with(&endless(), json!({"n_probs": 700})));
    not_reading.read_exact(&mut [0]).unwrap();
    assert!(!std::io::read_to_string(in_headers).unwrap().contains("200"));
    assert!(std::io::read_to_string(in_body).unwrap().starts_with("HTTP/1.1 408"));
    wait_until("the reader that stopped loses its slot", || !is_busy(&server));
    let mut rest = Vec::new();
    let _ = not_reading.read_to_end(&mut rest);
    assert!(!String::from_utf8_lossy(&rest).contains("\"stop\":true"));
}

#[test]
fn queue_past_its_length_answers_503() {
    let server = Server::start("llama", &["-c", "100000"]);
    let running = server.begin("/completion", &endless());
    wait_until("it runs", || is_busy(&server));
    let waiting = [256, 256, 256, 255]
        .map(|count| server.begin("/completion", &with(&request(1, 1), json!({"prompt": vec![[300]; count]}))));
    wait_until("the queue is full", || server.get("/cache").ok()["engines"][0]["queued"] == 1023);
    let refused = server.post("/completion", &request(1, 5));
    assert!(refused.status == 503 && refused.text.contains("1024 requests"), "{refused:?}");
    drop((running, waiting));
    wait_until("it serves again", || server.post("/completion", &request(1, 5)).status == 200);
}
