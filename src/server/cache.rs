//! `/cache`, from which the page draws the cache.

use std::sync::Arc;

use serde_json::{Value, json};

use super::http::exchange::{Exchange, Reply};
use super::llama::require;
use crate::Token;
use crate::engine::{Engine, Served};
use crate::error::Result;

const MOST_BRANCHES: usize = 48;
const MOST_FILES: usize = 100;

/// One object for each engine, with sizes and no text. A body may give `tokens` to find in the tree, and a
/// `filename` to look for among the slot files.
pub fn describe(exchange: &Exchange) -> Result<Reply> {
    let features = &exchange.service.features;
    require(features.slots, "--slots")?;
    let tokens: Arc<[Token]> = exchange.body().get("tokens").items()?.map(|item| item.req()).collect::<Result<_>>()?;
    let mut first_slot = 0;
    let describe = |engine: &Engine| {
        let first = first_slot;
        first_slot += engine.slots();
        let status = engine.status();
        let namespace = engine.adapters.defaults().namespace;
        let tokens = tokens.clone();
        let answer = engine.ask_cache(move |cache| {
            let place = cache.locate(MOST_BRANCHES, namespace, &tokens);
            (cache.outline(MOST_BRANCHES), place)
        });
        let ((branches, leaves), place) = answer();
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
            "place": place,
            "requests": status.recent.iter().rev().map(request).collect::<Value>(),
        })
    };
    let engines: Value = exchange.service.engines.all().iter().map(describe).collect();
    let folder = features.slot_folder.as_ref();
    let files = folder.map(|folder| folder.list(MOST_FILES)).unwrap_or_default();
    let named = folder.zip(exchange.body().get("filename").opt::<&str>()?);
    let named_file = named.map(|(folder, name)| folder.find(name)).transpose()?.flatten();
    Ok(Reply::Json(
        json!({"slot_files": folder.is_some(), "files": files, "named_file": named_file, "engines": engines}),
    ))
}
