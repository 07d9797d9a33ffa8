//! Anthropic's Messages API.

mod reply;

use serde_json::{Value, json};

use super::chat::{self, Turn};
use super::http::exchange::{Exchange, Reply};
use super::http::json::Field;
use super::images::Images;
use crate::error::{Result, ensure};
use crate::text::chat::{Conversation, Message, Role};

/// Claude Code's first system line. It differs between conversations, and would keep them from sharing any prefix.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub fn respond(exchange: &Exchange) -> Result<Reply> {
    let settings = exchange.settings()?;
    ensure!(settings.completions == 1, "n: must be 1 on this route");
    let plan = chat::plan(&exchange.service, conversation(exchange)?, &settings)?;
    exchange.run(settings, plan, reply::Blocks::new())
}

pub fn count_tokens(exchange: &Exchange) -> Result<Reply> {
    Ok(Reply::Json(
        json!({"input_tokens": chat::count_tokens(&exchange.service, conversation(exchange)?, &exchange.settings()?)?}),
    ))
}

fn conversation(exchange: &Exchange) -> Result<Conversation> {
    let body = exchange.body();
    let mut system = chat::texts(&body.get("system"), Turn::Past, &exchange.images)?;
    for text in system.iter_mut().filter(|text| text.starts_with(BILLING_HEADER)) {
        *text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).into();
    }
    system.retain(|text| !text.is_empty());
    let mut messages = Vec::from_iter((!system.is_empty()).then(|| Message::new(Role::System, system.join("\n"))));
    body.get("messages").req::<&[Value]>()?;
    for (message, turn) in chat::turns(&body.get("messages"))? {
        add_message(&message, turn, &exchange.images, &mut messages)?;
    }
    // Tools of any other type, such as web_search, run on Anthropic's servers.
    let is_clients = |tool: &Field| tool.value["type"].as_str().is_none_or(|kind| kind == "custom");
    let tools = body.get("tools").items()?.filter(is_clients).map(|tool| chat::tool(&tool)).collect::<Result<_>>()?;
    let choice = body.get("tool_choice");
    Ok(Conversation {
        ending: chat::default_ending(&exchange.service, &messages),
        messages,
        tools,
        choice: chat::tool_choice(&choice)?,
        single_call: choice.get("disable_parallel_tool_use").opt()?.unwrap_or(false),
        inserts: exchange.images.inserts(),
        context: None,
    })
}

/// Tool results become messages of their own, ahead of the text that came with them.
fn add_message(field: &Field, turn: Turn, images: &Images, messages: &mut Vec<Message>) -> Result<()> {
    let role = chat::sender(field)?;
    let content = field.get("content");
    let mut message = Message::new(role, "");
    let mut texts = Vec::new();
    let mut thoughts = Vec::new();
    let before = messages.len();
    if !content.value.is_array() {
        texts = chat::texts(&content, turn, images)?;
    }
    for block in content.items().into_iter().flatten() {
        match block.get("type").text()? {
            "thinking" => thoughts.push(block.get("thinking").text()?),
            "tool_use" => message.calls.push(chat::call(
                &block.get("id"),
                chat::name(&block.get("name"))?.into(),
                &block.get("input"),
            )?),
            "tool_result" => {
                let result = Message::new(Role::Tool, chat::content(&block.get("content"), Turn::Past, images)?);
                messages.push(Message { call_id: block.get("tool_use_id").req()?, ..result });
            }
            // Only Anthropic's servers can read these, which come with a history that began there.
            "redacted_thinking" | "server_tool_use" => {}
            kind if kind.ends_with("_tool_result") => {}
            _ => texts.push(chat::part(&block, turn, images)?),
        }
    }
    if messages.len() == before || !texts.is_empty() {
        messages.push(Message { content: chat::join(&texts), reasoning: thoughts.join("\n"), ..message });
    }
    Ok(())
}
