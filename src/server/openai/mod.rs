//! OpenAI's routes.

pub mod chat;
pub mod completions;
pub mod responses;

use serde_json::{Value, json};

use super::BUILD;
use super::llama::report;
use super::run::{Choice, Run, Usage};

/// What every reply and chunk of the two completion routes has. `index` is the choice whose slot it tells.
fn envelope(run: &Run, id: &str, object: &str, index: usize, choices: Value) -> Value {
    let mut reply = json!({
        "choices": null, "created": run.created, "id": id, "model": run.service.card.name, "system_fingerprint": BUILD,
        "object": object, "id_slot": run.choices[index].timings.slot,
    });
    reply["choices"] = choices;
    reply
}

/// Adds what is known once a choice is finished.
fn add_summary(reply: &mut Value, run: &Run, index: usize) {
    reply["timings"] = report::timings(&run.choices[index].timings);
    if run.settings.verbose {
        reply["__verbose"] = report::completion(run, index);
    }
}

fn usage(run: &Run) -> Value {
    let Usage { prompt, cached, generated, reasoning } = run.usage();
    json!({
        "completion_tokens": generated, "prompt_tokens": prompt, "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    })
}

fn finish_reason(choice: &Choice) -> Option<&'static str> {
    let ended = if choice.has_calls() { "tool_calls" } else { "stop" };
    choice.finish.as_ref().map(|_| if choice.is_cut() { "length" } else { ended })
}

fn token_count(tokens: usize) -> super::http::exchange::Reply {
    super::http::exchange::Reply::Json(json!({"object": "response.input_tokens", "input_tokens": tokens}))
}
