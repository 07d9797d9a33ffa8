//! `segno run`, on a pseudo-terminal and in a pipe.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::{Server, fixture, refusal, script, segno, wait_until};

const SAVED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/conversation-v1.json");
/// The editor turns bracketed paste on when it is ready for keys.
const READY: &str = "\x1b[?2004h";

fn run(model: &str, folder: &Path, flags: &[&str]) -> Command {
    let mut command = segno(&["run", &fixture(&format!("{model}.gguf")), "--device", "cpu", "-t", "1"]);
    command.args(flags).current_dir(folder).env("SEGNO_STATE", folder.join("state"));
    command.env("TERM", "xterm").env_remove("NO_COLOR");
    command
}

struct Terminal {
    child: Child,
    keyboard: File,
    /// What has been printed and not yet looked at.
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    /// Returns at the first prompt, with what came before it.
    fn open(mut command: Command) -> (Self, String) {
        let mut ours = 0;
        let mut theirs = 0;
        let mut size = libc::winsize { ws_row: 40, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the pointers are null or outlive the call, and each new descriptor gets one owner. Between fork and
        // exec the child makes only two system calls.
        let (keyboard, device) = unsafe {
            assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), &raw mut size), 0);
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY as _, 0);
                Ok(())
            });
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        let copy = || device.try_clone().unwrap();
        let child = command.stdin(copy()).stdout(copy()).stderr(copy()).spawn().unwrap();
        let screen = Arc::new(Mutex::new(Vec::new()));
        let mut reader = keyboard.try_clone().unwrap();
        let shared = screen.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = reader.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..count]);
            }
        });
        let mut terminal = Self { child, keyboard, screen };
        let start = terminal.until(READY);
        (terminal, start)
    }

    fn until(&mut self, words: &str) -> String {
        let find = |screen: &[u8]| screen.windows(words.len()).position(|window| window == words.as_bytes());
        wait_until(words, || {
            let screen = self.screen.lock().unwrap().clone();
            assert!(self.child.try_wait().unwrap().is_none(), "it ended after {}", String::from_utf8_lossy(&screen));
            find(&screen).is_some()
        });
        let mut screen = self.screen.lock().unwrap();
        let end = find(&screen).unwrap() + words.len();
        String::from_utf8_lossy(screen.drain(..end).as_slice()).into()
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Presses these keys and Enter, and returns all that is printed up to the next prompt.
    fn enter(&mut self, keys: &str) -> String {
        self.press(&format!("{keys}\r"));
        self.until(READY)
    }

    fn leave(mut self) {
        self.press("\x04");
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn kept(folder: &Path) -> Value {
    read(folder.join("state/last-conversation.json"))
}

fn questions(saved: &Value) -> Vec<&str> {
    let messages = saved["messages"].as_array().unwrap().iter();
    messages.filter(|message| message["role"] == "user").map(|message| message["text"].as_str().unwrap()).collect()
}

fn piped(command: &mut Command, input: &[u8]) -> Output {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap()
}

/// What the server answers, as a terminal is given it.
fn served(model: &str, flags: &[&str], messages: Value) -> String {
    let reply = Server::start(model, flags).ok("/v1/chat/completions", &json!({"messages": messages}));
    let text = reply["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(!text.is_empty());
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "") + "\n"
}

#[test]
fn ctrl_c_stops_only_the_reply() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["-c", "256", "--context-shift", "--grammar", "root ::= \"on and \" root"];
    let (mut terminal, _) = Terminal::open(run("llama", folder.path(), &flags));
    for text in ["first", "second"] {
        terminal.press(&format!("{text}\r"));
        terminal.until("on and on");
        terminal.press("\x03");
        assert!(terminal.until(READY).contains("Stopped."));
    }
    terminal.press("half typed\x03");
    assert!(terminal.until(READY).contains("Ctrl-D or /exit leaves"));
    terminal.leave();
    let saved = kept(folder.path());
    assert_eq!(questions(&saved), ["first", "second"]);
    assert!(saved["messages"][1]["text"].as_str().unwrap().starts_with("on and on"));
    assert_eq!(saved["messages"][1]["ending"], "stopped");
}

#[test]
fn lines_are_edited_pasted_and_remembered() {
    let folder = tempfile::tempdir().unwrap();
    let start = |more: &[&str]| {
        Terminal::open(run("llama", folder.path(), &[&["-c", "1024", "--grammar", &script("Fine.")], more].concat()))
    };
    let (mut terminal, _) = start(&[]);
    assert!(!terminal.enter("ac\x1b[Db").contains("^["));
    terminal.enter("\x1b[A!");
    assert_eq!(terminal.enter("\x1b[200~one\r  two\rthree\x1b[201~").matches("Fine.").count(), 1);
    terminal.enter("x\\");
    terminal.enter("y\x1b\rz");
    terminal.leave();
    assert_eq!(questions(&kept(folder.path())), ["abc", "abc!", "one\n  two\nthree", "x\ny\nz"]);

    let (mut terminal, _) = start(&["--no-history"]);
    terminal.enter("a secret");
    terminal.leave();
    let (mut terminal, shown) = start(&["--continue"]);
    assert!(shown.contains("> abc!"), "{shown}");
    terminal.enter("\x1b[A");
    assert_eq!(questions(&kept(folder.path()))[3..], ["x\ny\nz", "x\ny\nz"]);
}

#[test]
fn commands_do_not_go_to_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let (mut terminal, _) = Terminal::open(run("llama", folder.path(), &["--grammar", &script("Fine.")]));
    for (command, words) in [
        ("/help", "/resume [FILE]"),
        ("/hlep", "/hlep is not a command"),
        ("/retry", "no message to answer"),
        ("/image a.png", "cannot read a.png"),
        ("/resume", "no conversation has been kept"),
        ("/save no/such/folder", "cannot write"),
        ("/system Be kind.", "The system prompt is: Be kind."),
    ] {
        let shown = terminal.enter(command);
        assert!(shown.contains(words) && !shown.contains("Fine."), "{shown}");
    }
    for text in ["/usr/bin is what?", "wrong", "/undo", " /help", "/retry", "/save 'my chat.json'", "/clear", "new"] {
        terminal.enter(text);
    }
    let file = folder.path().join("my chat.json");
    let saved = read(&file);
    let parents: Vec<_> = saved["messages"].as_array().unwrap().iter().map(|message| &message["parent"]).collect();
    assert_eq!(json!([parents, saved["current"]]), json!([[null, 0, 1, 2, 1, 4, 4], 6]));
    assert_eq!(questions(&saved), ["/usr/bin is what?", "wrong", " /help"]);
    assert_eq!(json!([questions(&kept(folder.path())), kept(folder.path())["system"]]), json!([["new"], "Be kind."]));

    terminal.enter("/save my\\ chat.json");
    assert!(terminal.enter("").contains("is left as it is") && read(&file) == saved);
    let shown = terminal.enter("/resume my chat.json");
    assert!(shown.contains("> /usr/bin is what?") && !shown.contains("wrong"), "{shown}");
}

#[test]
fn a_full_context_drops_old_turns_and_a_message_too_long_spoils_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (mut terminal, _) = Terminal::open(run("llama", folder.path(), &["-c", "128", "--grammar", &script("Fine.")]));
    assert!(terminal.enter(&"word ".repeat(150)).contains("the message was not sent"));
    let replies: Vec<_> = (0..12).map(|turn| terminal.enter(&format!("message {turn}"))).collect();
    assert!(replies.iter().all(|shown| shown.contains("Fine.\r\n")), "{replies:?}");
    assert!(replies.iter().any(|shown| shown.contains("The context is full")));
    assert_eq!(questions(&kept(folder.path())).len(), 12);
}

#[test]
fn reasoning_is_set_apart_and_no_log_line_interrupts() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["--grammar", &script("<think>Hmm</think>Yes\u{7}."), "--log-file", "log"];
    let (mut terminal, start) = Terminal::open(run("gemma3", folder.path(), &flags));
    assert!(start.contains("INFO loaded"), "{start}");
    let shown = terminal.enter("Well?");
    let plain = shown.replace("\x1b[2m", "").replace("\x1b[0m", "");
    assert!(plain.contains("[reasoning]\r\nHmm\r\n[end of reasoning]\r\n\r\nYes.\r\n"), "{shown:?}");
    assert!(shown.contains("\x1b[2mH") && !shown.contains("INFO"), "{shown:?}");
    terminal.leave();
    assert!(std::fs::read_to_string(folder.path().join("log")).unwrap().contains("request 0 ended"));
    assert_eq!(run("gemma3", folder.path(), &flags).args(["-p", "Well?"]).output().unwrap().stdout, b"Yes.\n");
}

#[test]
fn piped_text_follows_the_prompt_and_the_servers_flags_apply() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["-s", "5", "-n", "12", "--top-k", "7", "--repeat-penalty", "1.5", "--chat-template", "gemma"];
    let expected = served("llama", &flags, json!([{"role": "user", "content": "Sum up\n\none\ntwo"}]));
    let mut command = run("llama", folder.path(), &flags);
    let output = piped(command.args(["-p", "Sum up"]), b"\xEF\xBB\xBFone\ntwo\n");
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    assert!(String::from_utf8(output.stderr).unwrap().contains("the limit that -n sets"));
    assert!(String::from_utf8(piped(&mut command, b"\x89PNG").stderr).unwrap().contains("not UTF-8"));
    assert!(!folder.path().join("state").exists());

    let mut command = run("llama", folder.path(), &["--grammar", &script("Fine.")]);
    assert_eq!(piped(&mut command, b"one\r\n\n/two\n/exit\nthree\n").stdout, b"Fine.\nFine.\n");
    assert!(refusal(&mut run("llama", folder.path(), &["--metrics"])).contains("--metrics"));
}

#[test]
fn an_image_reaches_the_model_and_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["--mmproj", &fixture("gemma3-mmproj.gguf"), "-s", "5", "-n", "12"];
    let (mut terminal, _) = Terminal::open(run("gemma3", folder.path(), &flags));
    assert!(terminal.enter(&format!("/image {SAVED}")).contains("error: "));
    terminal.enter(&format!("/image {}", fixture("image-a.png")));
    terminal.enter("Look");
    let saved = kept(folder.path());
    let content = json!([{"type": "image_url", "image_url": saved["messages"][0]["images"][0]}, {"type": "text", "text": "Look"}]);
    let expected = served("gemma3", &flags, json!([{"role": "user", "content": content}]));
    let resumed = piped(run("gemma3", folder.path(), &flags).arg("--continue"), b"/retry\n");
    let once =
        piped(run("gemma3", folder.path(), &flags).args(["--image", &fixture("image-a.png"), "-p", "Look"]), b"");
    assert_eq!([resumed, once].map(|output| String::from_utf8(output.stdout).unwrap()), [&*expected, &*expected]);
    assert!(refusal(&mut run("llama", folder.path(), &["--continue"])).contains("--mmproj"));
}

#[test]
fn a_conversation_of_version_1_resumes_and_is_saved_whole() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["-s", "5", "-n", "12"];
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Blue.", "reasoning_content": "Not red again."},
        {"role": "user", "content": "Another, café style?"},
        {"role": "assistant", "content": "Moch"},
        {"role": "user", "content": "More"},
    ]);
    let output = piped(run("llama", folder.path(), &flags).args(["--resume", SAVED]), b"/save copy.json\nMore\n");
    assert_eq!(String::from_utf8(output.stdout).unwrap(), served("llama", &flags, messages));
    assert_eq!(read(folder.path().join("copy.json")), read(SAVED));

    let text = std::fs::read_to_string(SAVED).unwrap();
    for (old, new, words) in [
        ("\"version\": 1", "\"version\": 2", "needs a newer segno"),
        ("\"parent\": 2", "\"parent\": 3", "is damaged"),
        ("\"current\": 4", "\"current\": 5", "is damaged"),
        ("segno-conversation", "other", "not a conversation"),
    ] {
        std::fs::write(folder.path().join("bad.json"), text.replace(old, new)).unwrap();
        assert!(refusal(&mut run("llama", folder.path(), &["--resume", "bad.json"])).contains(words));
    }
}
