//! What a route's handler takes and gives.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::body::Body;
use hyper::header::{self, HeaderValue};
use serde_json::Value;

use super::cost;
use super::json::Field;
use super::stream::Render;
use crate::error::{Error, Result};
use crate::server::images::Images;
use crate::server::run::{Plan, Run};
use crate::server::{Service, Settings};

pub const MAX_BODY_BYTES: usize = 32 << 20;
/// The fields of which a running request keeps only the tokens.
const PROMPT_FIELDS: [&str; 7] = ["messages", "images", "system", "input", "prompt", "input_ids", "text"];
/// The copies of a prompt's token in the server, the router and the engine.
const TOKEN_COST: usize = 16;

pub type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

pub type Pending = Pin<Box<dyn Future<Output = Result<Response>> + Send>>;

/// A request whose body has been read.
pub struct Exchange {
    pub service: Arc<Service>,
    pub path: String,
    pub images: Images,
    pub query: Query,
    /// How long it has waited for its model.
    pub load_time: Duration,
    json: Value,
}

/// What follows the `?` of an address.
#[derive(Default)]
pub struct Query(pub String);

impl Query {
    pub fn get(&self, name: &str) -> Option<String> {
        let value = self.0.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
        Some(decoded(&value.replace('+', " ")))
    }
}

pub fn decoded(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into()
}

pub enum Reply {
    Json(Value),
    Run(Box<Run>, Box<dyn Render>),
    Raw(Response),
    /// Dropping it cancels the work.
    Later(Pending),
}

impl Exchange {
    pub fn new(service: Arc<Service>, path: String, query: Query, json: Value, images: Images) -> Self {
        Self { service, path, images, query, load_time: Duration::ZERO, json }
    }

    pub fn body(&self) -> Field<'_> {
        Field::root(&self.json)
    }

    /// The model's own, or whatever the client called it.
    pub fn model_name(&self) -> Result<String> {
        Ok(self.body().get("model").opt()?.unwrap_or_else(|| self.service.card.name.clone()))
    }

    pub fn settings(&self) -> Result<Settings> {
        self.service.defaults.overridden(&self.json)
    }

    /// Parses JSON that the request refers to. It counts towards the request's memory as its body does.
    pub fn parse_stored(&self, text: &str) -> Result<Value> {
        let work = self.images.reservation();
        work.try_grow_to(work.bytes() + cost::of_text(text).map_err(Error::system)?)?;
        serde_json::from_str(text).map_err(Error::system)
    }

    /// The memory that this request takes for as long as it runs.
    pub fn kept_by(&self, run: &Run) -> usize {
        let others =
            self.json.as_object().into_iter().flatten().filter(|(key, _)| !PROMPT_FIELDS.contains(&key.as_str()));
        others.map(|(_, value)| cost::of_value(value)).sum::<usize>()
            + TOKEN_COST * run.usage().prompt
            + self.images.bytes()
    }

    pub fn run(&self, mut settings: Settings, plan: Plan, render: impl Render + 'static) -> Result<Reply> {
        // The plan has used these, which may be large, and a slot keeps its last settings.
        settings.template_kwargs = Default::default();
        settings.reasoning_budget_message = String::new();
        Ok(Reply::Run(Box::new(Run::start(&self.service, settings, plan, self.images.take())?), Box::new(render)))
    }
}

pub fn response(kind: &'static str, body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

pub fn json_response(value: &impl serde::Serialize) -> Response {
    response("application/json; charset=utf-8", Full::from(serde_json::to_vec(value).unwrap_or_default()))
}

pub fn success() -> Response {
    json_response(&serde_json::json!({"success": true}))
}

pub fn event_response(
    kind: &'static str,
    body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Response {
    let mut response = response(kind, body);
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    // Otherwise nginx holds the events back.
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}
