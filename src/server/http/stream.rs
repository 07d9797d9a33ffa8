//! Server-sent events, and lines of JSON.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame};
use serde_json::Value;
use tokio::time::{Instant, Sleep};

use super::failure::{Envelope, Failure};
use crate::server::run::{Run, Update};

/// Events that are ready together are written together, up to this size.
const CHUNK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Frames(pub Vec<u8>);

impl Frames {
    pub fn data(&mut self, value: &Value) {
        self.0.extend(b"data: ");
        // Writing a `Value` to memory cannot fail.
        let _ = serde_json::to_writer(&mut self.0, value);
        self.0.extend(b"\n\n");
    }

    /// An event under the name in its `type`.
    pub fn event(&mut self, value: &Value) {
        self.0.extend(["event: ", value["type"].as_str().unwrap_or_default(), "\n"].concat().bytes());
        self.data(value);
    }

    pub fn line(&mut self, value: &Value) {
        let _ = serde_json::to_writer(&mut self.0, value);
        self.0.push(b'\n');
    }

    pub fn done(&mut self) {
        self.0.extend(b"data: [DONE]\n\n");
    }

    pub fn comment(&mut self) {
        self.0.extend(b":\n\n");
    }
}

/// A dialect's way to write a run.
pub trait Render: Send {
    /// That of a stream.
    fn content_type(&self) -> &'static str {
        "text/event-stream"
    }

    /// The reply to a request that is not streamed.
    fn whole(&mut self, run: &Run) -> Value;

    /// What a stream opens with, while the request may still be queued.
    fn begin(&mut self, _run: &Run, _out: &mut Frames) {}

    fn update(&mut self, run: &Run, update: Update, out: &mut Frames);

    /// What keeps a silent stream alive.
    fn ping(&mut self, out: &mut Frames) {
        out.comment();
    }

    fn fail(&mut self, failure: &Failure, out: &mut Frames) {
        out.data(&failure.body(Envelope::Llama));
    }
}

pub struct EventStream {
    /// Absent once it is over.
    source: Option<(Run, Box<dyn Render>)>,
    out: Frames,
    ping: Option<(Duration, Pin<Box<Sleep>>)>,
}

impl EventStream {
    pub fn new(run: Run, mut render: Box<dyn Render>) -> Self {
        let ping = run.settings.ping.map(|interval| (interval, Box::pin(tokio::time::sleep(interval))));
        let mut out = Frames::default();
        render.begin(&run, &mut out);
        Self { source: Some((run, render)), out, ping }
    }
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Self { source, out, ping } = self.get_mut();
        while let Some((run, render)) = source.as_mut().filter(|_| out.0.len() < CHUNK_BYTES) {
            match run.poll(context) {
                Poll::Ready(Ok(update)) => {
                    render.update(run, update, out);
                    source.take_if(|(run, _)| run.is_done());
                }
                Poll::Ready(Err(error)) => {
                    render.fail(&error.into(), out);
                    *source = None;
                }
                Poll::Pending if !out.0.is_empty() => break,
                Poll::Pending if ping.as_mut().is_some_and(|(_, timer)| timer.as_mut().poll(context).is_ready()) => {
                    render.ping(out);
                }
                Poll::Pending => return Poll::Pending,
            }
        }
        if let Some((interval, timer)) = ping {
            timer.as_mut().reset(Instant::now() + *interval);
        }
        let bytes = std::mem::take(&mut out.0);
        Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(bytes.into()))))
    }
}
