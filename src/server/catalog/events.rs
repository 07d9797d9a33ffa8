//! The events of `/models/sse`.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval};

use crate::server::http::stream::Frames;

/// The stream of a client that is this far behind ends, since it must not miss one.
const MOST_WAITING_EVENTS: usize = 1024;
const PING: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Events(Mutex<Vec<mpsc::Sender<Bytes>>>);

pub fn frame(model: &str, event: &str, data: Option<Value>) -> Bytes {
    let mut message = json!({"model": model, "event": event});
    if let Some(data) = data {
        message["data"] = data;
    }
    let mut frames = Frames::default();
    frames.data(&message);
    frames.0.into()
}

impl Events {
    pub fn publish(&self, model: &str, event: &str, data: Option<Value>) {
        let frame = frame(model, event, data);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|client| client.try_send(frame.clone()).is_ok());
    }

    pub fn subscribe(&self) -> Subscription {
        let (sender, events) = mpsc::channel(MOST_WAITING_EVENTS);
        let mut clients = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        clients.retain(|client| !client.is_closed());
        clients.push(sender);
        Subscription { first: None, events, ping: tokio::time::interval_at(Instant::now() + PING, PING) }
    }
}

pub struct Subscription {
    /// What it gets before any event.
    pub first: Option<Bytes>,
    events: mpsc::Receiver<Bytes>,
    ping: Interval,
}

impl Body for Subscription {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let next = match self.first.take() {
            Some(first) => Poll::Ready(Some(first)),
            None if self.ping.poll_tick(context).is_ready() => Poll::Ready(Some(Bytes::from_static(b":\n\n"))),
            None => self.events.poll_recv(context),
        };
        next.map(|bytes| bytes.map(|bytes| Ok(Frame::data(bytes))))
    }
}
