//! Which handler a request's method and path mean.

use hyper::Method;
use serde_json::Value;

use super::exchange::{Exchange, Query, Reply, Response};
use super::failure::{Envelope, Failure};
use super::json::Checked;
use crate::error::{Error, ErrorKind, Result};
use crate::server::catalog::{self, Inquiry};
use crate::server::{anthropic, cache, embeddings, llama, ollama, openai, page, sglang};

/// Each runs on a thread of its own, where it may block.
pub type ModelHandler = fn(&Exchange) -> Result<Reply>;
pub type CatalogHandler = fn(&Inquiry) -> Result<Response, Failure>;

pub enum Handler {
    Model(ModelHandler),
    Catalog(CatalogHandler),
}

pub struct Route {
    pub handler: Handler,
    pub parse: fn(Checked) -> Result<Value>,
    /// It downloads or deletes.
    pub changes_files: bool,
    /// It neither wakes a model nor keeps it awake.
    pub only_reads: bool,
}

/// llama-server's and Ollama's routes for what segno does not do.
const ABSENT: &str = "/tts /audio/speech /audio/transcriptions /realtime /systemone /tools /cors-proxy /stream \
    /streams/lookup /chat/completions/control /api/create /api/copy /api/push";

pub fn route(method: &Method, path: &str, query: &Query, is_router: bool) -> Result<Option<Route>> {
    let bare = unversioned(path);
    let unsupported =
        |remedy| Error::new(ErrorKind::Unsupported, format_args!("segno does not support {path}{remedy}"));
    let only_reads = matches!(*method, Method::GET | Method::HEAD) || matches!(bare, "/cache" | "/ui/tokens");
    let plain = |handler| Route { handler, parse: Checked::parse, changes_files: false, only_reads };
    let changing = |handler| Route { changes_files: true, ..plain(Handler::Catalog(handler)) };
    Ok(match (method.as_str(), bare) {
        _ if ABSENT.split(' ').any(|absent| bare == absent) => return Err(unsupported("")),
        (_, "/api/pull" | "/api/delete") => return Err(unsupported(": use segno pull and segno rm, or /models")),
        ("POST", "/models") => Some(changing(catalog::files::download)),
        ("DELETE", "/models") => Some(changing(catalog::files::delete)),
        ("POST", "/lora-adapters") => {
            Some(Route { parse: |body| body.parse_list("lora"), ..plain(Handler::Model(llama::adapters::set)) })
        }
        _ => {
            let about_all = catalog_handler(method, bare, query, is_router).map(Handler::Catalog);
            about_all.or_else(|| model_handler(method, path).map(Handler::Model)).map(plain)
        }
    })
}

fn catalog_handler(method: &Method, bare: &str, query: &Query, is_router: bool) -> Option<CatalogHandler> {
    Some(match (method.as_str(), bare) {
        ("GET", "/models/sse") => catalog::routes::events,
        ("POST", "/ui/markdown") => page::parse_markdown,
        ("POST", "/models/load") => catalog::routes::load,
        ("POST", "/models/unload") => catalog::routes::unload,
        ("GET" | "HEAD", "/models") if is_router => catalog::routes::list,
        ("GET" | "HEAD", _) if is_router && bare.starts_with("/models/") => catalog::routes::one,
        ("GET" | "HEAD", "/props") if is_router && query.get("model").is_none() => catalog::routes::props,

        ("GET" | "HEAD", "/api/tags") => ollama::models::tags,
        ("GET" | "HEAD", "/api/version") => ollama::models::version,
        ("GET", "/api/ps") => ollama::models::running,
        ("POST", "/api/show") => ollama::models::show,
        _ => return None,
    })
}

pub fn model_handler(method: &Method, path: &str) -> Option<ModelHandler> {
    let bare = unversioned(path);
    Some(match (method.as_str(), bare) {
        ("GET" | "HEAD", "/props") => llama::info::props,
        ("POST", "/props") => llama::info::set_props,
        ("GET" | "HEAD", "/models") => llama::info::models,
        ("GET" | "HEAD", _) if bare.starts_with("/models/") => llama::info::one_model,
        ("GET", "/lora-adapters") => llama::adapters::list,
        ("GET", "/metrics") => llama::metrics::metrics,
        ("GET" | "POST", "/cache") => cache::describe,
        ("POST", "/ui/tokens") => page::tokens,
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

        ("POST", "/api/chat") => ollama::chat::chat,
        ("POST", "/api/generate") => ollama::chat::generate,
        ("POST", "/api/embed") => ollama::embed::embed,
        ("POST", "/api/embeddings") => ollama::embed::embed_one,
        _ => return None,
    })
}

pub fn unversioned(path: &str) -> &str {
    path.strip_prefix("/v1").unwrap_or(path)
}

pub fn envelope(path: &str) -> Envelope {
    match unversioned(path).split('/').nth(1) {
        Some("messages") => Envelope::Anthropic,
        Some("responses") => Envelope::Responses,
        Some("api") => Envelope::Ollama,
        _ => Envelope::Llama,
    }
}
