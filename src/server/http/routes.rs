//! From a request to its handler, and from the handler's reply to a response.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use serde_json::json;

use super::body;
use super::exchange::{Exchange, Pending, Reply, Response, json_response, response};
use super::failure::{Envelope, Failure};
use super::stream::{EventStream, Render};
use crate::error::{Error, ErrorKind, Result};
use crate::server::images::Images;
use crate::server::memory::{RequestMemory, Reservation};
use crate::server::run::Run;
use crate::server::{Server, anthropic, cache, embeddings, llama, openai, page, sglang};

/// How long the rest of a refused body is read, because a client that is still sending would miss the answer.
const DISCARD_TIME: Duration = Duration::from_secs(2);
/// The memory that a reply takes for each of its probabilities while it is written.
const PROBABILITY_COST: usize = 700;

/// Runs on a thread of its own, where it may block.
type Handler = fn(&Exchange) -> Result<Reply>;

pub fn handler(method: &Method, path: &str) -> Option<Handler> {
    let bare = unversioned(path);
    Some(match (method.as_str(), bare) {
        ("GET" | "HEAD", "/props") => llama::info::props,
        ("POST", "/props") => llama::info::set_props,
        ("GET" | "HEAD", "/models") => llama::info::models,
        ("GET", "/models/sse") => llama::info::model_events,
        ("GET" | "HEAD", _) if bare.starts_with("/models/") && !is_absent(path) => llama::info::one_model,
        ("GET", "/lora-adapters") => llama::adapters::list,
        ("POST", "/lora-adapters") => llama::adapters::set,
        ("GET", "/metrics") => llama::metrics::metrics,
        ("GET", "/cache") => cache::describe,
        ("GET", "/slots") => llama::slots::list,
        ("POST", _) if bare.starts_with("/slots/") => llama::slots::act,
        ("POST", "/tokenize") => llama::tokens::tokenize,
        ("POST", "/detokenize") => llama::tokens::detokenize,
        ("POST", "/infill") => llama::infill::infill,
        ("POST", "/completions") if path != bare => openai::completions::complete,
        ("POST", "/completion" | "/completions") => llama::completion::complete,

        ("POST", "/embeddings") if path != bare => embeddings::openai,
        ("POST", "/embedding" | "/embeddings") => embeddings::llama,
        ("POST", "/rerank" | "/reranking") => embeddings::rerank,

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
const ABSENT: &str = "/tts /audio/speech \
    /audio/transcriptions /realtime /systemone /models /models/load /models/unload /tools /cors-proxy /stream \
    /streams/lookup /chat/completions/control";

pub(super) async fn answer(server: &Server, request: Request<Incoming>, is_local: bool) -> Response {
    let (head, mut body) = request.into_parts();
    let path = head.uri.path().strip_prefix(&server.config.prefix).unwrap_or_default().trim_end_matches('/');
    let mut response = match respond(server, &head, path, &mut body, is_local).await {
        Ok(response) => response,
        Err(failure) => {
            // Clients ask again and again while a model loads.
            if head.method != Method::GET || failure.status != StatusCode::SERVICE_UNAVAILABLE {
                failure.log(&head.method, head.uri.path());
            }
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
    if server.connections.are_too_busy() {
        let message = format_args!("{} connections are busy already: try again later", server.connections.most_busy);
        return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    let memory = server.memory.get_or_init(RequestMemory::new);
    let (bytes, room) = body::read(body, server.config.timeout, memory).await?;
    let turn = match llama::slots::acted_on(unversioned(path)).filter(|&slot| slot < service.engines.slots()) {
        Some(slot) => Some(server.slot_turns[slot % server.slot_turns.len()].clone().lock_owned().await),
        None => None,
    };
    let (json, work) = body::admit(if is_absent(path) { Vec::new() } else { bytes }, room, memory).await?;

    let path = path.to_owned();
    let query = head.uri.query().unwrap_or_default().to_owned();
    let images = Images::new(service.clone(), work.clone(), memory);
    let own = work.clone();
    let is_post = head.method == Method::POST;
    let handle = move || {
        let _turn = turn;
        let json =
            if unversioned(&path) == "/lora-adapters" && is_post { json.parse_list("lora") } else { json.parse() }?;
        answer_within(handler, Exchange::new(service, path, query, json, images), &own)
    };
    let response = match tokio::task::spawn_blocking(handle).await.map_err(Error::system)?? {
        Answer::Whole(response) => response,
        Answer::Later(response) => response.await?,
        Answer::Running(run, render) if run.settings.stream => event_response(EventStream::new(*run, render)),
        Answer::Running(mut run, render) => {
            run.complete().await?;
            render_whole(*run, render, &work).await?
        }
    };
    Ok(body::holding(response, work))
}

enum Answer {
    Whole(Response),
    Later(Pending),
    Running(Box<Run>, Box<dyn Render>),
}

/// Runs a handler, and then cuts its reservation to what its answer still takes.
fn answer_within(handler: Handler, exchange: Exchange, work: &Reservation) -> Result<Answer> {
    let answer = match handler(&exchange)? {
        Reply::Json(value) => Answer::Whole(json_response(&value)),
        Reply::Events(frames) => Answer::Whole(event_response(Full::from(frames.0))),
        Reply::Raw(response) => Answer::Whole(response),
        Reply::Later(response) => return Ok(Answer::Later(response)),
        Reply::Run(run, render) => Answer::Running(run, render),
    };
    let kept = match &answer {
        Answer::Whole(response) => response.size_hint().lower() as usize,
        Answer::Later(_) => unreachable!("it keeps all of its reservation"),
        Answer::Running(run, _) => exchange.kept_by(run),
    };
    drop(exchange);
    work.shrink_to(kept);
    Ok(answer)
}

async fn render_whole(run: Run, mut render: Box<dyn Render>, work: &Reservation) -> Result<Response> {
    let probabilities = run.usage().generated * run.settings.sampling.n_probs.min(run.service.tokenizer.vocab_size());
    if probabilities == 0 {
        return Ok(json_response(&render.whole(&run)));
    }
    work.grow_to(probabilities.saturating_mul(PROBABILITY_COST)).await?;
    Ok(tokio::task::block_in_place(|| {
        let response = json_response(&render.whole(&run));
        drop(run);
        work.shrink_to(response.size_hint().lower() as usize);
        response
    }))
}

fn event_response(body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static) -> Response {
    let mut response = response("text/event-stream", body);
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    // Otherwise nginx holds the events back.
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}
