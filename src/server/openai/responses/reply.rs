//! A response object, and the events that build it.

use std::mem::discriminant;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::{Items, Origins};
use crate::server::http::exchange::Exchange;
use crate::server::http::failure::{Envelope, Failure};
use crate::server::http::stream::{Frames, Render};
use crate::server::llama::report;
use crate::server::run::{Run, Step, Update, Usage};
use crate::server::{random_id, unix_time};
use crate::text::chat::{Call, ReplyPart};

pub struct Response {
    /// Without its output.
    object: Value,
    origins: Origins,
    /// Its input, if it is to be stored.
    stored: Option<Items>,
    /// The finished items.
    output: Vec<Value>,
    /// The id and text of the item that is being streamed.
    open: Vec<ReplyPart>,
    open_id: String,
    /// How many bytes of the open item's text or arguments have been sent.
    sent: usize,
    sequence: usize,
}

fn item_id(part: &ReplyPart) -> String {
    random_id(match part {
        ReplyPart::Reasoning(_) => "rs_",
        ReplyPart::Text(_) => "msg_",
        ReplyPart::Call(_) | ReplyPart::Arguments { .. } => "fc_",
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

/// How the arguments of a custom tool start.
const CUSTOM_START: &str = r#"{"input":""#;

/// The text of a custom tool's input that follows the first `sent` bytes of its arguments, and how many are then sent.
/// The parser never ends a piece inside an escape.
fn custom_input(call: &Call, sent: usize) -> (String, usize) {
    let all = call.arguments.len();
    if !call.arguments.starts_with(CUSTOM_START) {
        return if call.is_whole { (call.arguments.clone(), all) } else { (String::new(), 0) };
    }
    let start = sent.max(CUSTOM_START.len());
    let quoted = format!("\"{}\"", &call.arguments[start..]);
    let mut strings = serde_json::Deserializer::from_str(&quoted).into_iter::<String>();
    let text = strings.next().and_then(Result::ok).unwrap_or_default();
    (text, start + strings.byte_offset().saturating_sub(2))
}

impl Response {
    pub fn new(exchange: &Exchange, origins: Origins, stored: Option<Items>) -> Self {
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
            "previous_response_id": body["previous_response_id"],
            "store": stored.is_some(),
        });
        Self {
            object,
            origins,
            stored,
            sent: 0,
            output: Vec::new(),
            open: Vec::new(),
            open_id: String::new(),
            sequence: 0,
        }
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
                let mut item = if origin.is_custom {
                    json!({"type": "custom_tool_call", "input": custom_input(call, 0).0})
                } else {
                    json!({"type": "function_call", "arguments": call.arguments})
                };
                report::merge(&mut item, json!({"call_id": call.id, "name": origin.name}));
                if let Some(namespace) = &origin.namespace {
                    item["namespace"] = namespace.as_str().into();
                }
                item
            }
            ReplyPart::Arguments { .. } => unreachable!("they are added to their call"),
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

    /// Starts an item of this part's kind.
    fn begin_item(&mut self, part: &ReplyPart, out: &mut Frames) {
        self.close("completed", out);
        self.open_id = item_id(part);
        self.sent = 0;
        let mut item = self.item(&self.open_id, part, "in_progress");
        let (_, key) = text_event(&item);
        let holder = if matches!(part, ReplyPart::Call(_)) { &mut item } else { &mut item["content"][0] };
        holder[key] = "".into();
        let content = item.get_mut("content").map(|content| std::mem::replace(content, json!([])));
        self.send("output_item.added", json!({"output_index": self.output.len(), "item": item}), out);
        if let Some(content) = content {
            self.send_inner("content_part.added", json!({"part": content[0]}), out);
        }
    }

    fn add(&mut self, part: ReplyPart, run: &Run, out: &mut Frames) {
        let is_more = matches!(part, ReplyPart::Arguments { .. });
        if !is_more && self.open.first().map(discriminant) != Some(discriminant(&part)) {
            self.begin_item(&part, out);
        }
        part.append_to(&mut self.open);
        let rest = |text: &str| (text[self.sent..].to_owned(), text.len());
        let (event, (delta, sent), is_whole) = match &self.open[..] {
            [ReplyPart::Reasoning(text)] => ("reasoning_text", rest(text), false),
            [ReplyPart::Text(text)] => ("output_text", rest(text), false),
            [ReplyPart::Call(call)] if self.origins[&call.name].is_custom => {
                ("custom_tool_call_input", custom_input(call, self.sent), call.is_whole)
            }
            [ReplyPart::Call(call)] => ("function_call_arguments", rest(&call.arguments), call.is_whole),
            _ => unreachable!("one item is open"),
        };
        self.sent = sent;
        if !delta.is_empty() {
            let mut delta = json!({"delta": delta});
            report::add_telemetry(&mut delta, run, 0, Step::Token);
            self.send_inner(&format!("{event}.delta"), delta, out);
        }
        if is_whole {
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
        let Usage { prompt, cached, generated, reasoning } = run.usage();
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
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + generated,
            },
        });
        report::merge(&mut self.object, outcome);
        if let Some(input) = self.stored.take() {
            let id = self.object["id"].as_str().unwrap_or_default();
            self.object["store"] = run.service.responses.insert(id, input, &self.output).into();
        }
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
