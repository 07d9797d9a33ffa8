//! Draft heads, on the briefly trained models that `.ci/references` makes. Each is held to the steps that its torch
//! model takes for the same replies.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::{Server, references, refusal, segno, start_file_on, with};

const HEADS: [&str; 6] = ["qwen35-mtp", "mtp-qwen35moe", "gemma4-assistant", "eagle3", "dflash", "dflash2"];
/// Of the torch model's tokens a step.
const LEAST_SHARE: f64 = 0.95;

#[derive(serde::Deserialize)]
struct Record {
    model: String,
    kind: String,
    draft: usize,
    prompts: Vec<Vec<u32>>,
    replies: Vec<Vec<u32>>,
    steps: Vec<u64>,
    faults: Vec<String>,
}

struct Head {
    name: &'static str,
    folder: PathBuf,
    record: Record,
}

fn heads() -> Vec<Head> {
    let Some(folder) = references("heads") else { return Vec::new() };
    let read = |name| serde_json::from_slice(&std::fs::read(folder.join(format!("{name}.json"))).unwrap()).unwrap();
    HEADS.map(|name| Head { name, folder: folder.clone(), record: read(name) }).into()
}

fn request(prompt: &[u32], length: usize) -> Value {
    json!({"prompt": prompt, "n_predict": length, "temperature": 0, "ignore_eos": true, "return_tokens": true, "id_slot": 0})
}

fn count(reply: &Value, name: &str) -> u64 {
    reply["timings"][name].as_u64().unwrap_or(0)
}

/// Those after the prompt's.
fn steps(reply: &Value) -> u64 {
    count(reply, "predicted_n") - 1 - count(reply, "draft_n_accepted")
}

impl Head {
    fn path(&self, name: &str) -> String {
        self.folder.join(format!("{name}.gguf")).display().to_string()
    }

    /// With the head in this file, which may be the model's own.
    fn start_on(&self, devices: &str, file: &str, more: &[&str]) -> Option<Server> {
        let Record { model, kind, draft, .. } = &self.record;
        let draft = draft.to_string();
        let path = self.path(file);
        let flags = [&["-c", "512", "--spec-type", kind, "--spec-draft-n-max", &draft], more].concat();
        match model == self.name {
            true => start_file_on(devices, &path, &flags),
            false => start_file_on(devices, &self.path(model), &[&flags[..], &["-md", &path]].concat()),
        }
    }

    fn start(&self, more: &[&str]) -> Server {
        self.start_on("cpu", self.name, more).unwrap()
    }

    fn start_plain(&self, more: &[&str]) -> Server {
        let flags = [&["-c", "512", "--spec-type", "none"], more].concat();
        start_file_on("cpu", &self.path(&self.record.model), &flags).unwrap()
    }

    fn request(&self, index: usize) -> Value {
        request(&self.record.prompts[index], self.record.replies[index].len())
    }

    /// An earlier turn of a prompt.
    fn earlier(&self, index: usize) -> Value {
        let prompt = &self.record.prompts[index];
        request(&prompt[..prompt.len() - 6], 1)
    }

    /// Its tokens a step as a share of the torch model's, where `ask` gives the reply to each prompt.
    fn share(&self, mut ask: impl FnMut(usize) -> Value) -> f64 {
        let found: u64 = (0..self.record.prompts.len()).map(|index| steps(&ask(index))).sum();
        self.record.steps.iter().sum::<u64>() as f64 / found as f64
    }

    fn assert_holds(&self, how: &str, ask: impl FnMut(usize) -> Value) {
        let share = self.share(ask);
        println!("{}, {how}: {share:.3}", self.name);
        assert!(share >= LEAST_SHARE, "{}, {how}: {share}", self.name);
    }
}

#[test]
fn each_head_drafts_as_its_torch_model_and_changes_no_bit() {
    for head in heads() {
        let plain = head.start_plain(&[]);
        for (how, flags) in [("alone", &[][..]), ("in chunks", &["-b", "32", "-ub", "32"])] {
            let server = head.start(flags);
            head.assert_holds(how, |index| {
                let request = with(&head.request(index), json!({"n_probs": 2}));
                let [reply, expected] = [&server, &plain].map(|server| server.ok("/completion", &request));
                assert_eq!(reply["completion_probabilities"], expected["completion_probabilities"], "{}", head.name);
                reply
            });
        }
    }
}

#[test]
fn requests_that_share_steps_and_forks_draft_as_well() {
    for head in heads() {
        let server = head.start(&["-c", "1024"]);
        let ask = |index| server.ok("/completion", &with(&head.request(index), json!({"id_slot": -1})));
        let replies: Vec<Value> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..head.record.prompts.len()).map(|index| scope.spawn(move || ask(index))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        head.assert_holds("together", |index| replies[index].clone());

        let forks = server.ok("/completion", &with(&head.request(0), json!({"n_cmpl": 2})));
        assert_eq!(forks[0]["tokens"], replies[0]["tokens"]);
        assert!(steps(&forks[1]) <= head.record.steps[0] + 1, "{}: {}", head.name, forks[1]["timings"]);
    }
}

#[test]
fn a_heads_cells_are_reused_saved_and_restored_with_the_targets() {
    for head in heads() {
        let folder = tempfile::tempdir().unwrap();
        let flags = ["--slot-save-path", folder.path().to_str().unwrap()];
        let follow_up = |server: &Server, index: usize| {
            let reply = server.ok("/completion", &head.request(index));
            assert!(count(&reply, "prompt_n") <= 6, "{}: {}", head.name, reply["timings"]);
            reply
        };
        let live = head.start(&flags);
        head.assert_holds("on a follow-up turn", |index| {
            live.ok("/completion", &head.earlier(index));
            live.slot_action(0, "save", &index.to_string());
            follow_up(&live, index)
        });
        let restarted = head.start(&flags);
        head.assert_holds("restored", |index| {
            restarted.slot_action(0, "restore", &index.to_string());
            follow_up(&restarted, index)
        });
    }
}

#[test]
fn state_that_was_stored_without_a_head_serves_with_one_and_the_other_way_round() {
    for head in heads() {
        for has_head_first in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let disk = folder.path().join("disk");
            let saves = ["--slot-save-path", folder.path().to_str().unwrap()];
            let both = [&saves[..], &["--cache-disk", disk.to_str().unwrap()]].concat();
            let start = |has_head, flags: &[&str]| if has_head { head.start(flags) } else { head.start_plain(flags) };
            let first = start(has_head_first, &both);
            first.ok("/completion", &head.earlier(3));
            first.slot_action(0, "save", "slot");
            assert!(first.terminate().success());
            let expected = head.start_plain(&[]).ok("/completion", &head.request(3));

            let from_file = start(!has_head_first, &saves);
            from_file.slot_action(0, "restore", "slot");
            for server in [from_file, start(!has_head_first, &both)] {
                let reply = server.ok("/completion", &head.request(3));
                assert_eq!((count(&reply, "prompt_n"), &reply["tokens"]), (6, &expected["tokens"]), "{}", head.name);
                assert_eq!(count(&reply, "draft_n") > 0, !has_head_first, "{}", head.name);
            }
        }
    }
}

#[test]
fn a_broken_head_falls_short() {
    for head in heads() {
        for fault in &head.record.faults {
            let server = head.start_on("cpu", &format!("{}-{fault}", head.name), &[]).unwrap();
            let share = head.share(|index| server.ok("/completion", &head.request(index)));
            println!("{}, {fault}: {share:.3}", head.name);
            assert!(share < LEAST_SHARE, "{}, {fault}: {share}", head.name);
        }
    }
}

#[test]
fn heads_draft_on_gpus_and_beside_a_split_target() {
    for head in heads() {
        let request = request(&head.record.prompts[0], 14);
        let expected = head.start(&[]).ok("/completion", &request);
        for (devices, flags) in [("cuda", &[][..]), ("wgpu", &[]), ("cuda", &["-ngl", "2"])] {
            let Some(server) = head.start_on(devices, head.name, flags) else { continue };
            let reply = server.ok("/completion", &request);
            assert_eq!(reply["tokens"], expected["tokens"], "{} on {devices}", head.name);
            assert!(steps(&reply) <= steps(&expected) + 1, "{} on {devices}: {}", head.name, reply["timings"]);
        }
    }
}

#[test]
fn a_files_own_head_is_on_by_default_and_passed_over_if_it_cannot_be_used() {
    let Some(head) = heads().into_iter().next() else { return };
    let kinds = |server: &Server| {
        server.ok("/completion", &head.request(0))["generation_settings"]["speculative.types"].clone()
    };
    let server = start_file_on("cpu", &head.path(head.name), &["-c", "512"]).unwrap();
    assert_eq!(kinds(&server), "ngram-simple,draft-mtp");
    assert!(server.log().contains("drafts: ngram-simple,draft-mtp, with "), "{}", server.log());

    let folder = tempfile::tempdir().unwrap();
    let damaged = folder.path().join("damaged.gguf");
    let mut bytes = std::fs::read(head.path(head.name)).unwrap();
    let at = bytes.windows(11).position(|window| window == b"nextn.enorm").unwrap();
    bytes[at + 6] = b'x';
    std::fs::write(&damaged, bytes).unwrap();
    let damaged = damaged.to_str().unwrap();
    let server = start_file_on("cpu", damaged, &["-c", "512"]).unwrap();
    assert_eq!(kinds(&server), "ngram-simple");
    assert!(server.log().contains("nextn.enorm.weight is missing"), "{}", server.log());
    let message = refusal(&mut segno(&["-m", damaged, "--device", "cpu", "--port", "0", "--spec-type", "draft-mtp"]));
    assert!(message.contains("nextn.enorm.weight is missing"), "{message}");
}

#[test]
fn a_head_for_another_model_or_of_another_kind_is_refused_by_name() {
    let Some(head) = heads().into_iter().next() else { return };
    let qwen = head.path("qwen35-mtp");
    let cases = [
        (&qwen, "gemma4-assistant", "draft-mtp", "it is for a gemma4 model, and this one is qwen35"),
        (&head.path("gemma4"), "qwen35-mtp", "draft-mtp", "it is for a qwen35 model, and this one is gemma4"),
        (&qwen, "eagle3", "draft-dflash", "it is a draft-eagle3 head"),
        (&qwen, "dflash", "draft-dflash2", "it is a draft-dflash head"),
        (&qwen, "gemma4", "draft-eagle3", "it has no draft head"),
    ];
    for (model, file, kind, words) in cases {
        let path = head.path(file);
        let flags = ["-m", model, "-md", &path, "--spec-type", kind, "--device", "cpu", "--port", "0"];
        let message = refusal(&mut segno(&flags));
        assert!(message.contains(&path) && message.contains(words), "{message}");
    }
    assert!(refusal(&mut segno(&["-m", &head.path("eagle3"), "--port", "0"])).contains("give it with -md"));
}
