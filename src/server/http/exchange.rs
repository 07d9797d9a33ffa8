//! What a route's handler takes and gives.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper::body::Body;
use hyper::header::{self, HeaderValue};
use serde_json::Value;

use super::json::{self, Field};
use super::stream::{Frames, Render};
use crate::error::Result;
use crate::server::images::Images;
use crate::server::run::{Plan, Run};
use crate::server::{Service, Settings};

pub const MAX_BODY_BYTES: usize = 32 << 20;

pub type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

/// A request whose body has been read.
pub struct Exchange {
    pub service: Arc<Service>,
    pub path: String,
    pub images: Images,
    query: String,
    json: Value,
}

pub enum Reply {
    Json(Value),
    Events(Frames),
    Run(Box<Run>, Box<dyn Render>),
    Raw(Response),
}

impl Exchange {
    pub fn new(service: Arc<Service>, path: String, query: String, body: &[u8]) -> Result<Self> {
        Ok(Self { images: Images::new(service.clone()), service, path, query, json: json::parse(body)? })
    }

    pub fn body(&self) -> Field<'_> {
        Field::root(&self.json)
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn settings(&self) -> Result<Settings> {
        self.service.defaults.overridden(&self.json)
    }

    pub fn run(&self, settings: Settings, plan: Plan, render: impl Render + 'static) -> Result<Reply> {
        Ok(Reply::Run(Box::new(Run::start(&self.service, settings, plan, self.images.take())?), Box::new(render)))
    }
}

pub fn response(kind: &'static str, body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
