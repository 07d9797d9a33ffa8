//! Replies in Ollama's form: one JSON object, or one on each line.

use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use super::{nanoseconds, timestamp};
use crate::error::Result;
use crate::sample::Sampled;
use crate::server::http::exchange::Exchange;
use crate::server::http::failure::{Envelope, Failure};
use crate::server::http::stream::{Frames, Render};
use crate::server::llama::report;
use crate::server::run::{Choice, Run, Step, Update, text_of};
use crate::text::chat::ReplyPart;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Chat,
    Generate,
    /// The same without `context`.
    Raw,
}

impl Form {
    fn piece(self, model: &str, parts: &[ReplyPart], calls: Vec<Value>) -> Value {
        let mut piece = json!({"model": model, "created_at": timestamp(SystemTime::now())});
        let holder = if self == Self::Chat {
            piece["message"] = json!({"role": "assistant", "content": text_of(parts)});
            &mut piece["message"]
        } else {
            piece["response"] = text_of(parts).into();
            &mut piece
        };
        let thought = |part: &ReplyPart| if let ReplyPart::Reasoning(text) = part { Some(text.clone()) } else { None };
        let thinking: String = parts.iter().filter_map(thought).collect();
        if !thinking.is_empty() {
            holder["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            holder["tool_calls"] = calls.into();
        }
        piece["done"] = false.into();
        piece
    }

    pub fn empty_reply(self, model: &str, reason: &str) -> Value {
        let mut reply = self.piece(model, &[], Vec::new());
        report::merge(&mut reply, json!({"done": true, "done_reason": reason}));
        reply
    }
}

pub struct Writer {
    form: Form,
    model: String,
    load_time: Duration,
    start: Instant,
    calls_sent: usize,
}

impl Writer {
    pub fn new(exchange: &Exchange, form: Form) -> Result<Self> {
        Ok(Self {
            form,
            model: exchange.model_name()?,
            load_time: exchange.load_time,
            start: Instant::now(),
            calls_sent: 0,
        })
    }

    /// A call's arguments are an object here, so it is sent once it is whole.
    fn new_calls(&mut self, choice: &Choice) -> Vec<Value> {
        let whole = choice.parts.iter().filter_map(|part| match part {
            ReplyPart::Call(call) if call.is_whole => Some(call),
            _ => None,
        });
        let mut calls = Vec::new();
        for call in whole.skip(self.calls_sent) {
            let arguments = serde_json::from_str(&call.arguments).unwrap_or(json!({"arguments": call.arguments}));
            let function = json!({"index": self.calls_sent, "name": call.name, "arguments": arguments});
            calls.push(json!({"id": call.id, "function": function}));
            self.calls_sent += 1;
        }
        calls
    }

    fn piece(&mut self, run: &Run, parts: &[ReplyPart], sampled: &[Sampled]) -> Value {
        let calls = self.new_calls(&run.choices[0]);
        let mut piece = self.form.piece(&self.model, parts, calls);
        if let Some(probabilities) = report::probabilities(run, sampled).filter(|_| !sampled.is_empty()) {
            piece["logprobs"] = probabilities;
        }
        piece
    }

    fn add_summary(&self, piece: &mut Value, run: &Run) {
        let choice = &run.choices[0];
        let timings = &choice.timings;
        let summary = json!({
            "done": true,
            "done_reason": if choice.is_cut() { "length" } else { "stop" },
            "total_duration": nanoseconds(self.load_time + self.start.elapsed()),
            "load_duration": nanoseconds(self.load_time),
            "prompt_eval_count": run.usage().prompt,
            "prompt_eval_cached_count": timings.cached,
            "prompt_eval_duration": nanoseconds(timings.prompt_time),
            "eval_count": timings.generated,
            "eval_duration": nanoseconds(timings.generation_time),
            "id_slot": timings.slot,
        });
        report::merge(piece, summary);
        if self.form == Form::Generate {
            let tokens = run.prompt(0).iter().chain(choice.sampled.iter().map(|sampled| &sampled.token));
            piece["context"] = tokens.filter(|token| !token.is_media()).map(|token| token.0).collect();
        }
    }
}

impl Render for Writer {
    fn content_type(&self) -> &'static str {
        "application/x-ndjson"
    }

    fn whole(&mut self, run: &Run) -> Value {
        let choice = &run.choices[0];
        let mut reply = self.piece(run, &choice.parts, &choice.sampled);
        self.add_summary(&mut reply, run);
        reply
    }

    fn update(&mut self, run: &Run, Update { step, parts, .. }: Update, out: &mut Frames) {
        let sampled = if step == Step::Token { run.choices[0].latest() } else { &[] };
        let calls_before = self.calls_sent;
        let piece = self.piece(run, &parts, sampled);
        let has_text = parts.iter().any(|part| matches!(part, ReplyPart::Text(_) | ReplyPart::Reasoning(_)));
        if has_text || self.calls_sent > calls_before || !piece["logprobs"].is_null() {
            out.line(&piece);
        }
        // Some clients read no content from the last line.
        if step == Step::Done {
            let mut last = self.piece(run, &[], &[]);
            self.add_summary(&mut last, run);
            out.line(&last);
        }
    }

    fn fail(&mut self, failure: &Failure, out: &mut Frames) {
        out.line(&failure.body(Envelope::Ollama));
    }
}
