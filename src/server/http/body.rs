//! Reading a request's body within the memory that there is, and keeping a request's claims until its reply is sent.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use serde_json::Value;

use super::exchange::{MAX_BODY_BYTES, Response};
use super::failure::Failure;
use super::json::Checked;
use crate::error::Error;
use crate::server::memory::{RequestMemory, Reservation};

/// A body up to this size is like its connection's own buffer: it always has room, and is checked on the spot.
const SMALL_BYTES: usize = 64 << 10;

/// `timeout` is for each part of it. The reservation is for the bytes.
pub async fn read(
    body: &mut Incoming,
    timeout: Duration,
    memory: &RequestMemory,
) -> Result<(Vec<u8>, Reservation), Failure> {
    let room = memory.bodies.reserve();
    let mut bytes = Vec::new();
    loop {
        if body.size_hint().lower().saturating_add(bytes.len() as u64) > MAX_BODY_BYTES as u64 {
            let message = format_args!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20);
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        // Bodies that waited for each other's room would never be whole.
        room.try_grow_to(bytes.len().saturating_sub(SMALL_BYTES))?;
        match tokio::time::timeout(timeout, body.frame()).await {
            Ok(None) => return Ok((bytes, room)),
            Ok(Some(Ok(frame))) => bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
            Ok(Some(Err(error))) => return Err(Error::invalid(format_args!("cannot read the body: {error}")).into()),
            Err(_) => {
                return Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive within --timeout"));
            }
        }
    }
}

/// Waits until there is memory for all that will be made from a body, and parses it.
pub async fn admit(
    bytes: Vec<u8>,
    room: Reservation,
    memory: &RequestMemory,
    parse: fn(Checked) -> Result<Value, Error>,
) -> Result<(Value, Arc<Reservation>), Failure> {
    let is_small = bytes.len() <= SMALL_BYTES;
    let (body, _room) = compute(is_small, move || (Checked::new(bytes), room)).await?;
    let body = body?;
    let limit = memory.work.largest();
    if body.cost > limit {
        let message = format_args!(
            "the body's text and JSON values would take {} MiB of memory, and the limit is {}",
            body.cost.div_ceil(1 << 20),
            limit >> 20
        );
        return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let work = memory.work.reserve();
    work.grow_to(body.cost).await?;
    let (json, work) = compute(is_small, move || (parse(body), work)).await?;
    Ok((json?, Arc::new(work)))
}

async fn compute<T: Send + 'static>(is_small: bool, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    if is_small { Ok(work()) } else { tokio::task::spawn_blocking(work).await.map_err(Error::system) }
}

/// Keeps `claim` until the last byte of a response has been sent, or its client has left.
pub fn holding<T: Send + Sync + 'static>(response: Response, claim: Arc<T>) -> Response {
    response.map(|body| Holding { inner: body, claim }.boxed_unsync())
}

/// A body, or one of its frames.
struct Holding<I, T> {
    inner: I,
    claim: Arc<T>,
}

impl<T> AsRef<[u8]> for Holding<Bytes, T> {
    fn as_ref(&self) -> &[u8] {
        &self.inner
    }
}

impl<B, T> Body for Holding<B, T>
where
    B: Body<Data = Bytes, Error = Infallible> + Unpin,
    T: Send + Sync + 'static,
{
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let frame = Pin::new(&mut self.inner).poll_frame(context);
        frame.map_ok(|frame| frame.map_data(|inner| Bytes::from_owner(Holding { inner, claim: self.claim.clone() })))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
