//! What the chat dialects share: content, tools, and the plan for a conversation.

use serde_json::{Map, Value, json};

use super::http::json::Field;
use super::images::Images;
use super::run::Plan;
use super::{Service, Settings};
use crate::error::{Result, ensure};
use crate::sample::{Budget, Constraint, Progress};
use crate::text::chat::{Conversation, Ending, Message, Parser, Role, Shape, Tool, ToolCall, ToolChoice};
use crate::text::{Prompt, inserts};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;
/// With more tools than this, one schema that cannot be compiled relaxes them all.
const MAX_TOOLS_TRIED_ALONE: usize = 64;

/// The role of a message. Only the assistant's may lack `content`.
pub fn sender(message: &Field) -> Result<Role> {
    let field = message.get("role");
    let role = match field.req()? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => return Err(field.unknown("system, developer, user, assistant or tool")),
    };
    if role != Role::Assistant && message.value.get("content").is_none() {
        return Err(message.get("content").invalid("is required"));
    }
    Ok(role)
}

/// The texts of a string, or of an array of any dialect's parts.
pub fn texts(content: &Field, role: Role, images: &Images) -> Result<Vec<String>> {
    match content.value {
        Value::String(text) => Ok(vec![text.clone()]),
        Value::Array(_) | Value::Null => content.items()?.map(|item| part(&item, role, images)).collect(),
        _ => Err(content.unknown("a string or an array of parts")),
    }
}

pub fn content(content: &Field, role: Role, images: &Images) -> Result<String> {
    Ok(join(&texts(content, role, images)?))
}

/// A line break parts two texts. An image needs none.
pub fn join(texts: &[String]) -> String {
    let runs = texts.chunk_by(|a, b| !inserts::is_marker(a) && !inserts::is_marker(b));
    runs.map(|run| run.join("\n")).collect()
}

/// The text of one part of a message.
pub fn part(part: &Field, role: Role, images: &Images) -> Result<String> {
    if let Value::String(text) = part.value {
        return Ok(text.clone());
    }
    let kind = part.get("type");
    let source = part.get("source");
    match kind.req()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.get("text").req(),
        "refusal" => part.get("refusal").req(),
        "tool_reference" => Ok(format!("[tool: {}]", part.first(&["tool_name", "name"]).req::<&str>()?)),
        "search_result" => content(&part.get("content"), role, images),
        "document" if source.value["type"] == "text" => source.get("data").req(),
        "document" if source.value["type"] == "content" => content(&source.get("content"), role, images),
        "image" | "image_url" | "input_image" if images.are_supported() => images.add_part(part),
        "image" | "image_url" | "input_image" => media(part, "image", role),
        "document" | "file" | "input_file" => media(part, "document", role),
        "input_audio" => media(part, "audio", role),
        "input_video" => media(part, "video", role),
        other => Err(kind.invalid(format_args!("{other:.40} is not a kind of content"))),
    }
}

/// An agent cannot take back what a tool returned, so there the model is told what it misses.
fn media(part: &Field, kind: &str, role: Role) -> Result<String> {
    match role {
        Role::Tool => Ok(format!("[{kind} omitted: this model reads only text]")),
        _ if kind == "image" => Err(part.invalid("image input is not supported: start the server with --mmproj")),
        _ => Err(part.invalid(format_args!("{kind} input is not supported by this model"))),
    }
}

/// The name of a tool or a namespace. It is copied for each tool or result that refers to it, so it must be short.
pub fn name<'a>(field: &Field<'a>) -> Result<&'a str> {
    let name = Some(field.req::<&str>()?).filter(|name| name.len() <= MAX_NAME_BYTES);
    name.ok_or_else(|| field.unknown(&format!("at most {MAX_NAME_BYTES} bytes")))
}

/// From an object with `name`, `description`, and a schema under `parameters` or `input_schema`.
pub fn tool(definition: &Field) -> Result<Tool> {
    let name = definition.get("name");
    let schema = definition.first(&["parameters", "input_schema"]).object()?;
    if self::name(&name)?.trim().is_empty() {
        return Err(name.invalid("is empty"));
    }
    Ok(Tool {
        name: name.text()?.trim().into(),
        description: definition.get("description").text()?.into(),
        parameters: if schema.is_null() { json!({"type": "object", "properties": {}}) } else { schema.value.clone() },
    })
}

/// A past call. Arguments that are no JSON object, as when another server cut them off, are kept as text.
pub fn call(id: &Field, name: String, arguments: &Field) -> Result<ToolCall> {
    let as_text = |value: &Value| Map::from_iter([("arguments".into(), value.clone())]);
    let arguments = match arguments.value {
        Value::Object(arguments) => arguments.clone(),
        Value::Null => Map::new(),
        Value::String(text) if text.trim().is_empty() => Map::new(),
        Value::String(text) => serde_json::from_str(text).unwrap_or_else(|_| as_text(arguments.value)),
        other => as_text(other),
    };
    Ok(ToolCall { id: id.text()?.into(), name, arguments })
}

/// `tool_choice` in any dialect.
pub fn tool_choice(field: &Field) -> Result<ToolChoice> {
    let kind = if field.value.is_object() { field.get("type") } else { field.clone() };
    Ok(match kind.text()? {
        "" | "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "required" | "any" => ToolChoice::Required,
        "function" | "tool" | "custom" if field.value["function"].is_null() => {
            ToolChoice::Named(field.get("name").req()?)
        }
        "function" => ToolChoice::Named(field.get("function").get("name").req()?),
        _ => return Err(kind.unknown("auto, none, required or a tool's name in an object")),
    })
}

/// Whether a conversation that ends with these messages has its last one continued.
pub fn default_ending(service: &Service, messages: &[Message]) -> Ending {
    let is_begun = messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
    if is_begun && service.features.prefill_assistant { Ending::Continue } else { Ending::NewTurn }
}

pub fn prompt(service: &Service, conversation: Conversation, settings: &Settings) -> Result<(Prompt, Shape)> {
    let Conversation { tools, choice, .. } = &conversation;
    ensure!(tools.len() <= MAX_TOOLS, "tools: at most {MAX_TOOLS} are allowed");
    match choice {
        ToolChoice::Required => ensure!(!tools.is_empty(), "tool_choice: a call is required, but there are no tools"),
        ToolChoice::Named(name) => {
            ensure!(tools.iter().any(|tool| tool.name == *name), "tool_choice: {name:.80} is not in tools")
        }
        ToolChoice::Auto | ToolChoice::None => {}
    }
    service.chat.prepare(conversation, &settings.template_kwargs)
}

pub fn count_tokens(service: &Service, conversation: Conversation, settings: &Settings) -> Result<usize> {
    Ok(prompt(service, conversation, settings)?.0.tokens.len())
}

pub fn plan(service: &Service, conversation: Conversation, settings: &Settings) -> Result<Plan> {
    let conversation = Conversation { context: Some(service.engines.context()), ..conversation };
    let (prompt, shape) = prompt(service, conversation, settings)?;
    let tokenizer = &service.tokenizer;
    let mut plan = Plan { prompts: vec![prompt.tokens], ..Plan::default() };
    plan.shown = shape.markers(tokenizer);
    plan.parser = service.features.parse_replies.then(|| Parser::new(&shape, settings.reasoning_format));
    // A grammar that spells the tag describes the reasoning too.
    let is_whole = |source: &String| source.contains(shape.tags.close) && !shape.must_call();
    if matches!(&settings.constraint, Some(Constraint::Gbnf(source) | Constraint::Regex(source)) if is_whole(source)) {
        return Ok(Plan { constraint: settings.compiled(tokenizer)?, ..plan });
    }
    if shape.must_call() || settings.constraint.is_some() {
        plan.constraint = constraint(service, &shape, settings)?;
    }
    let is_off = settings.template_kwargs.get("enable_thinking").is_some_and(|value| value == false);
    plan.budget = if is_off { Some(0) } else { settings.reasoning_budget }.map(|tokens| {
        let message = if is_off { "" } else { &settings.reasoning_budget_message };
        let mut ending = tokenizer.encode(message, false, false);
        ending.extend(tokenizer.encode(&shape.end_of_reasoning(), false, true));
        Budget::new(if shape.starts_in_reasoning() { "" } else { shape.tags.open }, shape.tags.close, tokens, ending)
    });
    Ok(plan)
}

/// A tool whose schema the grammar engine cannot express takes any arguments.
fn constraint(service: &Service, shape: &Shape, settings: &Settings) -> Result<Option<Progress>> {
    let answer = settings.constraint.clone().filter(|_| !shape.must_call());
    let compile = |tools: &[Tool]| {
        let whole = match shape.grammar(tools, &service.tokenizer) {
            Some(grammar) => Some(Constraint::Reply(grammar, answer.clone().map(Box::new))),
            None => answer.clone(),
        };
        whole.map(|whole| Progress::new(&whole, &service.tokenizer)).transpose()
    };
    let tools = shape.tools();
    let strict = compile(tools);
    if strict.is_ok() || tools.is_empty() {
        return strict;
    }
    let relaxed = |tool: &Tool| Tool { parameters: json!({}), ..tool.clone() };
    // If this fails too, the tools are not the cause.
    let loose = compile(&tools.iter().map(relaxed).collect::<Vec<_>>())?;
    if tools.len() > MAX_TOOLS_TRIED_ALONE {
        return Ok(loose);
    }
    let is_sound = |tool: &Tool| compile(std::slice::from_ref(tool)).is_ok();
    let some: Vec<_> = tools.iter().map(|tool| if is_sound(tool) { tool.clone() } else { relaxed(tool) }).collect();
    compile(&some).or(Ok(loose))
}
