//! The public Rust API.

use segno::{ErrorKind, Model, Options, Reply, Sampling};
use serde_json::json;

use crate::support::{Server, fixture, segno};

fn open(name: &str) -> segno::Result<Model> {
    let mut options = Options::default();
    (options.device, options.context) = (Some("cpu".into()), Some(64));
    Model::open(fixture(name), &options)
}

#[test]
fn library_and_terminal_write_what_the_server_writes() {
    let (model, server, mut sampling) =
        (open("qwen3.gguf").unwrap(), Server::start("qwen3", &["-c", "64"]), Sampling::default());
    (sampling.seed, sampling.max_tokens) = (Some(3), Some(9));
    let pieces =
        |reply: Reply| reply.map(Result::unwrap).map(|piece| (piece.token, piece.text)).collect::<(Vec<_>, String)>();

    let expected =
        server.ok("/completion", &json!({"prompt": "Once", "seed": 3, "n_predict": 9, "return_tokens": true}));
    let found = pieces(model.complete("Once", &sampling).unwrap());
    assert_eq!(json!(found), json!([expected["tokens"], expected["content"]]));

    let request = json!({"messages": [{"role": "user", "content": "Hello"}], "seed": 3, "max_tokens": 9, "reasoning_format": "none"});
    let expected = server.ok("/v1/chat/completions", &request)["choices"][0]["message"]["content"].clone();
    assert_eq!(pieces(model.chat(&[("user", "Hello")], &sampling).unwrap()).1, expected);
    let flags =
        ["run", "-m", &fixture("qwen3.gguf"), "--device", "cpu", "-c", "64", "-s", "3", "-n", "9", "-p", "Hello"];
    assert_eq!(
        String::from_utf8(segno(&flags).output().unwrap().stdout).unwrap().strip_suffix('\n').unwrap(),
        expected
    );
}

#[test]
fn errors_have_kinds() {
    assert_eq!(open("absent.gguf").err().unwrap().kind(), ErrorKind::Invalid);
    let refusal = open("qwen3.gguf").unwrap().complete(&"word ".repeat(99), &Sampling::default()).err().unwrap();
    assert!(matches!(refusal.kind(), ErrorKind::ContextExceeded { context: 64, .. }));
}

#[test]
fn threads_may_share_a_model() {
    let model = open("qwen3.gguf").unwrap();
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.max_tokens) = (Some(0.0), Some(4));
    let count = || model.complete("Once", &sampling).unwrap().count();
    assert_eq!(
        std::thread::scope(|scope| [scope.spawn(count), scope.spawn(count)].map(|thread| thread.join().unwrap())),
        [4, 4]
    );
}

#[test]
fn a_system_message_reaches_a_template_that_has_no_place_for_one() {
    let run = |more: &[&str]| {
        let mut command =
            segno(&["run", "-m", &fixture("qwen3.gguf"), "--device", "cpu", "-c", "128", "-s", "3", "-n", "9"]);
        command
            .args(["--override-kv", "tokenizer.chat_template=str:gemma", "-p", "Hello"])
            .args(more)
            .output()
            .unwrap()
            .stdout
    };
    let plain = run(&[]);
    let instructed = run(&["--sys", "You are a pirate"]);
    assert!(!instructed.is_empty() && plain != instructed);
}

#[test]
fn library_embeds_and_ranks_as_transformers_does() {
    let case = |name: &str| {
        let record = crate::support::record(name);
        let values: Vec<f32> = serde_json::from_value(record["cases"][0]["values"].clone()).unwrap();
        (open(&format!("{name}.gguf")).unwrap(), record, values)
    };
    let (encoder, record, expected) = case("encoders/nomic-bert");
    let text = record["cases"][0]["text"].as_str().unwrap();
    let length = expected.iter().map(|x| x * x).sum::<f32>().sqrt();
    let found = &encoder.embed(&["a", text]).unwrap()[1];
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(&expected).all(|(found, expected)| (found - expected / length).abs() < 0.002));
    assert!(encoder.embed(&["a", ""]).unwrap_err().to_string().contains("texts[1]"));
    assert!(encoder.rerank("a", &["a"]).unwrap_err().to_string().contains("not a reranker"));

    let (reranker, record, expected) = case("encoders/modern-bert-rank");
    let found = reranker.rerank(record["query"].as_str().unwrap(), &[text]).unwrap();
    assert!((found[0] - expected[0]).abs() < 0.01, "{found:?} for {expected:?}");
}
