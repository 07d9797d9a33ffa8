use serde_json::Value as Json;

use super::*;
use crate::{gguf::Writer, testing};

fn load(path: &std::path::Path) -> Tokenizer {
    Tokenizer::from_gguf(&Gguf::open(path).unwrap()).unwrap()
}

fn tiny() -> Tokenizer {
    load(&testing::fixture("llama.gguf"))
}

impl Tokenizer {
    /// A vocabulary of `(text, kind)`, with merges and any other keys as overrides.
    pub fn synthetic(
        model: &str,
        tokens: &[(&str, TokenKind)],
        merges: &[&str],
        overrides: &[&str],
    ) -> Result<Tokenizer> {
        let mut writer = Writer::new();
        writer.set("tokenizer.ggml.model", model);
        writer.set("tokenizer.ggml.tokens", tokens.iter().map(|token| token.0.to_owned()).collect::<Vec<_>>());
        writer.set("tokenizer.ggml.token_type", tokens.iter().map(|token| token.1 as i32).collect::<Vec<_>>());
        writer.set("tokenizer.ggml.merges", merges.iter().map(|&merge| merge.to_owned()).collect::<Vec<_>>());
        let file = writer.start(tempfile::NamedTempFile::new().unwrap())?.finish()?;
        let mut gguf = Gguf::open(file.path())?;
        overrides.iter().try_for_each(|setting| gguf.set_override(&format!("tokenizer.ggml.{setting}")))?;
        Tokenizer::from_gguf(&gguf)
    }
}

fn normal<'a>(texts: &[&'a str]) -> Vec<(&'a str, TokenKind)> {
    texts.iter().map(|&text| (text, TokenKind::Normal)).collect()
}

fn pieces(tokenizer: &Tokenizer, text: &str) -> String {
    let tokens = tokenizer.encode(text, true, true);
    tokens.iter().map(|&token| tokenizer.decode(&[token], true)).collect::<Vec<_>>().join("¦")
}

fn check_cases(tokenizer: &Tokenizer, file: &str, key: &str) {
    let json: Json = serde_json::from_slice(&std::fs::read(testing::fixture(file)).unwrap()).unwrap();
    let cases = json[key].as_array().unwrap();
    assert!(cases.len() >= 30);
    for case in cases {
        let text = case["text"].as_str().unwrap();
        assert_eq!(serde_json::to_value(tokenizer.encode(text, false, true)).unwrap(), case["ids"], "{text:?}");
    }
}

/// A quadratic tokenizer would take minutes on each of these.
fn check_long_runs(tokenizer: &Tokenizer) {
    let mut random = fastrand::Rng::with_seed(1);
    let letters: String = (0..150_000).map(|_| random.lowercase()).collect();
    for text in ["a", " ", "\n", " \n", "1", "A", "<", "你"].map(|unit| unit.repeat(150_000)).iter().chain([&letters])
    {
        assert!(tokenizer.decode(&tokenizer.encode(text, false, true), true) == *text, "{:?}", text.get(..6));
    }
}

#[test]
fn word_that_is_merged_in_parts_loses_nothing() {
    let tokenizer = tiny();
    let word = "the".repeat(200_000);
    let short = tokenizer.encode(&word[..6000], false, true);
    let long = tokenizer.encode(&word, false, true);
    assert!(tokenizer.decode(&long, true) == word && long.len().abs_diff(100 * short.len()) <= 6);
}

#[test]
fn huge_text_is_refused_only_if_it_does_not_fit() {
    // Special tokens make it sparse enough to be counted in pieces, which cut through some of them.
    let tokenizer = tiny();
    let count = 100_000;
    let text = "<|im_start|>".repeat(count);
    assert!(tokenizer.refuse_huge(&text, count + 1).is_ok());
    let refusal = tokenizer.refuse_huge(&text, 5000).unwrap_err().kind();
    let crate::ErrorKind::ContextExceeded { prompt_tokens, context: 5000 } = refusal else { panic!("{refusal:?}") };
    assert!(prompt_tokens.abs_diff(count) < count / 50, "{prompt_tokens}");
}

#[test]
fn sentencepiece_matches_its_reference() {
    check_cases(&tiny(), "tiny-tokenizer.json", "cases");
    check_long_runs(&tiny());
}

#[test]
fn byte_level_bpe_matches_its_reference() {
    let Some(path) = testing::smollm2("q8_0") else { return };
    let tokenizer = load(&path);
    check_cases(&tokenizer, "smollm2.json", "tokenizer_cases");
    check_long_runs(&tokenizer);
}

#[test]
fn control_tokens_are_read_and_shown_only_on_request() {
    let tokenizer = tiny();
    let bos = tokenizer.bos().unwrap();
    let end = tokenizer.special("<|im_end|>").unwrap();
    assert_eq!(tokenizer.encode("<|im_end|>", true, true), [bos, end]);
    let plain = tokenizer.encode("<|im_end|><s>", false, false);
    assert_eq!(tokenizer.decode(&plain, false), "<|im_end|><s>");
    assert_eq!(tokenizer.decode(&[bos, end, Token(u32::MAX)], false), "");
    assert!(tokenizer.is_end_of_generation(end) && !tokenizer.is_end_of_generation(bos));
    assert_eq!(tokenizer.fim().middle, Some(tokenizer.special("<|fim_middle|>").unwrap()));
}

#[test]
fn sentencepiece_puts_a_space_before_each_stretch_of_text() {
    let mut tokens = vec![("<unk>", TokenKind::Unknown), ("<s>", TokenKind::Control), ("</s>", TokenKind::Control)];
    tokens.extend(normal(&["▁", "a", "▁a"]));
    assert_eq!(pieces(&Tokenizer::synthetic("llama", &tokens, &[], &[]).unwrap(), "a</s>a?"), "<s>¦ a¦</s>¦ a¦<unk>");
}

#[test]
fn llama3_takes_a_known_word_whole_and_qwen2_merges_it() {
    let tokens = normal(&["a", "b", "c", "ab", "bc", "abc"]);
    let with = |pre| pieces(&Tokenizer::synthetic("gpt2", &tokens, &["b c", "a b"], &[pre]).unwrap(), "abc");
    assert_eq!(with("pre=str:llama-bpe"), "abc");
    assert_eq!(with("pre=str:qwen2"), "a¦bc");
}

#[test]
fn gemma4_merges_across_spaces_but_not_lines() {
    let mut tokens = normal(&["<bos>", "a", "▁", "▁a", "a▁a", "\n", "\n\n", "a\n", "</s>", "<|tool_response>"]);
    tokens.extend([("<0xC3>", TokenKind::Byte), ("<0xA9>", TokenKind::Byte)]);
    let tokenizer = Tokenizer::synthetic("gemma4", &tokens, &["a \n", "▁ a", "a ▁a"], &["bos_token_id=int:0"]).unwrap();
    assert_eq!(tokenizer.encode("a a\n\né", true, true), [0, 4, 6, 10, 11].map(Token));
    assert_eq!(tokenizer.end_of_generation(), [Token(9)]);
}

#[test]
fn harmony_frames_are_shown_and_do_not_end_the_reply() {
    let tokens = ["<|end|>", "<|return|>", "<|call|>", "<|channel|>"].map(|text| (text, TokenKind::Control));
    let tokenizer = Tokenizer::synthetic("gpt2", &tokens, &[], &["pre=str:gpt-4o"]).unwrap();
    assert_eq!(tokenizer.end_of_generation(), [Token(1), Token(2)]);
    assert_eq!(tokenizer.decode(&[0, 1, 2, 3].map(Token), false), "<|end|><|channel|>");
    assert!(tokenizer.is_control(Token(3)));
}

#[test]
fn unknown_rules_and_models_are_named() {
    let message = |model, pre| Tokenizer::synthetic(model, &normal(&["a"]), &[], &[pre]).err().unwrap().to_string();
    assert!(message("gpt2", "pre=str:next-year").contains("\"next-year\""));
    assert!(message("rwkv", "pre=str:default").contains("\"rwkv\""));
}
