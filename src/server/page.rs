//! The page at `/`, and `GET /cache`, from which it draws the cache.

use http_body_util::Full;
use hyper::header::{self, HeaderValue};
use serde_json::{Value, json};

use super::llama::require;
use super::routes::{Call, Reply, Response, response};
use crate::engine::{Engine, Served};
use crate::error::Result;

const MOST_BRANCHES: usize = 48;

/// Nothing inline runs and nothing loads from elsewhere, whatever a model writes.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The page's files hold nothing of the server's, so they need no key.
pub fn file(path: &str) -> Option<Response> {
    const SCRIPT: &str = "text/javascript; charset=utf-8";
    let (kind, text) = match path {
        "" | "/index.html" => ("text/html; charset=utf-8", include_str!("page/index.html")),
        "/ui/style.css" => ("text/css; charset=utf-8", include_str!("page/style.css")),
        "/ui/main.js" => (SCRIPT, include_str!("page/main.js")),
        "/ui/api.js" => (SCRIPT, include_str!("page/api.js")),
        "/ui/dom.js" => (SCRIPT, include_str!("page/dom.js")),
        "/ui/markdown.js" => (SCRIPT, include_str!("page/markdown.js")),
        "/ui/chat.js" => (SCRIPT, include_str!("page/chat.js")),
        "/ui/cache.js" => (SCRIPT, include_str!("page/cache.js")),
        _ => return None,
    };
    let mut response = response(kind, Full::from(text));
    let headers = [(header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-cache")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Some(response)
}

/// The page's addresses are relative, so its own must end with a slash.
pub fn redirect(prefix: &str) -> Response {
    let mut response = response("text/plain", Full::default());
    *response.status_mut() = hyper::StatusCode::TEMPORARY_REDIRECT;
    response.headers_mut().extend(format!("{prefix}/").parse().ok().map(|place| (header::LOCATION, place)));
    response
}

/// One object for each engine, with sizes and no text.
pub fn cache(call: &Call) -> Result<Reply> {
    let features = &call.service.features;
    require(features.slots, "--slots")?;
    let mut first_slot = 0;
    let describe = |engine: &Engine| {
        let first = first_slot;
        first_slot += engine.slots();
        let (status, (branches, leaves)) = (engine.status(), engine.outline(MOST_BRANCHES));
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
    let engines: Value = call.service.engines.all().iter().map(describe).collect();
    Ok(Reply::Json(json!({"slot_files": features.slot_folder.is_some(), "engines": engines})))
}
