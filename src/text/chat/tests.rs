use serde_json::json;

use super::*;
use crate::fuzz::tool_calls::shape;
pub(super) use crate::fuzz::tool_calls::{parse, tool};
use crate::sample::{Constraint, Params, Progress, Sampler};
use crate::text::TokenKind;

/// Bytes, and the markers of every family as control tokens.
pub(super) fn vocabulary() -> Arc<Tokenizer> {
    let controls = "<unk> <s> </s> [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] <|tool_call> <tool_call|> <|\"|> \
        <|channel> <channel|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|> <|im_end|> \
        <|eot_id|> <turn|>";
    let bytes: Vec<_> = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
    let tokens = controls.split(' ').map(|text| (text, TokenKind::Control));
    let tokens = tokens.chain(bytes.iter().map(|text| (text.as_str(), TokenKind::Byte)));
    let tokens: Vec<_> = tokens.chain([("▁", TokenKind::Normal)]).collect();
    Arc::new(Tokenizer::synthetic("llama", &tokens, &[], &["add_space_prefix=bool:false"]).unwrap())
}

/// Whether the grammar of a required call lets a model write this and stop.
pub(super) fn is_allowed(shape: &Shape, text: &str, tokenizer: &Arc<Tokenizer>) -> bool {
    let constraint = Constraint::Reply(shape.grammar(&shape.tools, tokenizer).unwrap(), None);
    let constraint = Progress::new(&constraint, tokenizer).unwrap();
    let mut sampler = Sampler::new(&Params::default(), tokenizer, Some(&constraint), &[]).unwrap();
    tokenizer.encode(text, false, true).into_iter().chain(tokenizer.eos()).all(|token| {
        let mut logits = vec![0.0; tokenizer.vocab_size()];
        logits[token.0 as usize] = 99.0;
        sampler.sample(&mut logits).unwrap().token == token
    })
}

/// Reasoning `Hm`, then a call of `f` with `n` 1 and `s` `é}`.
const CALLS: [(Syntax, &str); 9] = [
    (
        Syntax::Hermes,
        "<think>\nHm\n</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1, \"s\": \"é}\"}}\n</tool_call>",
    ),
    (
        Syntax::Generic,
        "<think>Hm</think><tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\":1,\"s\":\"é}\"}}\n</tool_call>",
    ),
    (
        Syntax::QwenXml,
        "<think>Hm</think><tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\né}\n</parameter>\n\
         </function>\n</tool_call>",
    ),
    (Syntax::Llama3, r#"<think>Hm</think>{"name": "f", "parameters": {"n": 1, "s": "é}"}}"#),
    (
        Syntax::MistralList,
        r#"<think>Hm</think>[TOOL_CALLS][{"name": "f", "arguments": {"n": 1, "s": "é}"}, "id": "abc123XYZ"}]"#,
    ),
    (Syntax::MistralWithId, r#"<think>Hm</think>[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"n": 1, "s": "é}"}"#),
    (Syntax::Mistral, r#"<think>Hm</think>[TOOL_CALLS]f[ARGS]{"n": 1, "s": "é}"}"#),
    (Syntax::Gemma4, "<|channel>thought\nHm<channel|><|tool_call>call:f{n:1,s:<|\"|>é}<|\"|>}<tool_call|>"),
    (
        Syntax::Harmony,
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.f \
         <|constrain|>json<|message|>{\"n\": 1, \"s\": \"é}\"}",
    ),
];

#[test]
fn each_syntax_is_parsed_however_it_streams() {
    for (syntax, text) in CALLS {
        assert_eq!(parse(&shape(syntax), text), json!([{"reasoning": "Hm"}, {"f": {"n": 1, "s": "é}"}}]), "{syntax:?}");
    }
}

#[test]
fn each_grammar_admits_a_call_and_nothing_else() {
    let tokenizer = vocabulary();
    for (syntax, text) in CALLS {
        let allows = |text: &str| is_allowed(&shape(syntax), text, &tokenizer);
        assert!(allows(text), "{syntax:?}");
        for wrong in [&text.replacen('1', "x", 2), &text.replace('f', "g"), &text[..text.find('é').unwrap()], "Hello"]
        {
            assert!(!allows(wrong), "{syntax:?} allows {wrong}");
        }
    }
}

#[test]
fn an_incomplete_call_or_one_to_an_undeclared_tool_is_no_call() {
    for (syntax, text) in CALLS {
        let others = Shape { tools: [Tool { name: "g".into(), ..tool() }].into(), ..shape(syntax) };
        for (shape, text) in [(&others, text), (&shape(syntax), &text[..text.find('}').unwrap()])] {
            let parts = parse(shape, text);
            assert!(parts.as_array().unwrap().len() == 2 && parts[1].as_str().unwrap().contains('é'), "{parts}");
        }
    }
}

#[test]
fn an_xml_argument_loses_one_newline_on_each_side_and_is_typed_by_the_schema() {
    for (key, raw, value) in [
        ("s", "\n  a\n\n", json!("  a\n")),
        ("s", "\n12\n", json!("12")),
        ("s", "\na</parameter>b\n", json!("a</parameter>b")),
        ("n", "\n12\n", json!(12)),
        ("v", "\n[True, false]\n", json!([true, false])),
    ] {
        let text = format!("<tool_call>\n<function=f>\n<parameter={key}>{raw}</parameter>\n</function>\n</tool_call>");
        assert_eq!(parse(&shape(Syntax::QwenXml), &text), json!([{"f": {key: value}}]));
    }
}

#[test]
fn a_call_quoted_in_reasoning_stays_text_unless_the_reply_ends_with_it() {
    let shape = shape(Syntax::Hermes);
    let call = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
    for quoted in ["<tool_call>", call] {
        let thought = format!("I could write {quoted} here.");
        assert_eq!(parse(&shape, &format!("<think>{thought}</think>No.")), json!([{"reasoning": thought}, "No."]));
    }
    assert_eq!(parse(&shape, &format!("<think>Hm\n{call}")), json!([{"reasoning": "Hm"}, {"f": {}}]));
}

#[test]
fn plain_answers_pass_unchanged() {
    for (syntax, _) in CALLS {
        for text in ["  a < b [c] <tool \n", r#"{"answer": {"name": "f"}}"#, r#"{"name": "f", "age": 3}"#] {
            assert_eq!(parse(&shape(syntax), text), json!([text]), "{syntax:?}");
        }
    }
    let answer = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes";
    assert_eq!(parse(&shape(Syntax::Harmony), answer), json!([{"reasoning": "Hm"}, "Yes"]));
}

#[test]
fn a_template_without_tools_is_taught_the_generic_form() {
    let format = ChatFormat::new(ChatTemplate::new("chatml", &vocabulary()).unwrap());
    let call = ToolCall { id: "1".into(), name: "f".into(), arguments: Map::from_iter([("s".into(), "a".into())]) };
    let messages = vec![
        Message::new(Role::User, "Hi"),
        Message { calls: vec![call], ..Message::new(Role::Assistant, "") },
        Message::new(Role::Tool, "Done"),
    ];
    let conversation = Conversation { messages, tools: vec![tool()], ..Conversation::default() };
    let (prompt, shape) = format.prepare(conversation, &Map::new()).unwrap();
    let turns: Vec<_> = prompt.text.split("<|im_end|>\n<|im_start|>").collect();
    assert!(turns[0].contains("Does things"));
    assert_eq!(parse(&shape, turns[2].strip_prefix("assistant\n").unwrap()), json!([{"f": {"s": "a"}}]));
    assert_eq!(turns[3], "user\n<tool_response>\nDone\n</tool_response>");
}
