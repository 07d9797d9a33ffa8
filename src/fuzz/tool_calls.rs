//! The reply parser under any text, with the set-up that its tests share.

use serde_json::{Value, json};

use super::Target;
use crate::text::chat::*;

pub const TOOL_CALLS: Target = Target { name: "tool-calls", run, seeds };

const SAMPLES: [(Syntax, &str); 9] = [
    (Syntax::Hermes, r#"<think>a</think>b<tool_call>{"name": "f", "arguments": {"s": "\u00e9"}}</tool_call>"#),
    (Syntax::QwenXml, "<tool_call>\n<function=f>\n<parameter=v>\n[true]\n</parameter>\n</function>\n</tool_call>"),
    (Syntax::Llama3, r#"{"name": "f", "parameters": {"n": 1}}"#),
    (Syntax::MistralList, r#"[TOOL_CALLS][{"name": "f", "arguments": {"n": 1}, "id": "123456789"}]"#),
    (Syntax::MistralWithId, r#"[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{"n": 1}"#),
    (Syntax::Mistral, r#"a[TOOL_CALLS]f[ARGS]{"n": 1}"#),
    (Syntax::Gemma4, r#"<|channel>thought a<channel|><|tool_call>call:f{s:<|"|>b<|"|>,v:[true]}<tool_call|>"#),
    (
        Syntax::Harmony,
        r#"<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{"n": 1}"#,
    ),
    (Syntax::Generic, "```json\n{\"name\": \"f\", \"arguments\": {}}\n```"),
];

fn seeds() -> Vec<Vec<u8>> {
    SAMPLES.iter().zip(0..).map(|((_, text), index)| [&[index], text.as_bytes()].concat()).collect()
}

fn run(data: &[u8]) {
    let Some((&choice, text)) = data.split_first() else { return };
    parse(&shape(SAMPLES[usize::from(choice) % SAMPLES.len()].0), &String::from_utf8_lossy(text));
}

pub fn tool() -> Tool {
    let properties = json!({
        "n": {"type": "integer", "description": "A count"},
        "s": {"type": "string", "description": "A text"},
        "v": {"type": "array", "items": {"type": "boolean"}, "description": "Switches"},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["s"]});
    Tool { name: "f".into(), description: "Does things".into(), parameters }
}

pub fn shape(syntax: Syntax) -> Shape {
    let (open, close) = match syntax {
        Syntax::Harmony => ("<|channel|>analysis<|message|>", "<|end|>"),
        Syntax::Gemma4 => ("<|channel>thought", "<channel|>"),
        _ => ("<think>", "</think>"),
    };
    Shape::demanding_a_call(syntax, Tags { open, close }, tool())
}

/// The parts as JSON, after checking that they are the same however the text is cut.
pub fn parse(shape: &Shape, text: &str) -> Value {
    let mut random = fastrand::Rng::with_seed(1);
    let mut cut_up = |most: usize| {
        let mut parser = Parser::new(shape, ReasoningFormat::Apart);
        let mut parts = Vec::new();
        let mut rest = text;
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.ceil_char_boundary(random.usize(1..=most)));
            for part in parser.push(piece, false) {
                part.append_to(&mut parts);
            }
        }
        for part in parser.push("", true) {
            part.append_to(&mut parts);
        }
        let describe = |part| match part {
            ReplyPart::Reasoning(text) => json!({"reasoning": text}),
            ReplyPart::Text(text) => json!(text),
            ReplyPart::Call(call) => json!({call.name: call.arguments}),
        };
        parts.into_iter().map(describe).collect::<Value>()
    };
    let whole = cut_up(usize::MAX);
    for most in [1, 2, 3, 5, 8, 20] {
        assert_eq!(cut_up(most), whole, "{text:?} in pieces of up to {most}");
    }
    whole
}
