//! `/v1/chat/completions`, and the routes that only render its prompt.

use serde_json::{Value, json};

use super::{add_summary, envelope, finish_reason, token_count, usage};
use crate::error::{Result, bail, ensure};
use crate::server::chat::Turn;
use crate::server::http::exchange::{Exchange, Reply};
use crate::server::http::json::Field;
use crate::server::http::stream::{Frames, Render};
use crate::server::images::Images;
use crate::server::llama::report;
use crate::server::run::{Run, Step, Update, text_of};
use crate::server::{chat, random_id};
use crate::text::chat::{Conversation, Ending, Message, ReplyPart, Role};

pub fn complete(exchange: &Exchange) -> Result<Reply> {
    let settings = exchange.settings()?;
    let include_usage = exchange.body().get("stream_options").object()?.get("include_usage").opt()?.unwrap_or(false);
    let plan = chat::plan(&exchange.service, conversation(exchange)?, &settings)?;
    exchange.run(settings, plan, Completion { id: random_id("chatcmpl-"), include_usage, calls_sent: Vec::new() })
}

pub fn apply_template(exchange: &Exchange) -> Result<Reply> {
    let (prompt, _) = chat::prompt(&exchange.service, conversation(exchange)?, &exchange.settings()?)?;
    // Whoever tokenises the text adds BOS again.
    let tokenizer = &exchange.service.tokenizer;
    let bos = tokenizer.decode(tokenizer.added_bos().as_slice(), true);
    Ok(Reply::Json(json!({"prompt": prompt.text.strip_prefix(&bos).unwrap_or(&prompt.text)})))
}

pub fn count_tokens(exchange: &Exchange) -> Result<Reply> {
    chat::count_tokens(&exchange.service, conversation(exchange)?, &exchange.settings()?).map(token_count)
}

fn message(field: &Field, turn: Turn, images: &Images) -> Result<Message> {
    let role = chat::sender(field)?;
    let call = |call: Field| {
        let function = call.get("function");
        chat::call(&call.get("id"), chat::name(&function.get("name"))?.into(), &function.get("arguments"))
    };
    Ok(Message {
        role,
        content: chat::content(&field.get("content"), turn, images)?,
        reasoning: field.first(&["reasoning_content", "reasoning"]).text()?.into(),
        calls: field.get("tool_calls").items()?.map(call).collect::<Result<_>>()?,
        call_id: field.get("tool_call_id").text()?.into(),
        name: field.get("name").opt()?,
    })
}

pub fn conversation(exchange: &Exchange) -> Result<Conversation> {
    let body = exchange.body();
    let fields = body.get("messages");
    fields.req::<&[Value]>()?;
    let mut messages: Vec<_> =
        chat::turns(&fields)?.map(|(field, turn)| message(&field, turn, &exchange.images)).collect::<Result<_>>()?;
    // llama-server's web app also says which part of the message to continue.
    let continues = !matches!(body.get("continue_final_message").value, Value::Null | Value::Bool(false));
    let ending = match (body.get("add_generation_prompt").opt()?, continues) {
        (Some(true), true) => bail!("add_generation_prompt and continue_final_message cannot both be true"),
        (_, true) => Ending::Continue,
        (Some(false), false) => Ending::Nothing,
        _ => chat::default_ending(&exchange.service, &messages),
    };
    if ending == Ending::Continue {
        let own = messages.iter().rev().take_while(|message| message.role == Role::Assistant).count();
        ensure!(own == 1, "messages: to be continued, they must end with exactly one assistant message");
        if let (Some(last), Some(field)) = (messages.last_mut(), fields.items()?.last()) {
            last.content = chat::texts(&field.get("content"), Turn::Past, &exchange.images)?.join("\n\n");
        }
    }
    let tool = |tool: Field| match tool.get("type") {
        kind if matches!(kind.text()?, "" | "function") => chat::tool(&tool.get("function")),
        kind => Err(kind.unknown("function")),
    };
    Ok(Conversation {
        messages,
        tools: body.get("tools").items()?.map(tool).collect::<Result<_>>()?,
        choice: chat::tool_choice(&body.get("tool_choice"))?,
        single_call: body.get("parallel_tool_calls").opt()? == Some(false),
        inserts: exchange.images.inserts(),
        context: None,
        ending,
    })
}

struct Completion {
    id: String,
    include_usage: bool,
    /// For each choice, once its role has been sent.
    calls_sent: Vec<Option<usize>>,
}

/// A message or a delta. A delta numbers its calls on from `next_call`.
fn describe(parts: &[ReplyPart], mut next_call: Option<&mut usize>) -> Value {
    let mut reasoning = String::new();
    let mut calls = Vec::new();
    for part in parts {
        match part {
            ReplyPart::Text(_) => {}
            ReplyPart::Reasoning(text) => reasoning += text,
            ReplyPart::Call(call) => {
                let function = json!({"name": call.name, "arguments": call.arguments});
                let mut call = json!({"id": call.id, "type": "function", "function": function});
                if let Some(next) = &mut next_call {
                    call["index"] = std::mem::replace(*next, **next + 1).into();
                }
                calls.push(call);
            }
            ReplyPart::Arguments { json, .. } => {
                calls.extend(
                    next_call.as_ref().map(|next| json!({"index": **next - 1, "function": {"arguments": json}})),
                );
            }
        }
    }
    let mut message = json!({});
    let text = text_of(parts);
    if next_call.is_none() {
        message["role"] = "assistant".into();
    }
    if next_call.is_none() || !text.is_empty() || parts.is_empty() {
        message["content"] = text.into();
    }
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

impl Render for Completion {
    fn whole(&mut self, run: &Run) -> Value {
        let choices = run.choices.iter().enumerate().map(|(index, done)| {
            let message = describe(&done.parts, None);
            let mut choice = json!({"finish_reason": finish_reason(done), "index": index, "message": message});
            if let Some(probabilities) = report::probabilities(run, &done.sampled) {
                choice["logprobs"]["content"] = probabilities;
            }
            choice
        });
        let mut reply = envelope(run, &self.id, "chat.completion", 0, choices.collect());
        reply["usage"] = usage(run);
        add_summary(&mut reply, run, 0);
        reply
    }

    fn update(&mut self, run: &Run, Update { index, step, parts }: Update, out: &mut Frames) {
        let choice = &run.choices[index];
        let chunk_of = |choices| envelope(run, &self.id, "chat.completion.chunk", index, choices);
        let chunk = |delta: Value, reason: Option<&str>| {
            chunk_of(json!([{"finish_reason": reason, "index": index, "delta": delta}]))
        };
        let is_progress = report::shows_progress(run, step);
        if matches!(step, Step::Started | Step::Progress) && !is_progress {
            return;
        }
        self.calls_sent.resize(run.choices.len(), None);
        let next_call = self.calls_sent[index].get_or_insert_with(|| {
            out.data(&chunk(json!({"role": "assistant", "content": null}), None));
            0
        });
        let sampled = choice.latest();
        let probabilities = report::probabilities(run, sampled).filter(|_| step == Step::Token);
        if is_progress || !parts.is_empty() || probabilities.is_some() {
            let mut chunk = chunk(describe(&parts, Some(next_call)), None);
            if let Some(probabilities) = probabilities {
                chunk["choices"][0]["logprobs"]["content"] = probabilities;
            }
            report::add_telemetry(&mut chunk, run, index, step);
            out.data(&chunk);
        }
        if step == Step::Done {
            let mut last = chunk(json!({}), finish_reason(choice));
            if self.include_usage && run.is_done() {
                out.data(&std::mem::replace(&mut last, chunk_of(json!([]))));
                last["usage"] = usage(run);
            }
            add_summary(&mut last, run, index);
            out.data(&last);
        }
        if run.is_done() {
            out.done();
        }
    }
}
