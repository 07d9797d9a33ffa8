//! Anthropic's Messages API.

mod reply;

use serde_json::{Value, json};

use super::chat;
use super::images::Images;
use super::json::Field;
use super::routes::{Call, Reply};
use crate::error::{Result, ensure};
use crate::text::chat::{Conversation, Message, Role};

/// Claude Code's first system line. It differs between conversations, and would keep them from sharing any prefix.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub fn respond(call: &Call) -> Result<Reply> {
    let settings = call.settings()?;
    ensure!(settings.completions == 1, "n: must be 1 on this route");
    let plan = chat::plan(&call.service, conversation(call)?, &settings)?;
    call.run(settings, plan, reply::Blocks::new())
}

pub fn count_tokens(call: &Call) -> Result<Reply> {
    Ok(Reply::Json(json!({"input_tokens": chat::count_tokens(&call.service, conversation(call)?, &call.settings()?)?})))
}

fn conversation(call: &Call) -> Result<Conversation> {
    let body = call.body();
    let mut system = chat::texts(&body.get("system"), Role::System, &call.images)?;
    for text in system.iter_mut().filter(|text| text.starts_with(BILLING_HEADER)) {
        *text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).into();
    }
    system.retain(|text| !text.is_empty());
    let mut messages = Vec::from_iter((!system.is_empty()).then(|| Message::new(Role::System, system.join("\n"))));
    body.get("messages").req::<&[Value]>()?;
    for message in body.get("messages").items()? {
        add_message(&message, &call.images, &mut messages)?;
    }
    // Tools of any other type, such as web_search, run on Anthropic's servers.
    let is_clients = |tool: &Field| tool.value["type"].as_str().is_none_or(|kind| kind == "custom");
    let tools = body.get("tools").items()?.filter(is_clients).map(|tool| chat::tool(&tool)).collect::<Result<_>>()?;
    let choice = body.get("tool_choice");
    Ok(Conversation {
        ending: chat::default_ending(&call.service, &messages),
        messages,
        tools,
        choice: chat::tool_choice(&choice)?,
        single_call: choice.get("disable_parallel_tool_use").opt()?.unwrap_or(false),
        runs_of_a_role: true,
        inserts: call.images.inserts(),
        context: None,
    })
}

/// Tool results become messages of their own, ahead of the text that came with them.
fn add_message(field: &Field, images: &Images, messages: &mut Vec<Message>) -> Result<()> {
    let (role, content) = (chat::sender(field)?, field.get("content"));
    let (mut message, mut texts, mut thoughts) = (Message::new(role, ""), Vec::new(), Vec::new());
    let before = messages.len();
    if !content.value.is_array() {
        texts = chat::texts(&content, role, images)?;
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
                let result = Message::new(Role::Tool, chat::content(&block.get("content"), Role::Tool, images)?);
                messages.push(Message { call_id: block.get("tool_use_id").req()?, ..result });
            }
            // Only Anthropic's servers can read these, which come with a history that began there.
            "redacted_thinking" | "server_tool_use" => {}
            kind if kind.ends_with("_tool_result") => {}
            _ => texts.push(chat::part(&block, role, images)?),
        }
    }
    if messages.len() == before || !texts.is_empty() {
        messages.push(Message { content: chat::join(&texts), reasoning: thoughts.join("\n"), ..message });
    }
    Ok(())
}
