//! `GET /cache`, from which the page draws the cache.

use serde_json::{Value, json};

use super::http::exchange::{Exchange, Reply};
use super::llama::require;
use crate::engine::{Engine, Served};
use crate::error::Result;

const MOST_BRANCHES: usize = 48;

/// One object for each engine, with sizes and no text.
pub fn describe(exchange: &Exchange) -> Result<Reply> {
    let features = &exchange.service.features;
    require(features.slots, "--slots")?;
    let mut first_slot = 0;
    let describe = |engine: &Engine| {
        let first = first_slot;
        first_slot += engine.slots();
        let status = engine.status();
        let (branches, leaves) = engine.outline(MOST_BRANCHES);
        let slots = status.slots.iter().zip(first..).map(|(slot, id)| {
            json!({"id": id, "tokens": slot.running.map_or(slot.tokens, |(_, now)| now.cells), "busy": slot.running.is_some()})
        });
        let request = |served: &Served| {
            let Served { id, prompt_tokens, admission, shortfall } = served;
            json!({
                "id": id, "slot": first + admission.slot.0, "tokens": prompt_tokens, "matched": admission.matched,
                "reused": admission.reused, "tier": admission.tier, "shortfall": shortfall,
            })
        };
        json!({
            "usage": status.usage,
            "queued": status.queued,
            "slots": slots.collect::<Value>(),
            "branches": branches,
            "n_branches": leaves,
            "requests": status.recent.iter().rev().map(request).collect::<Value>(),
        })
    };
    let engines: Value = exchange.service.engines.all().iter().map(describe).collect();
    Ok(Reply::Json(json!({"slot_files": features.slot_folder.is_some(), "engines": engines})))
}
