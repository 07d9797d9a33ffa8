//! A message, and the events that build it.

use std::mem::discriminant;

use serde_json::{Value, json};

use crate::engine::Finish;
use crate::server::http::failure::{Envelope, Failure};
use crate::server::http::stream::{Frames, Render};
use crate::server::random_id;
use crate::server::run::{Choice, Run, Step, Update, Usage};
use crate::text::chat::ReplyPart;

/// Clients drop thinking that has no signature. Nothing here checks one.
const SIGNATURE: &str = "c2Vnbm8=";

pub struct Blocks {
    id: String,
    /// How many blocks are closed.
    index: usize,
    /// The first part of the open block.
    open: Option<ReplyPart>,
}

fn block(part: &ReplyPart) -> Value {
    match part {
        ReplyPart::Reasoning(text) => json!({"type": "thinking", "thinking": text, "signature": SIGNATURE}),
        ReplyPart::Text(text) => json!({"type": "text", "text": text}),
        ReplyPart::Call(call) => {
            // Half of a call's arguments must not pass for all of them.
            let input: Value = serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input})
        }
        ReplyPart::Arguments { .. } => unreachable!("in a whole reply they are part of their call"),
    }
}

fn usage(run: &Run) -> Value {
    let Usage { prompt, cached, generated, .. } = run.usage();
    json!({
        "input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    })
}

/// `stop_reason` and `stop_sequence`.
fn stop(choice: &Choice) -> (Option<&'static str>, Option<&str>) {
    match &choice.finish {
        None => (None, None),
        Some(_) if choice.is_cut() => (Some("max_tokens"), None),
        Some(_) if choice.has_calls() => (Some("tool_use"), None),
        Some(Finish::Stop(word)) => (Some("stop_sequence"), Some(word)),
        Some(_) => (Some("end_turn"), None),
    }
}

impl Blocks {
    pub fn new() -> Self {
        Self { id: random_id("msg_"), index: 0, open: None }
    }

    fn delta(&self, delta: Value, out: &mut Frames) {
        out.event(&json!({"type": "content_block_delta", "index": self.index, "delta": delta}));
    }

    fn add(&mut self, part: ReplyPart, out: &mut Frames) {
        let arguments = |json: &str| json!({"type": "input_json_delta", "partial_json": json});
        let (empty, delta, is_last) = match &part {
            ReplyPart::Reasoning(text) => (
                json!({"type": "thinking", "thinking": "", "signature": ""}),
                json!({"type": "thinking_delta", "thinking": text}),
                false,
            ),
            ReplyPart::Text(text) => {
                (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}), false)
            }
            ReplyPart::Call(call) => (
                json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}),
                arguments(&call.arguments),
                call.is_whole,
            ),
            ReplyPart::Arguments { json, is_last } => (Value::Null, arguments(json), *is_last),
        };
        if !empty.is_null() && self.open.as_ref().map(discriminant) != Some(discriminant(&part)) {
            self.close(out);
            out.event(&json!({"type": "content_block_start", "index": self.index, "content_block": empty}));
            self.open = Some(part);
        }
        self.delta(delta, out);
        if is_last {
            self.close(out);
        }
    }

    fn close(&mut self, out: &mut Frames) {
        let Some(part) = self.open.take() else { return };
        if let ReplyPart::Reasoning(_) = part {
            self.delta(json!({"type": "signature_delta", "signature": SIGNATURE}), out);
        }
        out.event(&json!({"type": "content_block_stop", "index": self.index}));
        self.index += 1;
    }
}

impl Render for Blocks {
    fn whole(&mut self, run: &Run) -> Value {
        let choice = &run.choices[0];
        let (reason, sequence) = stop(choice);
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": choice.parts.iter().map(block).collect::<Value>(),
            "model": run.service.card.name,
            "stop_reason": reason,
            "stop_sequence": sequence,
            "usage": usage(run),
            "id_slot": choice.timings.slot,
        })
    }

    fn update(&mut self, run: &Run, Update { step, parts, .. }: Update, out: &mut Frames) {
        if step == Step::Started {
            out.event(&json!({"type": "message_start", "message": self.whole(run)}));
        }
        for part in parts {
            self.add(part, out);
        }
        if step == Step::Done {
            self.close(out);
            let (reason, sequence) = stop(&run.choices[0]);
            let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
            out.event(&json!({"type": "message_delta", "delta": delta, "usage": usage(run)}));
            out.event(&json!({"type": "message_stop"}));
        }
    }

    fn ping(&mut self, out: &mut Frames) {
        out.event(&json!({"type": "ping"}));
    }

    fn fail(&mut self, failure: &Failure, out: &mut Frames) {
        out.event(&failure.body(Envelope::Anthropic));
    }
}
