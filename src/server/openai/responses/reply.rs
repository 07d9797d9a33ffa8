//! A response object, and the events that build it.

use std::mem::discriminant;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::Origins;
use crate::server::http::exchange::Exchange;
use crate::server::http::failure::{Envelope, Failure};
use crate::server::http::stream::{Frames, Render};
use crate::server::llama::report;
use crate::server::run::{Run, Step, Update, Usage};
use crate::server::{random_id, unix_time};
use crate::text::chat::ReplyPart;

pub struct Response {
    /// Without its output.
    object: Value,
    origins: Origins,
    /// The finished items.
    output: Vec<Value>,
    /// The id and text of the item that is being streamed.
    open: Vec<ReplyPart>,
    open_id: String,
    sequence: usize,
}

fn item_id(part: &ReplyPart) -> String {
    random_id(match part {
        ReplyPart::Reasoning(_) => "rs_",
        ReplyPart::Text(_) => "msg_",
        ReplyPart::Call(_) => "fc_",
    })
}

/// The name that an item's text has in events, and the member that holds it in the last of them.
fn text_event(item: &Value) -> (&'static str, &'static str) {
    match item["type"].as_str() {
        Some("reasoning") => ("reasoning_text", "text"),
        Some("message") => ("output_text", "text"),
        Some("custom_tool_call") => ("custom_tool_call_input", "input"),
        _ => ("function_call_arguments", "arguments"),
    }
}

impl Response {
    pub fn new(exchange: &Exchange, origins: Origins) -> Self {
        let body = exchange.body().value;
        let given =
            |key: &str, default: Value| Some(body[key].clone()).filter(|value| !value.is_null()).unwrap_or(default);
        let object = json!({
            "id": random_id("resp_"),
            "object": "response",
            "created_at": unix_time(SystemTime::now()),
            "model": exchange.service.card.name,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "parallel_tool_calls": given("parallel_tool_calls", true.into()),
            "tool_choice": given("tool_choice", "auto".into()),
            "tools": given("tools", json!([])),
            "store": false,
        });
        Self { object, origins, output: Vec::new(), open: Vec::new(), open_id: String::new(), sequence: 0 }
    }

    fn item(&self, id: &str, part: &ReplyPart, status: &str) -> Value {
        let mut item = match part {
            ReplyPart::Reasoning(text) => json!({
                "type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}],
                "encrypted_content": "",
            }),
            ReplyPart::Text(text) => json!({
                "type": "message", "role": "assistant",
                "content": [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}],
            }),
            ReplyPart::Call(call) => {
                let origin = &self.origins[&call.name];
                let mut item = match call.arguments.get("input") {
                    Some(Value::String(input)) if origin.is_custom => {
                        json!({"type": "custom_tool_call", "input": input})
                    }
                    _ if origin.is_custom => json!({"type": "custom_tool_call", "input": call.arguments_text()}),
                    _ => json!({"type": "function_call", "arguments": call.arguments_text()}),
                };
                report::merge(&mut item, json!({"call_id": call.id, "name": origin.name}));
                if let Some(namespace) = &origin.namespace {
                    item["namespace"] = namespace.as_str().into();
                }
                item
            }
        };
        report::merge(&mut item, json!({"id": id, "status": status}));
        item
    }

    fn send(&mut self, kind: &str, fields: Value, out: &mut Frames) {
        let mut event = json!({"type": format!("response.{kind}"), "sequence_number": self.sequence});
        report::merge(&mut event, fields);
        out.event(&event);
        self.sequence += 1;
    }

    /// Sends an event about the text of the open item.
    fn send_inner(&mut self, kind: &str, mut fields: Value, out: &mut Frames) {
        report::merge(
            &mut fields,
            json!({"item_id": self.open_id, "output_index": self.output.len(), "content_index": 0}),
        );
        if kind.starts_with("output_text") {
            fields["logprobs"] = json!([]);
        }
        self.send(kind, fields, out);
    }

    pub fn open(&mut self, out: &mut Frames) {
        self.send("created", json!({"response": self.object}), out);
        self.ping(out);
    }

    fn add(&mut self, part: ReplyPart, run: &Run, out: &mut Frames) {
        if self.open.first().is_some_and(|open| discriminant(open) != discriminant(&part)) {
            self.close("completed", out);
        }
        let is_new = self.open.is_empty();
        if is_new {
            self.open_id = item_id(&part);
        }
        let mut item = self.item(&self.open_id, &part, "in_progress");
        let (event, key) = text_event(&item);
        let is_call = matches!(part, ReplyPart::Call(_));
        let holder = if is_call { &mut item } else { &mut item["content"][0] };
        let mut delta = json!({"delta": std::mem::replace(&mut holder[key], "".into())});
        if is_new {
            let content = item.get_mut("content").map(|content| std::mem::replace(content, json!([])));
            self.send("output_item.added", json!({"output_index": self.output.len(), "item": item}), out);
            if let Some(content) = content {
                self.send_inner("content_part.added", json!({"part": content[0]}), out);
            }
        }
        report::add_telemetry(&mut delta, run, 0, Step::Token);
        self.send_inner(&format!("{event}.delta"), delta, out);
        part.append_to(&mut self.open);
        if is_call {
            self.close("completed", out);
        }
    }

    fn close(&mut self, status: &str, out: &mut Frames) {
        let Some(part) = self.open.pop() else { return };
        let item = self.item(&self.open_id, &part, status);
        let (event, key) = text_event(&item);
        match item.get("content") {
            Some(content) => {
                self.send_inner(&format!("{event}.done"), json!({key: content[0][key]}), out);
                self.send_inner("content_part.done", json!({"part": content[0]}), out);
            }
            None => self.send_inner(&format!("{event}.done"), json!({key: item[key], "name": item["name"]}), out),
        }
        self.send("output_item.done", json!({"output_index": self.output.len(), "item": item}), out);
        self.output.push(item);
    }

    fn finish(&mut self, run: &Run, out: &mut Frames) {
        let choice = &run.choices[0];
        let Usage { prompt, cached, generated } = run.usage();
        let status = if choice.is_cut() { "incomplete" } else { "completed" };
        self.close(status, out);
        let outcome = json!({
            "status": status,
            "completed_at": unix_time(SystemTime::now()),
            "incomplete_details": choice.is_cut().then(|| json!({"reason": "max_output_tokens"})),
            "output": self.output,
            "id_slot": choice.timings.slot,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
                "total_tokens": prompt + generated,
            },
        });
        report::merge(&mut self.object, outcome);
    }
}

impl Render for Response {
    fn whole(&mut self, run: &Run) -> Value {
        let unsent = &mut Frames::default();
        for part in run.choices[0].parts.iter() {
            self.add(part.clone(), run, unsent);
        }
        self.finish(run, unsent);
        self.object.take()
    }

    fn begin(&mut self, _: &Run, out: &mut Frames) {
        self.open(out);
    }

    fn update(&mut self, run: &Run, Update { step, parts, .. }: Update, out: &mut Frames) {
        let timings = &run.choices[0].timings;
        if step == Step::Started {
            self.object["id_slot"] = timings.slot.into();
        }
        if report::shows_progress(run, step) {
            let mut fields = json!({"response": self.object});
            report::add_telemetry(&mut fields, run, 0, step);
            self.send("in_progress", fields, out);
        }
        for part in parts {
            self.add(part, run, out);
        }
        if step == Step::Done {
            self.finish(run, out);
            // Also for a reply that is cut: the SDK's helper and llama-server's clients wait for this event alone.
            self.send("completed", json!({"response": self.object, "timings": report::timings(timings)}), out);
        }
    }

    /// A comment would not reset Codex's timer.
    fn ping(&mut self, out: &mut Frames) {
        self.send("in_progress", json!({"response": self.object}), out);
    }

    fn fail(&mut self, failure: &Failure, out: &mut Frames) {
        let error = failure.body(Envelope::Responses)["error"].take();
        report::merge(&mut self.object, json!({"status": "failed", "error": error, "output": self.output}));
        self.send("failed", json!({"response": self.object}), out);
    }
}
