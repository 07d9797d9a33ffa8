//! The page at `/`, and the routes that only it uses.

mod markdown;

use http_body_util::Full;
use hyper::header::{self, HeaderValue};
use serde_json::json;

use super::catalog::Inquiry;
use super::http::exchange::{Exchange, Reply, Response, json_response, response};
use super::http::failure::Failure;
use super::{chat, llama, openai};
use crate::error::Result;

/// Nothing inline runs and nothing loads from elsewhere, whatever a model writes.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The page's files hold nothing of the server's, so they need no key.
pub fn file(path: &str) -> Option<Response> {
    const SCRIPT: &str = "text/javascript; charset=utf-8";
    let (kind, text) = match path {
        "" | "/index.html" => ("text/html; charset=utf-8", include_str!("index.html")),
        "/ui/style.css" => ("text/css; charset=utf-8", include_str!("style.css")),
        "/ui/api.js" => (SCRIPT, include_str!("api.js")),
        "/ui/cache.js" => (SCRIPT, include_str!("cache.js")),
        "/ui/chat.js" => (SCRIPT, include_str!("chat.js")),
        "/ui/composer.js" => (SCRIPT, include_str!("composer.js")),
        "/ui/conversation.js" => (SCRIPT, include_str!("conversation.js")),
        "/ui/dom.js" => (SCRIPT, include_str!("dom.js")),
        "/ui/files.js" => (SCRIPT, include_str!("files.js")),
        "/ui/list.js" => (SCRIPT, include_str!("list.js")),
        "/ui/main.js" => (SCRIPT, include_str!("main.js")),
        "/ui/markdown.js" => (SCRIPT, include_str!("markdown.js")),
        "/ui/messages.js" => (SCRIPT, include_str!("messages.js")),
        "/ui/models.js" => (SCRIPT, include_str!("models.js")),
        "/ui/reply.js" => (SCRIPT, include_str!("reply.js")),
        "/ui/settings.js" => (SCRIPT, include_str!("settings.js")),
        "/ui/slots.js" => (SCRIPT, include_str!("slots.js")),
        "/ui/store.js" => (SCRIPT, include_str!("store.js")),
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

/// `POST /ui/markdown`, which needs no model.
pub fn parse_markdown(inquiry: &Inquiry) -> Result<Response, Failure> {
    let field = inquiry.body().get("text");
    let text: &str = field.req()?;
    if text.len() > markdown::MAX_TEXT_BYTES {
        return Err(field.unknown(&format!("at most {} KiB", markdown::MAX_TEXT_BYTES >> 10)).into());
    }
    Ok(json_response(&markdown::parse(text)))
}

/// `POST /ui/tokens`: the prompt of a chat request, images included, as `POST /cache` takes it.
pub fn tokens(exchange: &Exchange) -> Result<Reply> {
    llama::require(exchange.service.features.page, "--ui")?;
    let (prompt, _) = chat::prompt(&exchange.service, openai::chat::conversation(exchange)?, &exchange.settings()?)?;
    Ok(Reply::Json(json!(prompt.tokens)))
}
