//! The grammar of a constrained reply: reasoning if any, then tool calls or an answer.

use std::fmt::Write;

use serde_json::{Value, json};

use super::{HARMONY_ANSWER, HARMONY_TURN, Section, Shape, Syntax, Tool, calls::types, cursor::GEMMA_QUOTE};
use crate::text::Tokenizer;

/// Lark, in which `@answer` stands for the caller's constraint and `@schemaN` for `schemas[N]`.
#[derive(Debug, Clone, PartialEq)]
pub struct Grammar {
    pub lark: String,
    pub schemas: Vec<Value>,
}

impl Shape {
    /// The reply is an answer or calls to `tools`, or only the latter if it must call. Empty if that needs no more than
    /// the answer's own constraint.
    pub fn grammar(&self, tools: &[Tool], tokenizer: &Tokenizer) -> Option<Grammar> {
        let mut writer = Writer { tokenizer, rules: String::new(), count: 0, schemas: Vec::new(), has_any: false };
        let harmony = self.syntax == Syntax::Harmony;
        let thinks = self.place == Section::Reasoning || self.place == Section::Start && self.may_think;
        let mut bodies = Vec::new();
        if !self.must_call {
            let header =
                if harmony && self.place != Section::Content { writer.literal(HARMONY_ANSWER) } else { "".into() };
            if !thinks && header.is_empty() && tools.is_empty() {
                return None;
            }
            bodies.push(header + " @answer");
        }
        if !tools.is_empty() {
            bodies.push(writer.calls(self.syntax, tools, self.single_call));
        }
        let mut reasoning = String::new();
        if thinks {
            let after = if harmony { writer.literal(HARMONY_TURN) } else { r"/\n{1,2}/?".into() };
            reasoning = format!("{} {after}", writer.until(self.tags.close));
            if self.place == Section::Start {
                reasoning = format!("({} {reasoning})?", writer.literal(self.tags.open));
            }
        }
        let lark = format!("start: {reasoning} ({})\nTEXT: /(.|\\n)*/\n{}", bodies.join(" | "), writer.rules);
        Some(Grammar { lark, schemas: writer.schemas })
    }
}

/// Its methods return Lark expressions.
struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    rules: String,
    count: usize,
    schemas: Vec<Value>,
    /// Whether the rules for any value have been written.
    has_any: bool,
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

/// A schema's properties in order, each with whether it is required.
fn properties(schema: &Value) -> Option<Vec<(&String, &Value, bool)>> {
    let required = |key: &str| schema["required"].as_array().is_some_and(|keys| keys.iter().any(|name| name == key));
    Some(schema["properties"].as_object()?.iter().map(|(key, value)| (key, value, required(key))).collect())
}

/// The strings that a schema lists, if it admits nothing else.
fn choices(schema: &Value) -> Option<Vec<&str>> {
    let listed = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    listed.map(Value::as_str).collect::<Option<Vec<_>>>().filter(|texts| !texts.is_empty())
}

impl Writer<'_> {
    fn rule(&mut self, options: &str, body: &str) -> String {
        self.count += 1;
        let _ = writeln!(self.rules, "r{}{options}: {body}", self.count);
        format!("r{}", self.count)
    }

    fn control(&self, spelling: &str) -> Option<String> {
        let token = self.tokenizer.special(spelling).filter(|&token| self.tokenizer.is_control(token))?;
        Some(format!("<[{}]>", token.0))
    }

    /// Text of the format's own, in which control tokens are meant.
    fn literal(&self, text: &str) -> String {
        let mut pieces = Vec::new();
        let mut done = 0;
        for (start, _) in text.match_indices(['<', '[']) {
            let end = text[start..].find(['>', ']']).map_or(start, |length| start + length + 1);
            if let Some(token) = self.control(&text[start..end]).filter(|_| start >= done) {
                pieces.extend((start > done).then(|| quote(&text[done..start])));
                pieces.push(token);
                done = end;
            }
        }
        pieces.extend((done < text.len()).then(|| quote(&text[done..])));
        pieces.join(" ")
    }

    /// Any text, and then `end`.
    fn until(&mut self, end: &str) -> String {
        match self.control(end) {
            Some(token) => format!("TEXT {token}"),
            None => self.rule("[lazy]", &format!("TEXT {}", quote(end))),
        }
    }

    /// JSON under a part of `root`, whose definitions it may refer to.
    fn json(&mut self, schema: &Value, root: &Value) -> String {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
        for key in ["$defs", "definitions"].into_iter().filter(|key| root.get(key).is_some()) {
            schema[key] = root[key].clone();
        }
        self.schemas.push(schema);
        format!("@schema{}", self.schemas.len() - 1)
    }

    fn calls(&mut self, syntax: Syntax, tools: &[Tool], single: bool) -> String {
        let alternatives: Vec<_> = tools.iter().map(|tool| self.named_call(syntax, tool)).collect();
        let named = self.rule("", &alternatives.join(" | "));
        let (open, close, between) = match syntax {
            Syntax::Hermes | Syntax::Generic => ("<tool_call>\n{\"name\": ", "}\n</tool_call>", Some("\n")),
            Syntax::QwenXml => ("<tool_call>\n<function=", "</function>\n</tool_call>", Some("\n")),
            Syntax::Llama3 => ("{\"name\": ", "}", None),
            Syntax::MistralList => ("{\"name\": ", "}", Some(", ")),
            Syntax::MistralWithId | Syntax::Mistral => ("[TOOL_CALLS]", "", Some("")),
            Syntax::Gemma4 => ("<|tool_call>call:", "<tool_call|>", Some("")),
            Syntax::Harmony => ("", "", None),
        };
        let call = self.rule("", &format!("{} {named} {}", self.literal(open), self.literal(close)));
        let calls = match between.filter(|_| !single) {
            Some(between) => format!("{call} ({} {call})*", self.literal(between)),
            None => call,
        };
        if syntax == Syntax::MistralList { format!("{} {calls} \"]\"", self.literal("[TOOL_CALLS][")) } else { calls }
    }

    /// The part of a call from the name to the arguments.
    fn named_call(&mut self, syntax: Syntax, Tool { name, parameters, .. }: &Tool) -> String {
        const ID: &str = "/[a-zA-Z0-9]{9}/";
        let mut object = || {
            let mut schema = parameters.clone();
            schema["type"] = "object".into();
            self.json(&schema, parameters)
        };
        let keyed = |key: &str| quote(&format!("{}, \"{key}\": ", quote(name)));
        match syntax {
            Syntax::Hermes | Syntax::Generic => format!("{} {}", keyed("arguments"), object()),
            Syntax::Llama3 => format!("{} {}", keyed("parameters"), object()),
            Syntax::MistralList => format!(r#"{} {} (", \"id\": \"" {ID} "\"")?"#, keyed("arguments"), object()),
            Syntax::MistralWithId | Syntax::Mistral => {
                let arguments = object();
                let id = if syntax == Syntax::Mistral { "".into() } else { self.literal("[CALL_ID]") + " " + ID };
                format!("{} {id} {} {arguments}", quote(name), self.literal("[ARGS]"))
            }
            Syntax::Harmony => {
                let arguments = object();
                let to = quote(&format!(" to=functions.{name}"));
                let [channel, constrain, message] =
                    ["<|channel|>commentary", "<|constrain|>", "<|message|>"].map(|text| self.literal(text));
                format!(r#"({to} {channel} | {channel} {to}) (" " ({constrain})? "json")? {message} {arguments}"#)
            }
            Syntax::QwenXml => format!("{} {}", quote(&format!("{name}>\n")), self.xml_arguments(parameters)),
            Syntax::Gemma4 => format!("{} {}", quote(name), self.gemma_object(parameters, parameters, 0)),
        }
    }

    fn xml_arguments(&mut self, schema: &Value) -> String {
        const END: &str = "\n</parameter>\n";
        let text = self.until(END);
        let Some(properties) = properties(schema) else {
            return format!(r#"(/<parameter=[^>\n]{{1,64}}>\n/ {text})*"#);
        };
        let argument = |(key, property, required): (&String, &Value, bool)| {
            let kinds = types(property, schema, 0);
            let value = match choices(property) {
                Some(texts) => texts.iter().map(|text| quote(&format!("{text}{END}"))).collect::<Vec<_>>().join(" | "),
                None if kinds.is_empty() || kinds.contains(&"string") => text.clone(),
                None => format!("{} {}", self.json(property, schema), quote(END)),
            };
            format!("({} ({value})){} ", quote(&format!("<parameter={key}>\n")), if required { "" } else { "?" })
        };
        properties.into_iter().map(argument).collect()
    }

    /// Gemma writes keys in sorted order.
    fn gemma_object(&mut self, schema: &Value, root: &Value, depth: usize) -> String {
        let Some(mut properties) = properties(schema) else { return self.gemma_any() + "_object" };
        properties.sort_by_key(|(key, ..)| key.to_lowercase());
        // What may follow a member, and what may follow the brace.
        let mut later = "\"}\"".to_owned();
        let mut first = "\"}\"".to_owned();
        for (key, property, required) in properties.into_iter().rev() {
            let value = self.gemma_value(property, root, depth + 1);
            let member = self.rule("", &format!("{} ({value}) {later}", quote(&format!("{key}:"))));
            let or = |skipped: &str| if required { String::new() } else { format!(" | {skipped}") };
            later = self.rule("", &format!("\",\" {member}{}", or(&later)));
            first = self.rule("", &format!("{member}{}", or(&first)));
        }
        format!("\"{{\" {first}")
    }

    fn gemma_value(&mut self, schema: &Value, root: &Value, depth: usize) -> String {
        let mark = self.literal(GEMMA_QUOTE);
        if let Some(texts) = choices(schema) {
            return format!("{mark} ({}) {mark}", texts.into_iter().map(quote).collect::<Vec<_>>().join(" | "));
        }
        let mut kinds = types(schema, root, 0);
        kinds.retain(|kind| ["string", "integer", "number", "boolean", "null", "array", "object"].contains(kind));
        kinds.sort_unstable();
        kinds.dedup();
        if kinds.is_empty() || depth > 8 {
            return self.gemma_any();
        }
        let of_kind = |kind: &str| match kind {
            "string" => format!("{mark} {}", self.until(GEMMA_QUOTE)),
            "integer" => "/-?(0|[1-9][0-9]{0,17})/".into(),
            "number" => self.gemma_any() + "_number",
            "boolean" => r#""true" | "false""#.into(),
            "null" => r#""null""#.into(),
            "array" => {
                let item = self.gemma_value(&schema["items"], root, depth + 1);
                let item = self.rule("", &item);
                format!(r#""[" ({item} ("," {item})*)? "]""#)
            }
            _ => self.gemma_object(schema, root, depth),
        };
        kinds.into_iter().map(of_kind).collect::<Vec<_>>().join(" | ")
    }

    fn gemma_any(&mut self) -> String {
        if !std::mem::replace(&mut self.has_any, true) {
            let string = format!("{} {}", self.literal(GEMMA_QUOTE), self.until(GEMMA_QUOTE));
            let _ = writeln!(
                self.rules,
                r#"any: {string} | any_number | "true" | "false" | "null" | "[" (any ("," any)*)? "]" | any_object
any_number: /-?(0|[1-9][0-9]{{0,17}})(\.[0-9]{{1,17}})?([eE][+-]?[0-9]{{1,2}})?/
any_object: "{{" (any_member ("," any_member)*)? "}}"
any_member: /[\w.$-]{{1,64}}:/ any"#
            );
        }
        "any".into()
    }
}
