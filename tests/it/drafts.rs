//! Speculative decoding, from a draft model and from the context.

use serde_json::{Value, json};

use crate::support::{Server, fixture, record, refusal, script, segno, start_on, tokens, with};

const KINDS: [&str; 4] = ["qwen3", "gemma3", "mamba", "qwen35"];

/// Low enough that a model's own greedy draft is often right, and high enough that it is often wrong.
fn request() -> Value {
    json!({"prompt": tokens(1, 55), "n_predict": 24, "temperature": 0.5, "seed": 7, "return_tokens": true, "ignore_eos": true})
}

fn counts(reply: &Value) -> [u64; 3] {
    ["prompt_n", "draft_n", "draft_n_accepted"].map(|name| reply["timings"][name].as_u64().unwrap_or(0))
}

/// All that drafts must leave as it is.
fn output(reply: &Value) -> Value {
    let one =
        |reply: &Value| json!(["tokens", "content", "stop_type", "completion_probabilities"].map(|key| &reply[key]));
    reply.as_array().map_or_else(|| one(reply), |replies| replies.iter().map(one).collect())
}

fn next_turn(reply: &Value) -> Value {
    let generated: Vec<u32> = serde_json::from_value(reply["tokens"].clone()).unwrap();
    with(&request(), json!({"prompt": ([tokens(1, 55), generated, tokens(2, 5)].concat())}))
}

#[test]
fn reference_backend_gives_the_same_bits_with_and_without_drafts() {
    for model in KINDS {
        let start = |flags: &[&str]| start_on("reference", model, &[flags, &["-c", "512"]].concat()).unwrap();
        let (plain, drafted) = (
            start(&["--spec-type", "none"]),
            start(&["-md", &fixture(&format!("{model}.gguf")), "--spec-draft-n-max", "4", "--metrics"]),
        );
        let first = plain.ok("/completion", &request());
        let stop = first["content"].as_str().unwrap().chars().skip(30).take(3).collect::<String>();
        let variants = [
            json!({"n_probs": 3}),
            json!({"temperature": 0}),
            json!({"stop": [stop]}),
            json!({"n_cmpl": 3, "n_predict": 10, "repeat_penalty": 1.3}),
            json!({"grammar": "root ::= [a-z ]{30}", "ignore_eos": false}),
        ];
        let requests = variants.map(|variant| with(&request(), variant));
        let expected = requests.each_ref().map(|request| output(&plain.ok("/completion", request)));
        // At once, so that they share steps.
        let found = std::thread::scope(|scope| {
            let drafted = &*drafted;
            requests
                .each_ref()
                .map(|request| scope.spawn(move || output(&drafted.ok("/completion", request))))
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!(found, expected, "{model}");
        let [drafts, accepted] =
            ["draft", "accepted"].map(|kind| drafted.metric(&format!("llamacpp:spec_decode_num_{kind}_tokens_total")));
        assert!(0.0 < accepted && accepted < drafts, "{model}: {accepted} of {drafts}");
    }
}

#[test]
fn reference_backend_samples_the_same_with_drafts_from_the_context() {
    // With only two tokens to choose from, the context keeps repeating itself by chance.
    let request = with(
        &request(),
        json!({"n_predict": 80, "n_probs": 2, "temperature": 50, "samplers": ["temperature"], "logit_bias": [[300, 3000], [301, 3000]]}),
    );
    for model in KINDS {
        let run = |kind| {
            start_on("reference", model, &["-c", "512", "--spec-type", kind, "--spec-draft-n-max", "4"])
                .unwrap()
                .ok("/completion", &request)
        };
        let plain = run("none");
        let drafted = run("ngram-simple");
        assert_eq!(output(&drafted), output(&plain), "{model}");
        assert_eq!(drafted["generation_settings"]["speculative.types"], "ngram-simple");
        assert!(matches!(counts(&drafted), [_, all, accepted] if 0 < accepted && accepted < all), "{model}");
    }
}

#[test]
fn any_kind_of_model_drafts_for_any_other_and_the_reply_stays_cached() {
    for model in KINDS {
        let expected = Server::start(model, &["-c", "512"]).ok("/completion", &request());
        for draft in KINDS {
            let server = Server::start(model, &["-c", "512", "-md", &fixture(&format!("{draft}.gguf"))]);
            let reply = server.ok("/completion", &request());
            assert_eq!(reply["tokens"], expected["tokens"], "{model} with {draft}");
            assert!(counts(&reply)[1] > 0);
            // Whichever token a reply ends on, accepted drafts before it are in the cache.
            for length in 5..10 {
                let request = with(
                    &request(),
                    json!({"n_predict": length, "seed": length, "ignore_eos": false, "grammar": "root ::= [a-z ]{4,12}"}),
                );
                let reply = server.ok("/completion", &request);
                assert!(counts(&server.ok("/completion", &with(&next_turn(&reply), json!({"n_predict": 1}))))[0] <= 6);
            }
        }
    }
}

#[test]
fn gpu_backends_roll_a_rejected_draft_back() {
    for model in ["gemma3", "mamba", "qwen35"] {
        let reference = start_on("reference", model, &["-c", "512"]).unwrap();
        let tolerance = record(model)["tolerance"].as_f64().unwrap();
        for device in ["cuda", "wgpu"] {
            let Some(server) = start_on(
                device,
                model,
                &["-c", "512", "--spec-draft-n-max", "3", "-md", &fixture(&format!("{model}.gguf"))],
            ) else {
                continue;
            };
            let request = with(&request(), json!({"n_predict": 14, "n_probs": 1}));
            let reply = server.ok("/completion", &request);
            let plain = start_on(device, model, &["-c", "512", "--spec-type", "none"]).unwrap();
            let plain = plain.ok("/completion", &request);
            assert_eq!(reply["completion_probabilities"], plain["completion_probabilities"], "{model} on {device}");
            let [_, drafted, accepted] = counts(&reply);
            assert!(0 < accepted && accepted < drafted, "{model} on {device}: {accepted} of {drafted}");
            // Rounding may turn a draw, so the reference follows this reply and not its own.
            let mut prompt = json!(tokens(1, 55));
            for step in reply["completion_probabilities"].as_array().unwrap() {
                let forced = json!({"prompt": prompt, "n_predict": 1, "n_probs": 1, "logit_bias": [[step["id"], 100]]});
                let expected = &reference.ok("/completion", &forced)["completion_probabilities"][0];
                let error = expected["logprob"].as_f64().unwrap() - step["logprob"].as_f64().unwrap();
                assert!(
                    expected["id"] == step["id"] && error.abs() <= tolerance,
                    "{model} on {device}: {step} for {expected}"
                );
                prompt.as_array_mut().unwrap().push(step["id"].clone());
            }
        }
    }
}

#[test]
fn context_drafts_what_it_repeats_at_a_growing_length() {
    for model in ["llama", "qwen35"] {
        let server = Server::start(
            model,
            &["-c", "1024", "--spec-type", "ngram-simple", "--spec-draft-n-max", "32", "--metrics"],
        );
        // Characters that the vocabulary lacks have only one spelling, in bytes.
        let passage: String = (0..60).map(|index| char::from_u32(0x4E00 + 67 * index).unwrap()).collect();
        let reply = server.ok(
            "/completion",
            &json!({"prompt": passage.clone() + "\n", "grammar": script(&passage), "temperature": 0}),
        );
        assert_eq!(reply["content"], passage);
        assert!(counts(&reply)[2] > 150, "{}", reply["timings"]);
        assert!(server.metric("llamacpp:spec_decode_num_drafts_total") < 20.0);
    }
}

#[test]
fn draft_limits_are_kept() {
    let drafted = |flags: &[&str]| {
        let server = Server::start(
            "qwen3",
            &[&["-c", "80", "--metrics", "--spec-type", "draft-simple", "-md", &fixture("qwen3.gguf")], flags].concat(),
        );
        let reply = server.ok("/completion", &with(&request(), json!({"temperature": 0, "n_predict": 100})));
        assert_eq!(reply["tokens_predicted"], 25);
        (counts(&reply)[1], server.metric("llamacpp:spec_decode_num_drafts_total") as u64)
    };
    assert_eq!(drafted(&["--spec-draft-n-max", "2"]), (16, 8));
    assert_eq!(drafted(&["--spec-draft-n-min", "7", "--spec-draft-n-max", "7"]), (21, 3));
    assert_eq!(drafted(&["--spec-draft-p-min", "1.1"]), (0, 0));
    let off = Server::start("qwen3", &["-c", "80", "--spec-type", "none", "-md", &fixture("qwen3.gguf")]);
    assert_eq!(counts(&off.ok("/completion", &request()))[1], 0);
}

#[test]
fn restored_slot_drafts_as_the_live_one_and_another_draft_costs_only_its_own_state() {
    for model in KINDS {
        let folder = tempfile::tempdir().unwrap();
        let own = fixture(&format!("{model}.gguf"));
        let start = |flags: &[&str]| {
            let length = ["--spec-draft-n-min", "3", "--spec-draft-n-max", "3"];
            Server::start(
                model,
                &[&["-c", "512", "--slot-save-path", folder.path().to_str().unwrap()], &length[..], flags].concat(),
            )
        };
        let live = start(&["-md", &own]);
        let next = next_turn(&live.ok("/completion", &with(&request(), json!({"id_slot": 0}))));
        let saved = live.slot_action(0, "save", "slot")["n_written"].as_u64().unwrap();
        let expected = live.ok("/completion", &next);
        assert!(matches!(counts(&expected), [6, _, (1..)]));

        let restored = |flags: &[&str]| {
            let server = start(flags);
            server.slot_action(2, "restore", "slot");
            (server.slot_action(2, "save", "again")["n_written"].as_u64().unwrap(), server.ok("/completion", &next))
        };
        let (size, reply) = restored(&["-md", &own]);
        assert_eq!((size, counts(&reply), output(&reply)), (saved, counts(&expected), output(&expected)), "{model}");
        for flags in [
            &["-md", &fixture("llama.gguf")][..],
            &["-md", &own, "-ctkd", "q8_0"],
            &["-md", &own, "-ctvd", "q8_0"],
            &[],
        ] {
            let (size, reply) = restored(flags);
            assert!(size < saved * 2 / 3, "{model} {flags:?} kept the draft's state");
            assert_eq!((counts(&reply)[0], &reply["tokens"]), (6, &expected["tokens"]), "{model} {flags:?}");
        }
    }
}

#[test]
fn draft_with_another_vocabulary_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut bytes = std::fs::read(fixture("qwen3.gguf")).unwrap();
    let word = "\u{2581}the".as_bytes();
    let at = bytes.windows(word.len()).position(|window| window == word).unwrap();
    bytes[at + 3] = b'Q';
    let draft = folder.path().join("draft.gguf");
    std::fs::write(&draft, bytes).unwrap();
    let message = refusal(&mut segno(&[
        "-m",
        &fixture("llama.gguf"),
        "--device",
        "cpu",
        "--port",
        "0",
        "-md",
        draft.to_str().unwrap(),
    ]));
    assert!(message.contains("draft model") && message.contains("vocabulary differs"), "{message}");
}

#[test]
fn synthetic_rates_decide_what_is_accepted() {
    let run = |draft: &str, rate: &str| {
        let flags = ["-md", &fixture(draft), "--spec-draft-n-max", "1", "--spec-synth-rates", rate, "-c", "512"];
        let server = Server::start("qwen3", &flags);
        assert!(server.log().contains("only for benchmarks"));
        server.ok("/completion", &with(&request(), json!({"n_predict": 300})))
    };
    // A model agrees with its own drafts, and hardly ever with another's.
    let never = run("qwen3.gguf", "0");
    let half = run("mamba.gguf", "0.5");
    assert!(matches!(counts(&never), [_, 290..300, 0]), "{never}");
    let [_, drafted, accepted] = counts(&half);
    // Four standard deviations of 200 fair draws.
    assert!(drafted > 150 && accepted.abs_diff(drafted / 2) <= 28, "{accepted} of {drafted}");
}
