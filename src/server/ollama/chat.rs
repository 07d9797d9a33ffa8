//! `/api/chat` and `/api/generate`.

use std::collections::VecDeque;

use serde_json::Value;

use super::options;
use super::reply::{Form, Writer};
use crate::error::{Result, ensure};
use crate::server::catalog::Inquiry;
use crate::server::catalog::routes::not_found;
use crate::server::chat::{self, Turn};
use crate::server::http::exchange::{Exchange, Reply, Response, json_response};
use crate::server::http::failure::Failure;
use crate::server::http::json::Field;
use crate::server::images::Images;
use crate::server::llama::{infill, tokens};
use crate::server::run::Plan;
use crate::text::chat::{Conversation, Message, Role, ToolCall};

/// A request with nothing to answer only loads its model.
fn is_empty(body: &Field) -> bool {
    let is_blank = |value: &Value| value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty);
    ["messages", "prompt", "suffix", "images"].iter().all(|name| is_blank(&body.value[name]))
}

/// With a `keep_alive` of 0, such a request unloads it.
pub fn is_unloading(path: &str, body: &Field) -> bool {
    let is_last = options::keep_alive(body).is_ok_and(|time| time.is_some_and(|time| time.is_zero()));
    matches!(path, "/api/chat" | "/api/generate") && is_empty(body) && is_last
}

pub fn unload(inquiry: &Inquiry) -> Result<Response, Failure> {
    let name = inquiry.model_name()?;
    inquiry.catalog.registry.unload(&inquiry.catalog.find(&name).map_err(not_found)?);
    let form = if inquiry.path == "/api/chat" { Form::Chat } else { Form::Raw };
    Ok(json_response(&form.empty_reply(&name, "unload")))
}

/// The images stand before the text.
fn with_images(owner: &Field, text: String, turn: Turn, images: &Images) -> Result<String> {
    let marks = owner.get("images").items()?.map(|image| chat::image(&image, turn, images));
    Ok(chat::join(&marks.chain([Ok(text)]).collect::<Result<Vec<_>>>()?))
}

/// Calls need have no ids here. A result then answers the first open call to its tool.
fn messages(list: &Field, images: &Images) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    let mut open = VecDeque::<(String, String)>::new();
    for (field, turn) in chat::turns(list)? {
        let role = chat::role(&field)?;
        let mut calls: Vec<ToolCall> = Vec::new();
        for call in field.get("tool_calls").items()? {
            let function = call.get("function");
            let name = chat::name(&function.get("name"))?.into();
            let mut call = chat::call(&call.get("id"), name, &function.get("arguments"))?;
            if call.id.is_empty() {
                call.id = format!("call_{}_{}", messages.len(), calls.len());
            }
            calls.push(call);
        }
        if role == Role::Assistant {
            open = calls.iter().map(|call| (call.id.clone(), call.name.clone())).collect();
        }
        let name = field.first(&["tool_name", "name"]).opt::<String>()?.filter(|_| role == Role::Tool);
        let mut call_id = field.get("tool_call_id").text()?.to_owned();
        if role == Role::Tool {
            let by_id = open.iter().position(|(id, _)| *id == call_id);
            let index = by_id.or_else(|| open.iter().position(|(_, tool)| Some(tool) == name.as_ref()));
            call_id = open.remove(index.unwrap_or(0)).map_or(call_id, |(id, _)| id);
        }
        let content = with_images(&field, chat::content(&field.get("content"), turn, images)?, turn, images)?;
        messages.push(Message { role, content, reasoning: field.get("thinking").text()?.into(), calls, call_id, name });
    }
    Ok(messages)
}

pub fn chat(exchange: &Exchange) -> Result<Reply> {
    let body = exchange.body();
    if is_empty(&body) {
        return Ok(Reply::Json(Form::Chat.empty_reply(&exchange.model_name()?, "load")));
    }
    let settings = options::settings(exchange)?;
    body.get("messages").req::<&[Value]>()?;
    let messages = messages(&body.get("messages"), &exchange.images)?;
    let conversation = Conversation {
        ending: chat::default_ending(&exchange.service, &messages),
        messages,
        tools: body.get("tools").items()?.map(|tool| chat::tool(&tool.get("function"))).collect::<Result<_>>()?,
        choice: chat::tool_choice(&body.get("tool_choice"))?,
        inserts: exchange.images.inserts(),
        ..Conversation::default()
    };
    let plan = chat::plan(&exchange.service, conversation, &settings)?;
    exchange.run(settings, plan, Writer::new(exchange, Form::Chat)?)
}

pub fn generate(exchange: &Exchange) -> Result<Reply> {
    let body = exchange.body();
    if is_empty(&body) {
        return Ok(Reply::Json(Form::Raw.empty_reply(&exchange.model_name()?, "load")));
    }
    let service = &exchange.service;
    let tokenizer = &service.tokenizer;
    let settings = options::settings(exchange)?;
    let template = body.get("template").text()?.replace(' ', "");
    let is_bare = template == "{{.Prompt}}";
    ensure!(template.is_empty() || is_bare, "template: Go's templates are not run: fill it in, and send it with raw");
    let prompt = body.get("prompt").text()?;
    let suffix = body.get("suffix").text()?;
    if is_bare || body.get("raw").opt()? == Some(true) || !suffix.is_empty() {
        ensure!(body.get("images").items()?.count() == 0, "images: they need the template, so not raw or suffix");
        let prompts = if suffix.is_empty() {
            tokens::prompts(&body.get("prompt"), exchange)?
        } else {
            let encode = |text: &str| {
                tokenizer.refuse_huge(text, service.engines.context()).map(|()| tokenizer.encode(text, false, false))
            };
            vec![infill::between(service, &encode(prompt)?, &encode(suffix)?)?]
        };
        let plan = Plan::raw(service, prompts, &settings)?;
        return exchange.run(settings, plan, Writer::new(exchange, Form::Raw)?);
    }
    let system = Some(body.get("system").text()?).filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(system.map(|text| Message::new(Role::System, text)));
    messages.push(Message::new(Role::User, with_images(&body, prompt.into(), Turn::Latest, &exchange.images)?));
    let conversation = Conversation { messages, inserts: exchange.images.inserts(), ..Conversation::default() };
    let mut plan = chat::plan(service, conversation, &settings)?;
    let earlier = tokens::ids(&body.get("context"), tokenizer)?;
    if !earlier.is_empty() {
        let starts_with_bos = plan.prompts[0].first().copied() == tokenizer.bos();
        plan.prompts[0].splice(..usize::from(starts_with_bos), earlier);
    }
    exchange.run(settings, plan, Writer::new(exchange, Form::Generate)?)
}
