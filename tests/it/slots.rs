//! Slots, their files, and the disk tier across restarts.

use serde_json::{Value, json};

use crate::support::{Server, families_with_other_state, start_file_on, tokens, with};

fn start(model: &str, folder: &tempfile::TempDir) -> Server {
    Server::start(model, &["-c", "1024", "--slot-save-path", folder.path().to_str().unwrap()])
}

/// `cache_n`, and the continuation with its probabilities.
fn resume(server: &Server, prompt: &[u32], slot: usize) -> (Value, Value) {
    let request = json!({"prompt": prompt, "id_slot": slot, "n_predict": 4, "temperature": 0, "n_probs": 2});
    let reply = server.ok("/completion", &request);
    (reply["timings"]["cache_n"].clone(), reply["completion_probabilities"].clone())
}

#[test]
fn a_slot_restored_in_another_process_goes_on_as_the_live_one() {
    for model in ["llama", "gemma3", "mamba2", "qwen35"] {
        let folder = tempfile::tempdir().unwrap();
        let prompt = tokens(1, 150);
        let first = start(model, &folder);
        resume(&first, &prompt, 1);
        let saved = first.slot_action(1, "save", "état 1.bin");
        let size = std::fs::metadata(folder.path().join("état 1.bin")).unwrap().len();
        assert_eq!(json!([saved["n_saved"], saved["n_written"]]), json!([153, size]));
        let live = resume(&first, &prompt, 1);
        assert_eq!(live.0, 149, "{model}");

        let second = start(model, &folder);
        let restored = second.slot_action(3, "restore", "état 1.bin");
        assert_eq!(json!([restored["n_restored"], restored["n_read"], restored["id_slot"]]), json!([153, size, 3]));
        assert_eq!(resume(&second, &prompt, 3), live, "{model}");
        assert_eq!(second.slot_action(3, "erase", "")["n_erased"], 153);
        assert_eq!(resume(&second, &prompt, 3).0, 0, "{model}");
    }
}

#[test]
fn pooled_blocks_and_ngrams_are_restored_in_another_process_and_on_other_devices() {
    for model in families_with_other_state() {
        let folder = tempfile::tempdir().unwrap();
        let flags = ["-c", "1024", "--slot-save-path", folder.path().to_str().unwrap()];
        let prompt = tokens(1, 150);
        let first = start_file_on("cpu", &model, &flags).unwrap();
        resume(&first, &prompt, 1);
        first.slot_action(1, "save", "slot");
        let live = resume(&first, &prompt, 1);
        for devices in ["cpu", "cpu,cuda"] {
            let split: &[&str] = if devices == "cpu" { &[] } else { &["-ts", "1,3"] };
            let second = start_file_on(devices, &model, &[&flags, split].concat()).unwrap();
            second.slot_action(3, "restore", "slot");
            let (reused, reply) = resume(&second, &prompt, 3);
            assert_eq!(reused, 149, "{model} on {devices}");
            let best = |reply: &Value| reply[0]["top_logprobs"][0]["logprob"].as_f64().unwrap();
            let is_same = if devices == "cpu" { reply == live.1 } else { (best(&reply) - best(&live.1)).abs() < 0.1 };
            assert!(is_same, "{model} on {devices}: {reply} where {} is expected", live.1);
        }
    }
}

#[test]
fn bad_names_and_files_are_refused_and_the_slot_keeps_what_it_held() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = tokens(1, 40);
    start("qwen3", &folder).slot_action(0, "save", "other");
    let server = start("llama", &folder);
    assert_eq!(
        [&server.slot_action(1, "save", "empty")["n_saved"], &server.slot_action(2, "restore", "empty")["n_restored"]],
        [0, 0]
    );
    resume(&server, &prompt, 0);
    server.slot_action(0, "save", "good");
    let mut bytes = std::fs::read(folder.path().join("good")).unwrap();
    let middle = bytes.len() / 2;
    std::fs::write(folder.path().join("cut"), &bytes[..middle]).unwrap();
    bytes[middle] ^= 1;
    std::fs::write(folder.path().join("flipped"), bytes).unwrap();
    for name in ["", "../a", "a\\b", "a\nb", "\u{FEFF}a", " a", "a ", "a.", &"a".repeat(256)] {
        for action in ["save", "restore"] {
            server.refuses(&format!("/slots/0?action={action}"), &json!({"filename": name}), "Invalid filename");
        }
    }
    for (name, words) in [("none", "No such file"), ("cut", "cut"), ("flipped", "damaged"), ("other", "another model")]
    {
        server.refuses("/slots/0?action=restore", &json!({"filename": name}), words);
    }
    server.refuses("/slots/4?action=erase", &json!({}), "Invalid slot ID");
    server.refuses("/slots/0?action=copy", &json!({}), "Invalid action");
    assert_eq!(server.get("/slots").ok()[0]["n_prompt_tokens"], 43);
    assert_eq!(resume(&server, &prompt, 0).0, 39);
    assert_eq!(Server::start("llama", &[]).post("/slots/0?action=save", &json!({"filename": "a"})).status, 501);
}

#[test]
fn a_file_of_llama_server_is_restored_by_computing_its_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = tokens(1, 40);
    let words = [&[u32::from_le_bytes(*b"qsgg"), 2, 39], &prompt[..39], &[0; 8]].concat();
    std::fs::write(folder.path().join("a"), words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
        .unwrap();
    let server = start("qwen35", &folder);
    let restored = server.slot_action(0, "restore", "a");
    assert_eq!(json!([restored["n_restored"], restored["recomputed"]]), json!([39, true]));
    assert_eq!(resume(&server, &prompt, 0).0, 39);
}

#[test]
fn sigterm_leaves_the_cache_on_disk_for_the_next_start() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = tokens(1, 150);
    let start = || Server::start("qwen35", &["-c", "1024", "--cache-disk", folder.path().to_str().unwrap()]);
    let first = start();
    resume(&first, &prompt, 0);
    let live = resume(&first, &prompt, 0);
    assert!(first.terminate().success());
    assert_eq!(resume(&start(), &prompt, 0), live);
}

#[test]
fn simultaneous_groups_pinned_to_one_slot_all_finish() {
    let server = Server::start("qwen35", &["-c", "1024", "--metrics"]);
    let request = json!({"prompt": tokens(1, 50), "id_slot": 0, "n_cmpl": 3, "n_predict": 4, "ignore_eos": true});
    let run = || {
        let replies = server.ok("/completion", &with(&request, json!({"temperature": 2})));
        assert_eq!([0, 1, 2].map(|index| replies[index]["tokens_predicted"].clone()), [4; 3]);
        assert_eq!(replies[0]["id_slot"], 0);
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(run))));
    assert_eq!(server.metric("llamacpp:prompt_tokens_total"), 50.0 + 3.0);
    assert!(server.get("/slots").ok().as_array().unwrap().iter().all(|slot| slot["is_processing"] == false));
}

fn fill(server: &Server, slot: usize, seed: u64, count: usize) -> Value {
    server.ok("/completion", &json!({"prompt": tokens(seed, count), "id_slot": slot, "n_predict": 1}))["timings"]
        .clone()
}

#[test]
fn an_idle_slot_outlasts_what_no_slot_holds() {
    for (model, ram) in [("llama", "0"), ("llama", "1"), ("gemma3", "1"), ("qwen35", "1")] {
        let server = Server::start(model, &["-c", "1024", "-np", "2", "--cache-ram", ram]);
        fill(&server, 0, 1, 400);
        for seed in 2..10 {
            drop(fill(&server, 1, seed, 450));
        }
        let longer = json!({"prompt": ([tokens(1, 400), vec![300]].concat()), "id_slot": 0, "n_predict": 1});
        assert_eq!(server.ok("/completion", &longer)["timings"]["cache_n"], 400, "{model} with {ram} MiB");
    }
}

#[test]
fn a_slot_that_lost_its_state_is_still_saved_whole() {
    let folder = tempfile::tempdir().unwrap();
    for model in ["llama", "qwen35"] {
        let server = Server::start(
            model,
            &["-c", "1024", "--cache-ram", "0", "--slot-save-path", folder.path().to_str().unwrap()],
        );
        // Without a RAM tier the two cannot both be held.
        fill(&server, 0, 1, 900);
        fill(&server, 1, 2, 1000);
        assert_eq!(server.slot_action(0, "save", "slot")["n_saved"], 900);
        let other = start(model, &folder);
        other.slot_action(0, "restore", "slot");
        assert_eq!(fill(&other, 0, 1, 900)["cache_n"], 899, "{model}");
    }
}

#[test]
fn many_short_messages_take_about_the_room_of_one_long_one() {
    for model in ["qwen35", "mamba2"] {
        let folder = tempfile::tempdir().unwrap();
        let server = Server::start(model, &["-c", "8192", "--slot-save-path", folder.path().to_str().unwrap()]);
        let saved = |texts: Vec<String>| {
            let roles = ["user", "assistant"].into_iter().cycle();
            let messages: Vec<_> =
                roles.zip(texts).map(|(role, text)| json!({"role": role, "content": text})).collect();
            server.slot_action(0, "erase", "");
            server.ok("/v1/chat/completions", &json!({"messages": messages, "max_tokens": 2, "id_slot": 0}));
            let reply = server.slot_action(0, "save", "slot");
            ["n_saved", "n_written"].map(|field| reply[field].as_u64().unwrap())
        };
        let [tokens, many] = saved(vec!["the ".repeat(14); 81]);
        let [as_many, one] = saved(vec!["the ".repeat(tokens as usize - 20)]);
        assert!(tokens > 1500 && tokens.abs_diff(as_many) < 50, "{tokens} and {as_many} tokens");
        assert!(many < 3 * one, "{model}: {many} bytes against {one}");
    }
}
