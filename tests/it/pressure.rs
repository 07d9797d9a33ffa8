//! A server that runs short of memory, files, threads or a reader for its log, and one that is told to stop.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use base64::Engine as _;
use serde_json::json;

use crate::faults::{assert_cached, caching_in, endless, is_busy, request};
use crate::support::{Client, Reply, Server, fixture, limit, segno, wait_until};

/// `VmRSS` or `VmHWM`.
fn mib(server: &Server, key: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
}

fn at_once(server: &Server, clients: usize, path: &str, body: &str) -> Vec<Reply> {
    std::thread::scope(|scope| {
        let send = || Client::new(server.url.clone()).send("POST", path, &[], body.as_bytes());
        let threads: Vec<_> = (0..clients).map(|_| scope.spawn(send)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn large_bodies_stay_within_the_bound_and_their_memory_is_given_back() {
    let server = Server::start("llama", &["-c", "512"]);
    let idle = mib(&server, "VmRSS");
    let arrays = |count| format!(r#"{{"prompt": "a", "n_predict": 1, "unknown": [{}[]]}}"#, "[1],".repeat(count));
    let turn = r#"{"role":"user","content":"a"},{"role":"assistant","content":"b"},"#;
    let messages = |count| format!(r#"{{"messages": [{}{{"role":"user","content":"a"}}]}}"#, turn.repeat(count));
    // Of each kind, one is near the limit on a body's size and one near that on its cost.
    for (clients, path, body, status) in [
        (4, "/completion", arrays(7_000_000), 413),
        (4, "/completion", arrays(550_000), 200),
        (8, "/v1/chat/completions", messages(460_000), 413),
        (3, "/v1/chat/completions", messages(100_000), 400),
    ] {
        let replies = at_once(&server, clients, path, &body);
        assert!(replies.iter().any(|reply| reply.status == status), "{replies:?}");
        assert!(replies.iter().all(|reply| [status, 503].contains(&reply.status)), "{replies:?}");
    }
    assert!(mib(&server, "VmHWM") < 1024, "{} MiB", mib(&server, "VmHWM"));
    wait_until("the memory is given back", || mib(&server, "VmRSS") < idle + 96);
}

#[test]
fn large_images_are_decoded_in_turn() {
    let server = Server::start("gemma3", &["-c", "512", "--mmproj", &fixture("gemma3-mmproj.gguf")]);
    let mut file = std::io::Cursor::new(Vec::new());
    image::GrayImage::new(5000, 5000).write_to(&mut file, image::ImageFormat::Png).unwrap();
    let url = format!("data:image/png;base64,{}", base64::engine::general_purpose::STANDARD.encode(file.into_inner()));
    let body = json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}], "max_tokens": 1});
    let idle = mib(&server, "VmRSS");
    let replies = at_once(&server, 6, "/v1/chat/completions", &body.to_string());
    assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");
    // Each takes 95 MiB.
    assert!(mib(&server, "VmHWM") < idle + 180, "{} MiB", mib(&server, "VmHWM"));
}

#[test]
fn idle_connections_give_way_to_health_and_the_disk_tier() {
    let folder = tempfile::tempdir().unwrap();
    let start = || Server::spawn(limit(&mut caching_in(folder.path()), libc::RLIMIT_NOFILE, 64, 128)).unwrap();
    let crowd = |server: &Server| -> Vec<_> {
        (0..300).map(|_| TcpStream::connect(&server.url["http://".len()..]).unwrap()).collect()
    };
    let server = start();
    let _idle = crowd(&server);
    assert_eq!(server.get("/health").status, 200);
    let before = server.ok("/completion", &request(1, 200));
    assert!(server.terminate().success());
    let server = start();
    let _idle = crowd(&server);
    assert_cached(&server, &request(1, 200), &before);
}

fn llama() -> Command {
    segno(&["-m", &fixture("llama.gguf"), "--device", "cpu", "-t", "1", "-c", "100000"])
}

#[test]
fn erases_that_wait_for_a_busy_slot_hold_nobody_up() {
    let mut server = Server::spawn(&mut llama()).unwrap();
    let running = server.begin("/completion", &endless());
    wait_until("it runs", || is_busy(&server));
    let mut erases: Vec<_> = (0..520).map(|_| server.begin("/slots/0?action=erase", &json!({}))).collect();
    assert_eq!(server.get("/health").status, 200);
    server.ok("/completion", &json!({"prompt": "a", "n_predict": 1}));
    server.slot_action(3, "erase", "");
    assert!(is_busy(&server));
    drop(running);
    for erase in &mut erases {
        let mut status = [0; 12];
        erase.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
    server.signal(libc::SIGTERM);
    assert!(server.wait().success());
}

#[test]
fn more_waiting_requests_than_files_are_refused_and_health_goes_on() {
    let server = Server::spawn(limit(&mut llama(), libc::RLIMIT_NOFILE, 128, 128)).unwrap();
    let _running = server.begin("/completion", &endless());
    wait_until("it runs", || is_busy(&server));
    let _erases: Vec<_> = (0..200).map(|_| server.begin("/slots/0?action=erase", &json!({}))).collect();
    let newcomer = Client::new(server.url.clone());
    assert_eq!(newcomer.get("/health").status, 200);
    assert!(newcomer.get("/slots").text.contains("80 connections are busy"));
}

#[test]
fn log_that_nobody_reads_drops_lines_and_counts_them() {
    for reads_at_last in [true, false] {
        let mut child = llama().args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let url = lines.find_map(|line| Some(line.split_once("listening on ")?.1.to_owned())).unwrap();
        let client = Client::new(url);
        // Each prompt is two lines, and a pipe holds about 600.
        for _ in 0..10 {
            client.ok("/completion", &json!({"prompt": vec![[300]; 256], "n_predict": 0}));
        }
        assert_eq!(client.get("/health").status, 200);
        if reads_at_last {
            let mut written = 0;
            let note = lines.by_ref().inspect(|_| written += 1).find(|line| line.contains("were dropped")).unwrap();
            let dropped: usize = note.split_whitespace().nth(1).unwrap().parse().unwrap();
            assert_eq!(written - 1 + dropped, 2 * 2560);
        }
        // SAFETY: `kill` takes no pointers, and the id is still the child's, which has not been waited for.
        unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGTERM) };
        assert!(child.wait().unwrap().success());
    }
}

/// With SIGHUP as a terminal leaves it, or as `nohup` does.
fn hearing_hangups(command: &mut Command, action: libc::sighandler_t) -> &mut Command {
    // SAFETY: between fork and exec it makes one system call, which installs no handler.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, move || {
            libc::signal(libc::SIGHUP, action);
            Ok(())
        })
    }
}

#[test]
fn hangup_and_signals_that_come_together_are_one_clean_stop() {
    for signals in [&[libc::SIGHUP][..], &[libc::SIGTERM, libc::SIGINT]] {
        let folder = tempfile::tempdir().unwrap();
        let mut server = Server::spawn(hearing_hangups(&mut caching_in(folder.path()), libc::SIG_DFL)).unwrap();
        let before = server.ok("/completion", &request(1, 200));
        // A stopped process gets them at the same moment, however busy the machine is.
        for &signal in [libc::SIGSTOP].iter().chain(signals).chain(&[libc::SIGCONT]) {
            server.signal(signal);
        }
        assert!(server.wait().success() && !server.log().contains("WARN"), "{}", server.log());
        assert_cached(&Server::spawn(&mut caching_in(folder.path())).unwrap(), &request(1, 200), &before);
    }
    let server = Server::spawn(hearing_hangups(&mut llama(), libc::SIG_IGN)).unwrap();
    server.signal(libc::SIGHUP);
    server.ok("/completion", &request(1, 200));
}

#[test]
fn default_ram_tier_fits_a_limit_on_data() {
    let mut command = segno(&["-m", &fixture("qwen35.gguf"), "--device", "cpu", "-t", "1", "-c", "512", "--metrics"]);
    let server = Server::spawn(limit(&mut command, libc::RLIMIT_DATA, 400 << 20, 400 << 20)).unwrap();
    // Each leaves two states and a page: more than 400 MiB in all.
    for first in 300..305 {
        let prompts: Vec<_> = (300..556).map(|second| [first, second, 300]).collect();
        server.ok("/completion", &json!({"prompt": prompts, "n_predict": 1}));
    }
    assert!((40e6..105e6).contains(&server.metric("segno:cache_ram_bytes")));
}
