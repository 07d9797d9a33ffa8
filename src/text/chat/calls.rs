//! The ways in which models write a tool call.

use serde_json::{Map, Value};

use super::{
    Tool, ToolCall,
    cursor::{Cursor, GEMMA_QUOTE, Miss, Read},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    /// `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`, as Hermes, Qwen and Granite write it.
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`
    QwenXml,
    /// `{"name": "f", "parameters": {"a": 1}}`
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "123456789"}]`
    MistralList,
    /// `[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{"a": 1}`
    MistralWithId,
    /// `[TOOL_CALLS]f[ARGS]{"a": 1}`
    Mistral,
    /// `<|tool_call>call:f{a:1}<tool_call|>`
    Gemma4,
    /// `<|channel|>commentary to=functions.f<|message|>{"a": 1}`, as gpt-oss writes it.
    Harmony,
    /// Hermes's form, which the system prompt teaches. The tags may be missing.
    Generic,
}

impl Syntax {
    /// From what a template writes for a call to `probe` with an argument `key`.
    pub(super) fn of_probe(text: &str) -> Self {
        let text: String = text.split_whitespace().collect();
        let signs = [
            ("to=functions.probe<|channel|>", Self::Harmony),
            ("<|tool_call>call:probe{", Self::Gemma4),
            ("<tool_call><function=probe><parameter=key>", Self::QwenXml),
            ("[TOOL_CALLS]probe[CALL_ID]", Self::MistralWithId),
            ("[TOOL_CALLS]probe[ARGS]", Self::Mistral),
            ("[TOOL_CALLS][{", Self::MistralList),
            ("<tool_call>{\"name\":\"probe\"", Self::Hermes),
            ("<|end_header_id|>{\"name\":\"probe\",\"parameters\"", Self::Llama3),
        ];
        signs.into_iter().find(|(sign, _)| text.contains(sign)).map_or(Self::Generic, |(_, syntax)| syntax)
    }

    pub(super) fn is_mistral(self) -> bool {
        matches!(self, Self::MistralList | Self::MistralWithId | Self::Mistral)
    }

    /// What may start a call anywhere in the text.
    pub(super) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Generic => &["<tool_call>"],
            Self::QwenXml => &["<tool_call>", "<function="],
            Self::MistralList | Self::MistralWithId | Self::Mistral => &["[TOOL_CALLS]"],
            Self::Gemma4 => &["<|tool_call>"],
            Self::Llama3 | Self::Harmony => &[],
        }
    }

    /// Whether a reply that is just a JSON object may be a call.
    pub(super) fn allows_bare_json(self) -> bool {
        matches!(self, Self::Llama3 | Self::Generic)
    }

    /// The parts of a call that a vocabulary may have as control tokens.
    pub(super) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Generic | Self::QwenXml => &["<tool_call>", "</tool_call>"],
            Self::MistralList | Self::MistralWithId | Self::Mistral => &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
            Self::Gemma4 => &["<|tool_call>", "<tool_call|>", GEMMA_QUOTE],
            Self::Llama3 | Self::Harmony => &[],
        }
    }

    /// Reads one call to a tool in `tools`, or one list of them.
    pub(super) fn read(self, text: &mut Cursor, tools: &[Tool]) -> Read<Vec<ToolCall>> {
        let call = match self {
            Self::Hermes | Self::Generic if text.eat("<tool_call>")? => {
                let call = from_object(text.value()?, tools)?;
                text.close("</tool_call>")?;
                call
            }
            Self::Llama3 | Self::Generic => {
                // Any other JSON reply streams on at once.
                let mut ahead = *text;
                ahead.expect("{")?;
                if !ahead.eat("\"type\"")? {
                    ahead.expect("\"name\"")?;
                }
                let call = from_object(text.value()?, tools)?;
                text.eat(";")?;
                call
            }
            Self::QwenXml => xml(text, tools)?,
            Self::MistralList | Self::MistralWithId | Self::Mistral => {
                text.expect("[TOOL_CALLS]")?;
                if { *text }.eat("[")? {
                    let Value::Array(items) = text.value()? else { return Err(Miss::Wrong) };
                    return items.into_iter().map(|item| from_object(item, tools)).collect();
                }
                let (tool, end) = named(text, tools, &["[ARGS]", "[CALL_ID]"])?;
                let id = if end == "[CALL_ID]" { Some(text.until("[ARGS]")?) } else { None };
                call(tool, text.value()?, id)?
            }
            Self::Gemma4 => {
                text.expect("<|tool_call>")?;
                text.expect("call:")?;
                let before = text.rest.trim_start();
                let (tool, _) = named(text, tools, &["{"])?;
                text.rest = &before[tool.name.len()..];
                let call = call(tool, text.value()?, None)?;
                text.close("<tool_call|>")?;
                call
            }
            Self::Hermes | Self::Harmony => return Err(Miss::Wrong),
        };
        Ok(vec![call])
    }
}

/// Takes a tool's name and the one of `ends` that follows it.
fn named<'t>(text: &mut Cursor, tools: &'t [Tool], ends: &[&'static str]) -> Read<(&'t Tool, &'static str)> {
    let mut miss = Miss::Wrong;
    for (tool, &end) in tools.iter().flat_map(|tool| ends.iter().map(move |end| (tool, end))) {
        let mut ahead = *text;
        match ahead.expect(&tool.name).and_then(|()| ahead.expect(end)) {
            Ok(()) => {
                *text = ahead;
                return Ok((tool, end));
            }
            Err(Miss::Short) => miss = Miss::Short,
            Err(Miss::Wrong) => {}
        }
    }
    Err(miss)
}

/// The id is unique, which the model's own need not be, and ends with the model's own so that history repeats it.
pub(super) fn call(tool: &Tool, arguments: Value, own_id: Option<&str>) -> Read<ToolCall> {
    let arguments = match arguments {
        Value::Object(arguments) => arguments,
        Value::Null => Map::new(),
        Value::String(text) => serde_json::from_str(&text).map_err(|_| Miss::Wrong)?,
        _ => return Err(Miss::Wrong),
    };
    let mut id: String = "call_".chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect();
    if let Some(own) = own_id.filter(|id| is_mistral_id(id)) {
        id.extend(["_", own]);
    }
    Ok(ToolCall { id, name: tool.name.clone(), arguments })
}

fn from_object(object: Value, tools: &[Tool]) -> Read<ToolCall> {
    let tool = tools.iter().find(|tool| object["name"] == tool.name).ok_or(Miss::Wrong)?;
    let arguments = object.get("arguments").or(object.get("parameters"));
    if arguments.is_none() && object.as_object().is_some_and(|object| object.len() > 1) {
        return Err(Miss::Wrong);
    }
    call(tool, arguments.cloned().unwrap_or_default(), object["id"].as_str())
}

fn xml(text: &mut Cursor, tools: &[Tool]) -> Read<ToolCall> {
    let wrapped = text.eat("<tool_call>")?;
    text.expect("<function=")?;
    let (tool, _) = named(text, tools, &[">"])?;
    let mut arguments = Map::new();
    while !text.eat("</function>")? {
        text.expect("<parameter=")?;
        let key = text.until(">")?.trim();
        let start = text.rest;
        // A value may itself hold the closing tag, which then leads nowhere.
        loop {
            text.until("</parameter>")?;
            if { *text }.eat("<parameter=")? || { *text }.eat("</function>")? {
                break;
            }
        }
        let raw = &start[..start.len() - text.rest.len() - "</parameter>".len()];
        let raw = raw.strip_prefix('\n').unwrap_or(raw);
        let raw = raw.strip_suffix('\n').unwrap_or(raw);
        arguments.insert(key.into(), typed(raw, &types(&tool.parameters["properties"][key], &tool.parameters, 0)));
    }
    if wrapped {
        text.close("</tool_call>")?;
    } else {
        text.eat("</tool_call>")?;
    }
    call(tool, arguments.into(), None)
}

/// XML does not tell `1` from `"1"`, so the schema decides.
fn typed(raw: &str, types: &[&str]) -> Value {
    let mut text = Cursor { rest: raw, finished: true };
    let fits = |value: &Value| {
        let kind = type_of(value);
        let allowed = types.contains(&kind) || kind == "integer" && types.contains(&"number");
        !types.contains(&"string") || allowed && kind != "string"
    };
    let value = text.value().ok().filter(|value| text.rest.trim().is_empty() && fits(value));
    value.unwrap_or_else(|| raw.into())
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The types that a schema admits. Empty if it does not say.
pub(super) fn types<'a>(schema: &'a Value, root: &'a Value, depth: usize) -> Vec<&'a str> {
    let listed = |key: &str| schema[key].as_array().into_iter().flatten();
    let mut found: Vec<&str> = listed("type").chain([&schema["type"]]).filter_map(Value::as_str).collect();
    if found.is_empty() && depth < 3 {
        found.extend(listed("enum").chain(schema.get("const")).map(|value| -> &str { type_of(value) }));
        let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        let branches = listed("anyOf").chain(listed("oneOf")).chain(listed("allOf")).chain(target);
        found.extend(branches.take(16).flat_map(|branch| types(branch, root, depth + 1)));
    }
    found
}

pub(super) fn is_mistral_id(id: &str) -> bool {
    id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}
