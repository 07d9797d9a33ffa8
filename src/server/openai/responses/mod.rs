//! `/v1/responses`.

mod reply;
mod store;

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use self::reply::Response;
pub use self::store::ResponseStore;
use self::store::{Items, MAX_BYTES};
use super::token_count;
use crate::error::{ErrorKind, Result, ensure};
use crate::server::chat::{self, Turn};
use crate::server::http::exchange::{Exchange, Reply, event_response};
use crate::server::http::json::Field;
use crate::server::http::stream::{Frames, Render};
use crate::server::images::Images;
use crate::text::chat::{self as text, Conversation, Message, Role, Tool};

/// How the client knows a tool that the model sees as a plain function.
struct Origin {
    namespace: Option<String>,
    name: String,
    /// It takes free text, which the model gives as the argument `input`.
    is_custom: bool,
}

/// By the names that the model sees.
type Origins = HashMap<String, Origin>;

pub fn respond(exchange: &Exchange) -> Result<Reply> {
    let settings = exchange.settings()?;
    let input = input(exchange)?;
    let (conversation, origins) = conversation(exchange, &input)?;
    let stored = (exchange.body().get("store").opt()? != Some(false)).then_some(input);
    ensure!(settings.completions == 1, "n: must be 1 on this route");
    let is_streamed = settings.stream;
    let plan = chat::plan(&exchange.service, conversation, &settings);
    match plan.and_then(|plan| exchange.run(settings, plan, Response::new(exchange, origins, stored))) {
        // Codex compacts its history only when it reads this in the stream.
        Err(error) if is_streamed && matches!(error.kind(), ErrorKind::ContextExceeded { .. }) => {
            let mut response = Response::new(exchange, Origins::new(), None);
            let mut frames = Frames::default();
            response.open(&mut frames);
            response.fail(&error.into(), &mut frames);
            Ok(Reply::Raw(event_response("text/event-stream", http_body_util::Full::from(frames.0))))
        }
        reply => reply,
    }
}

pub fn count_tokens(exchange: &Exchange) -> Result<Reply> {
    let (conversation, _) = conversation(exchange, &input(exchange)?)?;
    chat::count_tokens(&exchange.service, conversation, &exchange.settings()?).map(token_count)
}

/// The items of the conversation so far: those of the previous response, and then the request's own with each
/// reference replaced by its item.
fn input(exchange: &Exchange) -> Result<Items> {
    const FORGOTTEN: &str =
        "is not among the recent responses that are kept in memory; send the history itself as input";
    let body = exchange.body();
    let store = &exchange.service.responses;
    ensure!(body.get("conversation").is_null(), "conversation: is not supported; use previous_response_id");
    let previous = body.get("previous_response_id");
    let earlier = previous.opt::<&str>()?.map(|id| store.history(id).ok_or_else(|| previous.invalid(FORGOTTEN)));
    let mut items = Items { earlier: earlier.transpose()?.unwrap_or_default(), own: Vec::new() };
    let input = body.get("input");
    let mut bytes = 0;
    match input.value {
        Value::String(text) => items.own.push(json!({"role": "user", "content": text}).to_string().into()),
        Value::Array(_) => {
            for item in input.items()? {
                let id = item.get("id");
                items.own.push(if is_reference(&item) {
                    store.item(id.req()?).ok_or_else(|| id.invalid(FORGOTTEN))?
                } else {
                    item.value.to_string().into()
                });
                bytes += items.own.last().map_or(0, |item| item.len());
                ensure!(
                    bytes <= MAX_BYTES,
                    "input: with the items that it refers to, it is larger than {} MiB",
                    MAX_BYTES >> 20
                );
            }
        }
        _ => return Err(input.invalid("is required, and must be a string or an array of items")),
    }
    Ok(items)
}

/// A reference may leave its type out.
fn is_reference(item: &Field) -> bool {
    let is_bare = item.get("type").is_null() && item.get("role").is_null() && !item.get("id").is_null();
    is_bare || item.value["type"] == "item_reference"
}

fn conversation(exchange: &Exchange, items: &Items) -> Result<(Conversation, Origins)> {
    let body = exchange.body();
    let instructions = Some(body.get("instructions").text()?).filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    let mut tools = Vec::new();
    let mut origins = Origins::new();
    add_tools(&body.get("tools"), None, &mut tools, &mut origins)?;
    let mut add = |item: &Field, when: Turn| match item.get("type").text()? {
        "additional_tools" => add_tools(&item.get("tools"), None, &mut tools, &mut origins),
        _ => add_item(item, when, &exchange.images, &mut messages),
    };
    for item in &items.earlier {
        add(&Field::root(&exchange.parse_stored(item)?), Turn::Past)?;
    }
    let input = body.get("input");
    if input.value.is_string() {
        add(&Field::root(&json!({"role": "user", "content": input.value})), Turn::Latest)?;
    } else {
        for ((item, when), resolved) in chat::turns(&input)?.zip(&items.own) {
            if is_reference(&item) {
                add(&Field::root(&exchange.parse_stored(resolved)?), when)?
            } else {
                add(&item, when)?
            }
        }
    }
    let conversation = Conversation {
        messages,
        tools,
        choice: chat::tool_choice(&body.get("tool_choice"))?,
        single_call: body.get("parallel_tool_calls").opt()? == Some(false),
        inserts: exchange.images.inserts(),
        ..Conversation::default()
    };
    Ok((conversation, origins))
}

/// The name under which the model sees a tool. `functions` is the namespace of those that have none.
fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace.filter(|namespace| !["", "functions"].contains(namespace)) {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

fn add_tools(list: &Field, namespace: Option<&str>, tools: &mut Vec<Tool>, origins: &mut Origins) -> Result<()> {
    for field in list.items()? {
        let kind: &str = field.get("type").req()?;
        match kind {
            "namespace" => add_tools(&field.get("tools"), Some(chat::name(&field.get("name"))?), tools, origins)?,
            "function" | "custom" => {
                let mut tool = chat::tool(&field)?;
                let is_custom = kind == "custom";
                if is_custom {
                    let description = match field.get("format").get("definition").text()? {
                        "" => "The tool's whole input, as plain text".into(),
                        grammar => format!("The tool's whole input, as plain text in this grammar:\n{grammar}"),
                    };
                    let input = json!({"type": "string", "description": description});
                    tool.parameters = json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
                }
                let flat = flat_name(namespace, &tool.name);
                let name = std::mem::replace(&mut tool.name, flat.clone());
                origins.insert(flat, Origin { namespace: namespace.map(String::from), name, is_custom });
                tools.push(tool);
            }
            // The rest, such as web_search, run on OpenAI's servers.
            _ => {}
        }
    }
    Ok(())
}

/// The assistant's turn that the next item of a reply belongs to.
fn turn(messages: &mut Vec<Message>) -> &mut Message {
    let open = messages.pop_if(|last| last.role == Role::Assistant);
    messages.push(open.unwrap_or_else(|| Message::new(Role::Assistant, "")));
    let last = messages.len() - 1;
    &mut messages[last]
}

fn extend(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n" }, more]);
}

fn add_item(item: &Field, when: Turn, images: &Images, messages: &mut Vec<Message>) -> Result<()> {
    let kind = item.get("type");
    let namespace =
        || Some(item.get("namespace")).filter(|field| !field.is_null()).as_ref().map(chat::name).transpose();
    let name = || Ok::<_, crate::Error>(flat_name(namespace()?, chat::name(&item.get("name"))?));
    match kind.text()? {
        "" | "message" => {
            let role = chat::sender(item)?;
            let content = chat::content(&item.get("content"), when, images)?;
            match role {
                Role::Assistant => extend(&mut turn(messages).content, &content),
                _ => messages.push(Message::new(role, content)),
            }
        }
        "reasoning" => {
            let mut reasoning = chat::content(&item.get("content"), Turn::Past, images)?;
            if reasoning.is_empty() {
                reasoning = chat::content(&item.get("summary"), Turn::Past, images)?;
            }
            if !reasoning.is_empty() {
                extend(&mut turn(messages).reasoning, &reasoning);
            }
        }
        "function_call" => {
            turn(messages).calls.push(chat::call(&item.get("call_id"), name()?, &item.get("arguments"))?)
        }
        "custom_tool_call" => {
            let arguments = Map::from_iter([("input".into(), item.get("input").text()?.into())]);
            turn(messages).calls.push(text::ToolCall { id: item.get("call_id").req()?, name: name()?, arguments });
        }
        "function_call_output" | "custom_tool_call_output" => {
            let result = Message::new(Role::Tool, chat::content(&item.get("output"), Turn::Past, images)?);
            messages.push(Message { call_id: item.get("call_id").req()?, ..result });
        }
        // The traces of hosted tools, in a history that began elsewhere.
        other if other.ends_with("_call") || other.ends_with("_output") || other == "compaction" => {}
        other => return Err(kind.invalid(format_args!("{other:.40} is not a kind of item"))),
    }
    Ok(())
}
