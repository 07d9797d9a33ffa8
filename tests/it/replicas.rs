//! Several engines behind one port.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::{Server, fixture, ptxsim, segno, tokens, wait_until, with};

fn request(prompts: Value) -> Value {
    json!({"input_ids": prompts, "sampling_params": {"max_new_tokens": 1}})
}

/// The replica that serves a prompt, and the tokens that it reuses.
fn serve(server: &Server, prompt: &[u32]) -> (u64, u64) {
    let meta = &server.ok("/generate", &request(json!(prompt)))["meta_info"];
    (meta["dp_rank"].as_u64().unwrap(), meta["cached_tokens"].as_u64().unwrap())
}

/// 32 conversations with one header, of which a random one takes its next turn. Gives the prompt tokens computed, and
/// the busiest replica's share of the requests.
fn converse(flags: &[&str]) -> (f64, f64) {
    let server = Server::start("llama", &[flags, &["--metrics", "--cache-ram", "1"]].concat());
    let mut random = fastrand::Rng::with_seed(1);
    let mut chats = vec![tokens(0, 16); 32];
    let mut order: Vec<_> = (0..32 * 3).map(|turn| turn % 32).collect();
    random.shuffle(&mut order);
    let mut served = [0; 4];
    for &index in &order {
        let length = if chats[index].len() == 16 { 48 } else { 24 };
        chats[index].extend(tokens(random.u64(..), length));
        served[serve(&server, &chats[index]).0 as usize] += 1;
    }
    let share = f64::from(served.into_iter().max().unwrap()) / order.len() as f64;
    (server.metric("llamacpp:prompt_tokens_total"), share)
}

#[test]
fn four_replicas_compute_hardly_more_than_one_with_all_their_cache() {
    let (alone, _) = converse(&["-c", "8192"]);
    let (routed, share) = converse(&["-c", "2048", "--replicas", "4"]);
    let (blind, _) = converse(&["-c", "2048", "--replicas", "4", "--route", "round_robin"]);
    assert!(routed <= 1.05 * alone && share <= 0.4 && blind > 1.5 * alone, "{alone} {routed} {share} {blind}");
}

#[test]
fn a_prompt_follows_its_prefix_or_else_goes_to_the_emptiest_replica() {
    let server = Server::start("llama", &["--replicas", "3", "-c", "1024", "--metrics"]);
    let prompts = [tokens(1, 200), tokens(2, 50), tokens(3, 100)];
    assert_eq!(prompts.each_ref().map(|prompt| serve(&server, prompt)), [(0, 0), (1, 0), (2, 0)]);
    assert_eq!(serve(&server, &[&prompts[0][..31], &tokens(4, 69)].concat()), (0, 31));
    assert_eq!(serve(&server, &[&prompts[2][..29], &tokens(5, 71)].concat()), (1, 0));

    let batch = server.ok("/generate", &request(json!([prompts[2], prompts[0], prompts[1]])));
    assert_eq!([0, 1, 2].map(|index| batch[index]["meta_info"]["dp_rank"].clone()), [2; 3]);
    let slot = server.ok("/completion", &json!({"prompt": prompts[2], "n_predict": 0}))["id_slot"].as_u64().unwrap();
    assert_eq!(slot / 4, 2);
    let pinned = server.ok("/generate", &with(&request(json!(prompts[0])), json!({"id_slot": 7})));
    assert_eq!(json!([pinned["meta_info"]["dp_rank"], pinned["meta_info"]["id_slot"]]), json!([1, 7]));
    assert_eq!(server.ok("/slots/7?action=erase", &json!({}))["n_erased"], 200);
    assert_eq!(server.get("/slots").ok().as_array().unwrap().len(), 12);
    assert_eq!(server.metric("segno:replica_requests_total{replica=\"1\"}"), 3.0);
}

#[test]
fn a_match_that_a_recurrent_model_cannot_resume_from_does_not_count() {
    let server = Server::start("mamba2", &["--replicas", "2", "-c", "1024"]);
    let prompt = tokens(1, 100);
    assert_eq!(serve(&server, &prompt), (0, 0));
    assert_eq!(serve(&server, &[&prompt[..60], &tokens(2, 40)].concat()), (1, 0));
    assert_eq!(serve(&server, &[prompt, tokens(3, 40)].concat()), (0, 100));
}

#[test]
fn a_shared_prompt_stays_on_one_replica_until_that_is_far_busier() {
    let server = Server::start("llama", &["--replicas", "2", "-np", "2", "-c", "512", "--context-shift", "--metrics"]);
    let endless = json!({"prompt": tokens(1, 100), "ignore_eos": true});
    let given = || [0, 1].map(|index| server.metric(&format!("segno:replica_requests_total{{replica=\"{index}\"}}")));
    let mut open = Vec::new();
    for expected in [[1.0, 0.0], [2.0, 0.0], [3.0, 0.0], [3.0, 1.0]] {
        open.push(server.begin("/completion", &endless));
        wait_until("it is routed", || given().iter().sum::<f64>() == open.len() as f64);
        assert_eq!(given(), expected);
    }
}

#[test]
fn the_other_policies_hash_the_first_tokens_or_take_turns() {
    let start = |policy| Server::start("llama", &["--replicas", "3", "-c", "512", "--route", policy]);
    let hashed = start("prefix_hash");
    let again = start("prefix_hash");
    let turns = start("round_robin");
    let mut used = HashSet::new();
    for seed in 0..9 {
        let (replica, _) = serve(&hashed, &tokens(seed, 256));
        assert_eq!(serve(&again, &[tokens(seed, 256), tokens(99, 5)].concat()).0, replica);
        used.insert(replica);
        assert_eq!(serve(&turns, &[1, 2]).0, seed % 3);
    }
    assert!(used.len() > 1);
}

#[test]
fn each_replica_finds_its_own_disk_cache_again() {
    let folder = tempfile::tempdir().unwrap();
    let start =
        || Server::start("llama", &["--replicas", "2", "-c", "512", "--cache-disk", folder.path().to_str().unwrap()]);
    let first = start();
    assert_eq!([1, 2].map(|seed| serve(&first, &tokens(seed, 50))), [(0, 0), (1, 0)]);
    assert!(first.terminate().success());
    assert_eq!(serve(&start(), &tokens(2, 50)), (1, 49));
}

fn on_a_failing_gpu(flags: &[&str]) -> Server {
    let mut command = segno(&["-m", &fixture("llama.gguf"), "-c", "64", "-np", "1", "-t", "1", "--context-shift"]);
    command.args(flags).arg("--metrics").env("LD_LIBRARY_PATH", ptxsim()).env("PTXSIM_LOSE_AFTER", "2000");
    // Its kernels would count too, but only at a first start.
    Server::spawn(command.env("SEGNO_SELF_TEST", "off")).unwrap()
}

#[test]
fn a_lost_device_fails_its_request_and_then_health() {
    let server = on_a_failing_gpu(&["--device", "cuda"]);
    let reply = server.post("/completion", &json!({"prompt": "a", "ignore_eos": true}));
    assert!(reply.status == 500 && reply.text.contains("restart the server"), "{reply:?}");
    assert_eq!(server.get("/health").status, 503);
}

#[test]
fn a_replica_that_loses_its_device_leaves_the_rotation_and_its_queue_moves() {
    let server = on_a_failing_gpu(&["--device", "cuda,cpu", "--replicas", "2", "--route", "round_robin"]);
    // The GPU has one slot, so the batch that it gets in its next turn waits behind a request without end.
    let _doomed = server.begin("/completion", &json!({"prompt": "a", "ignore_eos": true, "id_slot": 0}));
    wait_until("the GPU is busy", || server.get("/slots").ok()[0]["is_processing"] == true);
    assert_eq!(serve(&server, &[1, 2]).0, 1);
    let moved = server.ok("/generate", &request(json!([[1, 3], [1, 4]])));
    assert_eq!([&moved[0]["meta_info"]["dp_rank"], &moved[1]["meta_info"]["dp_rank"]], [1, 1]);
    let series =
        |name: &str| [0, 1].map(|index| server.metric(&format!("segno:replica_{name}{{replica=\"{index}\"}}")));
    assert_eq!([series("up"), series("requests_total")], [[0.0, 1.0], [2.0, 2.0]]);
    assert_eq!([serve(&server, &[1, 5]).0, serve(&server, &[1, 6]).0], [1, 1]);
    assert_eq!(server.get("/health").status, 200);
}
