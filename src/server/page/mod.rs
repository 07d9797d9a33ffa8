//! The page at `/`.

use http_body_util::Full;
use hyper::header::{self, HeaderValue};

use super::http::exchange::{Response, response};

/// Nothing inline runs and nothing loads from elsewhere, whatever a model writes.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The page's files hold nothing of the server's, so they need no key.
pub fn file(path: &str) -> Option<Response> {
    const SCRIPT: &str = "text/javascript; charset=utf-8";
    let (kind, text) = match path {
        "" | "/index.html" => ("text/html; charset=utf-8", include_str!("index.html")),
        "/ui/style.css" => ("text/css; charset=utf-8", include_str!("style.css")),
        "/ui/main.js" => (SCRIPT, include_str!("main.js")),
        "/ui/api.js" => (SCRIPT, include_str!("api.js")),
        "/ui/dom.js" => (SCRIPT, include_str!("dom.js")),
        "/ui/markdown.js" => (SCRIPT, include_str!("markdown.js")),
        "/ui/chat.js" => (SCRIPT, include_str!("chat.js")),
        "/ui/cache.js" => (SCRIPT, include_str!("cache.js")),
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
