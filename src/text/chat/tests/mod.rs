//! Most tests run on every one of [`FAMILIES`], whose forms are derived from their templates as any model's is.

mod constraints;
mod histories;
mod replies;

use serde_json::json;

use super::*;
pub(super) use crate::fuzz::tool_calls::{FAMILIES, Family, parse, parse_as, shape, tool};
use crate::sample::{Compiled, Constraint, Params, Progress, Sampler, Start, Watch};
use crate::text::{TokenKind, Tokenizer};

/// Bytes, these control tokens, and a few tokens that reach over the edges of markup.
pub(super) fn vocabulary_with(controls: &[&str]) -> Arc<Tokenizer> {
    let bytes: Vec<_> = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
    let tokens = ["<unk>", "<s>", "</s>"].iter().chain(controls).map(|&text| (text, TokenKind::Control));
    let tokens = tokens.chain(bytes.iter().map(|text| (text.as_str(), TokenKind::Byte)));
    let tokens: Vec<_> = tokens.chain(["▁", ">\n", "=g", "=f"].map(|text| (text, TokenKind::Normal))).collect();
    Arc::new(Tokenizer::synthetic("llama", &tokens, &[], &["add_space_prefix=bool:false"]).unwrap())
}

pub(super) fn vocabulary() -> Arc<Tokenizer> {
    let controls = "[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] <|tool_call> <tool_call|> <|\"|> <|channel> <channel|> \
        <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|> <|eom|> <|im_end|> <|eot_id|> <turn|> \
        <|calls_start|> <|calls_end|> <|tool_call_start|> <|tool_call_end|> <|one|> <|with|> ｜M｜ <k> </k> <v> </v>";
    vocabulary_with(&controls.split(' ').collect::<Vec<_>>())
}

fn family(name: &str) -> &'static Family {
    FAMILIES.iter().find(|family| family.name == name).unwrap()
}

/// With the tool `f` declared.
fn auto(name: &str) -> Shape {
    shape(&family(name).format(&vocabulary()), vec![tool()], ToolChoice::Auto)
}

fn tool_with(parameters: Value) -> Tool {
    Tool { parameters, ..tool() }
}

/// A model that says what it is told to wherever its grammar lets it.
pub(super) struct Speaker {
    shape: Shape,
    grammar: Progress,
    tokenizer: Arc<Tokenizer>,
}

impl Speaker {
    pub fn new(shape: &Shape, tokenizer: &Arc<Tokenizer>) -> Self {
        let (grammar, start) = match shape.must_call {
            true => (shape.reply_grammar(&shape.tools).unwrap(), Start::Immediate),
            false => (shape.call_grammar(&shape.tools), Start::OnCall { is_single: shape.single_call }),
        };
        let compiled = Compiled::new(&Constraint::Reply(grammar.clone(), None), tokenizer);
        let compiled = compiled.unwrap_or_else(|error| panic!("{error}\n{}", grammar.lark));
        Self { shape: shape.clone(), grammar: Progress::new(compiled, start), tokenizer: tokenizer.clone() }
    }

    fn sampler(&self, seed: u32) -> Sampler {
        let watch = Watch::new(Parser::new(&self.shape, ReasoningFormat::Apart), &self.shape.markers());
        let sampler = Sampler::new(&Params { seed, ..Params::default() }, &self.tokenizer, Some(&self.grammar), &[]);
        sampler.unwrap().watched(Some(watch), None)
    }

    /// The part of the text that it is let to write, with `</s>` if it may also stop there.
    pub fn writes(&self, text: &str) -> String {
        let mut sampler = self.sampler(1);
        let mut may_write = |token: &Token| {
            let mut logits = vec![0.0; self.tokenizer.vocab_size()];
            logits[token.0 as usize] = 99.0;
            sampler.sample(&mut logits).unwrap().token == *token
        };
        let tokens: Vec<_> = self.tokenizer.encode(text, false, true).into_iter().take_while(&mut may_write).collect();
        let written = self.tokenizer.decode(&tokens, true);
        if written == text && may_write(&self.tokenizer.end_of_generation()[0]) { written + "</s>" } else { written }
    }

    pub fn may_write(&self, text: &str) -> bool {
        self.writes(text) == format!("{text}</s>")
    }
}

/// What a template writes for a turn with these arguments to `f`, each in a call.
fn written(format: &ChatFormat, calls: &[Value]) -> String {
    let call = |arguments: &Value| ToolCall {
        id: "abc234XYZ".into(),
        name: "f".into(),
        arguments: arguments.as_object().unwrap().clone(),
    };
    let turn = Message { calls: calls.iter().map(call).collect(), ..Message::new(Role::Assistant, "") };
    let messages = vec![Message::new(Role::User, "Hi"), turn];
    let conversation = Conversation { messages, ending: Ending::Nothing, ..Conversation::default() };
    let text = format.prepare(conversation, &Map::new()).unwrap().0.text;
    text.split_once("assistant: ").unwrap().1.trim_end_matches("</s>").trim_end_matches("<|call|>").into()
}

#[test]
fn what_a_template_writes_is_read_back_and_allowed() {
    let tokenizer = vocabulary();
    let edit =
        json!({"type": "object", "properties": {"old": {"type": "string"}, "count": {"type": ["integer", "null"]}}});
    let mut tool = tool();
    tool.parameters["properties"]["edits"] = json!({"type": "array", "items": {"$ref": "#/$defs/edit"}});
    tool.parameters["$defs"] = json!({"edit": edit});
    let first = json!({"v": [true, false], "s": "12", "edits": [{"count": null, "old": "a <b> ‹é"}], "n": -3});
    for family in &FAMILIES {
        let format = family.format(&tokenizer);
        assert_eq!(format.abilities.writes_calls, family.name != "taught", "{}", family.name);
        let calls = [first.clone(), json!({"s": ""})];
        let calls = &calls[..if format.markup.tags.has_channels { 1 } else { 2 }];
        let text = written(&format, calls);
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let shape = shape(&format, vec![tool.clone()], choice);
            assert_eq!(parse(&shape, &text), calls.iter().map(|call| json!({"f": call})).collect::<Value>(), "{text}");
            assert_eq!(Speaker::new(&shape, &tokenizer).writes(&text), format!("{text}</s>"));
        }
    }
}
