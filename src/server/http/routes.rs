//! From a request to its handler, and from the handler's reply to a response.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};

use super::exchange::{Exchange, MAX_BODY_BYTES, Reply, Response, response};
use super::failure::{Envelope, Failure};
use super::stream::EventStream;
use crate::error::{Error, ErrorKind, Result};
use crate::server::{Server, anthropic, cache, llama, openai, page, sglang};

/// How long the rest of a refused body is read, because a client that is still sending would miss the answer.
const DISCARD_TIME: Duration = Duration::from_secs(2);

/// Runs on a thread of its own, where it may block.
type Handler = fn(&Exchange) -> Result<Reply>;

pub fn handler(method: &Method, path: &str) -> Option<Handler> {
    let bare = unversioned(path);
    Some(match (method.as_str(), bare) {
        ("GET" | "HEAD", "/props") => llama::info::props,
        ("POST", "/props") => llama::info::set_props,
        ("GET" | "HEAD", "/models") => llama::info::models,
        ("GET", "/models/sse") => llama::info::model_events,
        ("GET", "/lora-adapters") => |_| Ok(Reply::Json(json!([]))),
        ("GET", "/metrics") => llama::metrics::metrics,
        ("GET", "/cache") => cache::describe,
        ("GET", "/slots") => llama::slots::list,
        ("POST", _) if bare.starts_with("/slots/") => llama::slots::act,
        ("POST", "/tokenize") => llama::tokens::tokenize,
        ("POST", "/detokenize") => llama::tokens::detokenize,
        ("POST", "/infill") => llama::infill::infill,
        ("POST", "/completions") if path != bare => openai::completions::complete,
        ("POST", "/completion" | "/completions") => llama::completion::complete,

        ("POST", "/apply-template") => openai::chat::apply_template,
        ("POST", "/chat/completions") => openai::chat::complete,
        ("POST", "/chat/completions/input_tokens") => openai::chat::count_tokens,
        ("POST", "/responses") => openai::responses::respond,
        ("POST", "/responses/input_tokens") => openai::responses::count_tokens,

        ("POST", "/messages") => anthropic::respond,
        ("POST", "/messages/count_tokens") => anthropic::count_tokens,

        ("POST" | "PUT", "/generate") => sglang::generate::generate,
        ("GET", "/model_info" | "/get_model_info") => sglang::info::model,
        ("GET", "/server_info" | "/get_server_info") => sglang::info::server,
        ("GET", "/loads") => sglang::info::loads,
        ("GET", "/get_load") => sglang::info::load,
        ("POST", "/flush_cache") => sglang::info::flush_cache,

        _ if is_absent(path) => {
            |exchange| Err(Error::new(ErrorKind::Unsupported, format_args!("segno does not support {}", exchange.path)))
        }
        _ => return None,
    })
}

fn unversioned(path: &str) -> &str {
    path.strip_prefix("/v1").unwrap_or(path)
}

fn is_absent(path: &str) -> bool {
    ABSENT.split(' ').any(|absent| unversioned(path) == absent)
}

/// llama-server's routes for what segno does not do.
const ABSENT: &str = "/embedding /embeddings /rerank /reranking /lora-adapters /tts /audio/speech \
    /audio/transcriptions /realtime /systemone /models /models/load /models/unload /tools /cors-proxy /stream \
    /streams/lookup /chat/completions/control";

pub(super) async fn answer(server: &Server, request: Request<Incoming>, is_local: bool) -> Response {
    let (head, mut body) = request.into_parts();
    let path = head.uri.path().strip_prefix(&server.config.prefix).unwrap_or_default().trim_end_matches('/');
    let mut response = match respond(server, &head, path, &mut body, is_local).await {
        Ok(response) => response,
        Err(failure) => {
            if !head.headers.contains_key(header::EXPECT) {
                let discard = async { while let Some(Ok(_)) = body.frame().await {} };
                let _ = tokio::time::timeout(DISCARD_TIME, discard).await;
            }
            let envelope = match unversioned(path).split('/').nth(1) {
                Some("messages") => Envelope::Anthropic,
                Some("responses") => Envelope::Responses,
                _ => Envelope::Llama,
            };
            let mut response = json_response(&failure.body(envelope));
            *response.status_mut() = failure.status;
            response
        }
    };
    server.config.access.add_cors_headers(&head.headers, head.method == Method::OPTIONS, response.headers_mut());
    response
}

async fn respond(
    server: &Server,
    head: &Parts,
    path: &str,
    body: &mut Incoming,
    is_local: bool,
) -> Result<Response, Failure> {
    let access = &server.config.access;
    if head.method == Method::OPTIONS {
        return Ok(response("text/plain", Full::default()));
    }
    if !access.allows_origin(&head.headers, is_local) {
        return Err(Failure::new(StatusCode::FORBIDDEN, "this Origin or Host is not allowed: see --cors-origins"));
    }
    let is_ours = head.uri.path().starts_with(&server.config.prefix);
    if server.config.page && is_ours && matches!(head.method, Method::GET | Method::HEAD) {
        if head.uri.path() == server.config.prefix {
            return Ok(page::redirect(&server.config.prefix));
        }
        if let Some(file) = page::file(path) {
            return Ok(file);
        }
    }
    let is_health = matches!(path, "/health" | "/v1/health" | "/health_generate");
    if !is_health && !access.has_valid_key(&head.headers) {
        return Err(Failure::new(StatusCode::UNAUTHORIZED, "Invalid API Key"));
    }
    let service = server.service.get().cloned();
    let service = service.ok_or_else(|| Failure::new(StatusCode::SERVICE_UNAVAILABLE, "Loading model"))?;
    if is_health {
        let failures: Option<Vec<_>> = service.engines.statuses().into_iter().map(|status| status.failure).collect();
        return match failures {
            Some(failures) => Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, &failures[0])),
            None => Ok(json_response(&json!({"status": "ok"}))),
        };
    }
    let unknown =
        || Failure::new(StatusCode::NOT_FOUND, format_args!("no route for {} {}", head.method, head.uri.path()));
    let handler = handler(&head.method, path).ok_or_else(unknown)?;
    let bytes = read(body, server.config.timeout).await?;

    let path = path.to_owned();
    let query = head.uri.query().unwrap_or_default().to_owned();
    let bytes = if is_absent(&path) { Default::default() } else { bytes };
    let handle = move || handler(&Exchange::new(service, path, query, &bytes)?);
    Ok(match tokio::task::spawn_blocking(handle).await.map_err(Error::system)?? {
        Reply::Json(value) => json_response(&value),
        Reply::Events(frames) => event_response(Full::from(frames.0)),
        Reply::Raw(response) => response,
        Reply::Run(run, render) if run.settings.stream => event_response(EventStream::new(*run, render)),
        Reply::Run(mut run, mut render) => {
            run.complete().await?;
            let is_large = run.settings.sampling.n_probs > 0;
            let mut write = || json_response(&render.whole(&run));
            if is_large { tokio::task::block_in_place(write) } else { write() }
        }
    })
}

async fn read(body: &mut Incoming, timeout: Duration) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    loop {
        if body.size_hint().lower().saturating_add(bytes.len() as u64) > MAX_BODY_BYTES as u64 {
            let message = format_args!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20);
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        match tokio::time::timeout(timeout, body.frame()).await {
            Ok(None) => return Ok(bytes),
            Ok(Some(Ok(frame))) => bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
            Ok(Some(Err(error))) => return Err(Error::invalid(format_args!("cannot read the body: {error}")).into()),
            Err(_) => {
                return Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive within --timeout"));
            }
        }
    }
}

fn json_response(value: &Value) -> Response {
    response("application/json; charset=utf-8", Full::from(serde_json::to_vec(value).unwrap_or_default()))
}

fn event_response(body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static) -> Response {
    let mut response = response("text/event-stream", body);
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    // Otherwise nginx holds the events back.
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}
