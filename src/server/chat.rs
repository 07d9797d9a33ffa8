//! What the chat dialects share: content, tools, and the plan for a conversation.

use serde_json::{Map, Value, json};

use super::http::json::Field;
use super::images::Images;
use super::run::Plan;
use super::{Service, Settings};
use crate::error::{Result, ensure};
use crate::sample::{Budget, Compiled, Constraint, Progress, Start, Watch};
use crate::text::chat::{
    Conversation, Ending, Message, Parser, ReasoningFormat, Role, Shape, Tool, ToolCall, ToolChoice,
};
use crate::text::{Prompt, inserts};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;

/// What becomes of a part that the model cannot read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// The user has just sent it, and is told.
    Latest,
    /// The client cannot take it back and will send it again in every turn, so the model is told what it misses.
    Past,
}

/// The turn of each message or item: the latest is the user's last, unless anything but the system follows it.
pub fn turns<'a>(list: &Field<'a>) -> Result<impl Iterator<Item = (Field<'a>, Turn)> + use<'a>> {
    let is_spoken = |item: &Value| !matches!(item["role"].as_str(), Some("system" | "developer"));
    let items = list.value.as_array().map_or(&[][..], Vec::as_slice);
    let latest = items.iter().rposition(is_spoken).filter(|&index| items[index]["role"] == "user");
    Ok(list
        .items()?
        .enumerate()
        .map(move |(index, item)| (item, if Some(index) == latest { Turn::Latest } else { Turn::Past })))
}

pub fn role(message: &Field) -> Result<Role> {
    let field = message.get("role");
    Ok(match field.req()? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => return Err(field.unknown("system, developer, user, assistant or tool")),
    })
}

/// The role of a message. Only the assistant's may lack `content`.
pub fn sender(message: &Field) -> Result<Role> {
    let role = role(message)?;
    if role != Role::Assistant && message.value.get("content").is_none() {
        return Err(message.get("content").invalid("is required"));
    }
    Ok(role)
}

/// The texts of a string, or of an array of any dialect's parts.
pub fn texts(content: &Field, turn: Turn, images: &Images) -> Result<Vec<String>> {
    match content.value {
        Value::String(text) => Ok(vec![text.clone()]),
        Value::Array(_) | Value::Null => content.items()?.map(|item| part(&item, turn, images)).collect(),
        _ => Err(content.unknown("a string or an array of parts")),
    }
}

pub fn content(content: &Field, turn: Turn, images: &Images) -> Result<String> {
    Ok(join(&texts(content, turn, images)?))
}

/// A line break parts two texts. An image needs none.
pub fn join(texts: &[String]) -> String {
    let runs = texts.chunk_by(|a, b| !inserts::is_marker(a) && !inserts::is_marker(b));
    runs.map(|run| run.join("\n")).collect()
}

/// The text of one part of a message.
pub fn part(part: &Field, turn: Turn, images: &Images) -> Result<String> {
    if let Value::String(text) = part.value {
        return Ok(text.clone());
    }
    let kind = part.get("type");
    let source = part.get("source");
    match kind.req()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.get("text").req(),
        "refusal" => part.get("refusal").req(),
        "tool_reference" => Ok(format!("[tool: {}]", part.first(&["tool_name", "name"]).req::<&str>()?)),
        "search_result" => content(&part.get("content"), turn, images),
        "document" if source.value["type"] == "text" => source.get("data").req(),
        "document" if source.value["type"] == "content" => content(&source.get("content"), turn, images),
        "image" | "image_url" | "input_image" if images.are_supported() => images.add_part(part),
        "image" | "image_url" | "input_image" => media(part, "image", turn),
        "document" | "file" | "input_file" => media(part, "document", turn),
        "input_audio" => media(part, "audio", turn),
        "input_video" => media(part, "video", turn),
        other => Err(kind.invalid(format_args!("{other:.40} is not a kind of content"))),
    }
}

/// The text that stands for an image that is given by itself.
pub fn image(data: &Field, turn: Turn, images: &Images) -> Result<String> {
    if images.are_supported() { images.add_marked(data) } else { media(data, "image", turn) }
}

fn media(part: &Field, kind: &str, turn: Turn) -> Result<String> {
    match turn {
        Turn::Past => Ok(format!("[{kind} omitted: this model reads only text]")),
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

pub fn prompt(service: &Service, mut conversation: Conversation, settings: &Settings) -> Result<(Prompt, Shape)> {
    let own_system = conversation.messages.iter().take_while(|message| message.role == Role::System).count();
    let preamble = service.preamble.iter().filter(|message| own_system == 0 || message.role != Role::System);
    conversation.messages.splice(own_system..own_system, preamble.cloned());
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
    let (prompt, mut shape) = prompt(service, conversation, settings)?;
    let tokenizer = &service.tokenizer;
    let mut plan = Plan { prompts: vec![prompt.tokens], ..Plan::default() };
    let parses = service.features.parse_replies;
    shape.is_json =
        parses && matches!(settings.constraint, Some(Constraint::JsonSchema(_))) && settings.triggers.is_none();
    let parser = Parser::new(&shape, if parses { settings.reasoning_format } else { ReasoningFormat::Inline });
    plan.shown = shape.markers();
    plan.watch = Some(Watch::new(parser.clone(), &plan.shown));
    plan.parser = parses.then_some(parser);
    // A grammar that spells the tag describes the reasoning too.
    let is_whole = |source: &String| source.contains(shape.closing_tag()) && !shape.must_call();
    if matches!(&settings.constraint, Some(Constraint::Gbnf(source) | Constraint::Regex(source)) if is_whole(source)) {
        return Ok(Plan { constraint: settings.compiled(tokenizer)?, ..plan });
    }
    let is_single = shape.single_call() && !settings.sampling.ignore_eos;
    plan.constraint = match &settings.constraint {
        _ if shape.must_call() => Some(Progress::new(calls(service, &shape)?, Start::Immediate)),
        Some(_) if settings.triggers.is_some() => settings.compiled(tokenizer)?,
        Some(answer) => Some(Progress::new(answer_or_calls(service, &shape, answer)?, Start::Immediate)),
        None if shape.tools().is_empty() || !parses || tokenizer.end_of_generation().is_empty() => None,
        None => Some(Progress::new(calls(service, &shape)?, Start::OnCall { is_single })),
    };
    let is_off = settings.template_kwargs.get("enable_thinking").is_some_and(|value| value == false);
    plan.budget = if is_off { Some(0) } else { settings.reasoning_budget }.map(|tokens| {
        let message = if is_off { "" } else { &settings.reasoning_budget_message };
        let mut ending = tokenizer.encode(message, false, false);
        ending.extend(tokenizer.encode(&shape.end_of_reasoning(), false, true));
        Budget::new(tokens, ending)
    });
    Ok(plan)
}

/// The grammar of the tools' calls: of the whole reply if it must be one.
fn calls(service: &Service, shape: &Shape) -> Result<Compiled> {
    let compile = |tools: &[Tool]| {
        let whole = shape.must_call().then(|| shape.reply_grammar(tools)).flatten();
        Compiled::new(&Constraint::Reply(whole.unwrap_or_else(|| shape.call_grammar(tools)), None), &service.tokenizer)
    };
    Compiled::remembered(shape.fingerprint(), &service.tokenizer, || within_limits(shape.tools(), compile))
}

fn answer_or_calls(service: &Service, shape: &Shape, answer: &Constraint) -> Result<Compiled> {
    within_limits(shape.tools(), |tools| {
        let whole = shape.reply_grammar(tools).map(|grammar| Constraint::Reply(grammar, Some(answer.clone().into())));
        Compiled::new(whole.as_ref().unwrap_or(answer), &service.tokenizer)
    })
}

/// If the tools together are more than a grammar can hold, those with the largest schemas take any arguments.
fn within_limits(tools: &[Tool], compile: impl Fn(&[Tool]) -> Result<Compiled>) -> Result<Compiled> {
    let mut tools = tools.to_vec();
    tools.sort_by_cached_key(|tool| tool.parameters.to_string().len());
    let mut kept = tools.len();
    loop {
        match compile(&tools) {
            Err(error) if kept > 0 => tracing::debug!("a grammar with {kept} schemas of tools fails: {error}"),
            outcome => return outcome,
        }
        kept /= 2;
        for tool in &mut tools[kept..] {
            tool.parameters = json!({});
        }
    }
}
