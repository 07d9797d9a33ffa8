//! From a request to its handler, and from the handler's reply to a response.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header;
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use serde_json::json;

use super::body;
use super::exchange::{Exchange, Pending, Query, Reply, Response, event_response, json_response, response};
use super::failure::{Envelope, Failure};
use super::stream::{EventStream, Render};
use super::table::{self, Handler, ModelHandler, Route, unversioned};
use crate::error::{Error, Result};
use crate::server::catalog::routes::not_found;
use crate::server::catalog::{Catalog, Inquiry, Model};
use crate::server::images::Images;
use crate::server::memory::{RequestMemory, Reservation};
use crate::server::run::Run;
use crate::server::{Server, llama, ollama, page};

/// How long the rest of a refused body is read, because a client that is still sending would miss the answer.
const DISCARD_TIME: Duration = Duration::from_secs(2);
/// The memory that a reply takes for each of its probabilities while it is written.
const PROBABILITY_COST: usize = 700;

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
            let mut response = json_response(&failure.body(table::envelope(path)));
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
    let query = Query(head.uri.query().unwrap_or_default().to_owned());
    let loading = || Failure::new(StatusCode::SERVICE_UNAVAILABLE, "Loading model");
    let catalog = server.catalog.get().cloned().ok_or_else(loading)?;
    // There is memory for requests once a server's only model has loaded.
    let Some(memory) = server.memory.get() else {
        return match (&head.method, unversioned(path)) {
            (&Method::GET, "/models/sse") => {
                crate::server::catalog::routes::events(&Inquiry { catalog, path: path.into(), query, json: json!({}) })
            }
            _ => Err(loading()),
        };
    };
    if is_health {
        return health(&catalog);
    }
    let unknown =
        || Failure::new(StatusCode::NOT_FOUND, format_args!("no route for {} {}", head.method, head.uri.path()));
    let Route { handler, parse, changes_files, only_reads } =
        table::route(&head.method, path, &query, catalog.is_router())?.ok_or_else(unknown)?;
    if changes_files && access.is_from_another_site(&head.headers) {
        return Err(Failure::new(StatusCode::FORBIDDEN, "another site's page may not download or delete models"));
    }
    if server.connections.are_too_busy() {
        let message = format_args!("{} connections are busy already: try again later", server.connections.most_busy);
        return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    let (bytes, room) = body::read(body, server.config.timeout, memory).await?;
    let (json, work) = body::admit(bytes, room, memory, parse).await?;
    let inquiry = Inquiry { catalog, path: path.into(), query, json };
    let handler = match handler {
        Handler::Model(_) if ollama::chat::is_unloading(path, &inquiry.body()) => {
            Handler::Catalog(ollama::chat::unload)
        }
        handler => handler,
    };
    let response = match handler {
        Handler::Catalog(handler) => on_own_thread(move || handler(&inquiry)).await??,
        Handler::Model(handler) => ask_model(server, handler, inquiry, only_reads, &work, memory).await?,
    };
    Ok(body::holding(response, work))
}

async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::system)
}

/// A router is well whatever becomes of its models.
fn health(catalog: &Catalog) -> Result<Response, Failure> {
    let only = (!catalog.is_router()).then(|| catalog.registry.find("").ok()?.service).flatten();
    let failures = only.and_then(|only| only.engines.statuses().into_iter().map(|status| status.failure).collect());
    match failures as Option<Vec<Error>> {
        Some(failures) => Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, &failures[0])),
        None => Ok(json_response(&json!({"status": "ok"}))),
    }
}

/// The model that a request names, if it may have it.
async fn find_model(inquiry: &Inquiry) -> Result<Model, Failure> {
    let catalog = inquiry.catalog.clone();
    if !catalog.is_router() {
        return Ok(catalog.registry.find("")?);
    }
    let name = inquiry.model_name()?;
    if let Some(model) = catalog.registry.find(&name).ok().filter(Model::is_running) {
        return Ok(model);
    }
    let asked = inquiry.query.get("autoload").map(|value| matches!(value.as_str(), "true" | "1"));
    let autoloads = asked.unwrap_or(catalog.offer.autoloads);
    match on_own_thread(move || catalog.find(&name)).await? {
        Err(error) if table::envelope(&inquiry.path) == Envelope::Ollama => Err(not_found(error)),
        Ok(model) if !autoloads && !model.is_running() => Err(Error::invalid("model is not loaded").into()),
        found => Ok(found?),
    }
}

async fn ask_model(
    server: &Server,
    handler: ModelHandler,
    inquiry: Inquiry,
    only_reads: bool,
    work: &Arc<Reservation>,
    memory: &RequestMemory,
) -> Result<Response, Failure> {
    let arrival = Instant::now();
    let model = find_model(&inquiry).await?;
    let is_ollama = table::envelope(&inquiry.path) == Envelope::Ollama;
    let keep_alive = if is_ollama { ollama::options::keep_alive(&inquiry.body())? } else { None };
    let (service, lease) = match model.service.clone().filter(|_| only_reads) {
        Some(service) => (service, None),
        None => {
            let lease = Arc::new(inquiry.catalog.lease(model, keep_alive).await?);
            (lease.service(), Some(lease))
        }
    };
    let Inquiry { path, query, json, .. } = inquiry;
    let turn = match llama::slots::acted_on(unversioned(&path)).filter(|&slot| slot < service.engines.slots()) {
        Some(slot) => Some(server.slot_turns[slot % server.slot_turns.len()].clone().lock_owned().await),
        None => None,
    };
    let images = Images::new(service.clone(), work.clone(), memory);
    let mut exchange = Exchange::new(service, path, query, json, images);
    exchange.load_time = arrival.elapsed();
    let own = work.clone();
    // A handler goes on when its client leaves.
    let held = (turn, lease.clone());
    let handle = move || {
        let _held = held;
        answer_within(handler, exchange, &own)
    };
    Ok(match on_own_thread(handle).await?? {
        Answer::Whole(response) => response,
        Answer::Later(response) => {
            let response = response.await?;
            work.shrink_to(response.size_hint().lower() as usize);
            response
        }
        Answer::Running(run, render) if run.settings.stream => {
            let response = event_response(render.content_type(), EventStream::new(*run, render));
            body::holding(response, Arc::new(lease))
        }
        Answer::Running(mut run, render) => {
            run.complete().await?;
            render_whole(*run, render, work).await?
        }
    })
}

enum Answer {
    Whole(Response),
    Later(Pending),
    Running(Box<Run>, Box<dyn Render>),
}

/// Runs a handler, and then cuts its reservation to what its answer still takes.
fn answer_within(handler: ModelHandler, exchange: Exchange, work: &Reservation) -> Result<Answer> {
    let answer = match handler(&exchange)? {
        Reply::Json(value) => Answer::Whole(json_response(&value)),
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
    let vocabulary = run.service.tokenizer.vocab_size();
    let scored: usize = (0..run.choices.len()).map(|choice| run.prompt_scores(choice).len()).sum();
    let probabilities = run.usage().generated * run.settings.sampling.n_probs.min(vocabulary)
        + scored * (1 + run.settings.top_probs.min(vocabulary));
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
