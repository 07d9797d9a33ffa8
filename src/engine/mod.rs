//! The thread that owns a scheduler and its backend, and the handle that the rest of the program talks to it through.

mod adapters;
mod boundaries;
mod checker;
mod command;
mod draft;
mod embed;
mod embedder;
mod generation;
mod images;
mod park;
mod prefill;
mod readout;
mod request;
mod runner;
mod shared_cache;
mod slots;
mod start;
mod status;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;

pub use adapters::{AdapterScales, AdapterSet, MAX_ADAPTERS};
use command::Command;
pub use draft::options::{MTP, NGRAM, SIMPLE};
pub use draft::{DraftOptions, Synthetic, check_vocabularies};
pub use embed::MAX_INPUTS;
pub use park::Parked;
pub use readout::{Delivery, Readout};
pub use request::*;
use runner::ModelRunner;
use shared_cache::SharedCache;
pub use start::{Companions, DraftSource, Source};
pub use status::{Served, SlotStatus, Status};

use crate::Token;
use crate::cache::{Cache, SlotId};
use crate::error::{Context, Error, ErrorKind, Result, ensure};
use crate::gguf::FileVersion;
use crate::media::{Image, ImageReader};
use crate::models::Embedding;
use crate::sched::RequestId;
use crate::storage::identity::Identity;
use crate::text::Tokenizer;

/// The most requests that may be running or waiting. One more is refused at once.
pub const MAX_REQUESTS: usize = 1024;

/// Dropping it stops the engine, as [`Engine::stop`] does.
pub struct Engine {
    commands: mpsc::Sender<Command>,
    thread: Mutex<Option<JoinHandle<Option<Vec<ModelRunner>>>>>,
    status: Arc<Mutex<Status>>,
    shared_cache: Arc<SharedCache>,
    /// Each open request has a clone.
    open: Arc<()>,
    submitter: command::Submitter,
    tokenizer: Arc<Tokenizer>,
    /// If state may be stored, the target's and then a draft model's.
    identities: Vec<Identity>,
    /// Of all the files that it reads.
    versions: Vec<FileVersion>,
    footprint: park::Footprint,
    images: Option<ImageReader>,
    embedding: Option<Embedding>,
    is_encoder: bool,
    pub adapters: Arc<AdapterSet>,
    draft_kinds: String,
    /// What a draft model or head takes in memory when its cache is full, beyond the weights that it shares.
    pub draft_bytes: u64,
    vocabulary: usize,
    context: usize,
    slots: usize,
}

impl Engine {
    /// The most tokens in one sequence, prompt and reply together.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    pub fn drafts(&self) -> bool {
        self.draft_kinds != "none"
    }

    /// As `--spec-type` names them.
    pub fn draft_kinds(&self) -> &str {
        &self.draft_kinds
    }

    pub fn takes_images(&self) -> bool {
        self.images.is_some()
    }

    /// Decodes an image for a request, on the caller's thread.
    pub fn read_image(&self, bytes: &[u8]) -> Result<Image> {
        let refusal = "image input is not supported: start the server with the model's projector (--mmproj)";
        self.images.as_ref().context(|| refusal)?.read(bytes)
    }

    /// As of the last step. It never waits for the engine.
    pub fn status(&self) -> Status {
        self.status.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn has_failed(&self) -> bool {
        self.status.lock().unwrap_or_else(PoisonError::into_inner).failure.is_some()
    }

    /// As [`SharedCache::ask`].
    pub fn ask_cache<T, Q>(&self, question: Q) -> impl FnOnce() -> T + use<T, Q>
    where
        T: Default + Send + 'static,
        Q: FnOnce(&Cache) -> T + Send + 'static,
    {
        self.shared_cache.ask(question)
    }

    /// Checks a request and queues it. `sink` is called on the engine's thread, so it must not block. Its last event
    /// is each completion's [`Event::Done`] or one [`Event::Failed`], unless the request is cancelled first.
    pub fn submit(&self, mut request: Request, sink: impl FnMut(Event) + Send + 'static) -> Result<Submission> {
        self.check(&request)?;
        request.adapters.get_or_insert_with(|| self.adapters.defaults());
        let (id, open) = self.open_request()?;
        self.send(self.submitter.command(id, request, Box::new(sink), open))?;
        Ok(Submission { id, commands: self.commands.clone() })
    }

    /// A new request's id, and what it holds for as long as it is open.
    fn open_request(&self) -> Result<(RequestId, Arc<()>)> {
        let open = self.open.clone();
        if Arc::strong_count(&open) > MAX_REQUESTS + 1 {
            let message = format_args!("{MAX_REQUESTS} requests are open already: try again later");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok((self.submitter.next_id(), open))
    }

    fn check(&self, request: &Request) -> Result<()> {
        let prompt_tokens = request.prompt.len();
        let completions = request.samplers.len();
        ensure!(!self.is_encoder, "this model is an encoder, which embeds or ranks text and cannot generate any");
        request.slot.map(|slot| self.slot(slot)).transpose()?;
        ensure!(prompt_tokens > 0, "the prompt is empty");
        let Self { context, slots, vocabulary, .. } = *self;
        if prompt_tokens >= context {
            return Err(Error::too_long(prompt_tokens, context));
        }
        let mut index = 0;
        for run in request.prompt.chunk_by(|a, b| a.is_media() && b.is_media()) {
            let Token(token) = run[0];
            let ends_prompt = index + run.len() == prompt_tokens;
            let is_image = !ends_prompt && request.images.iter().any(|image| image.media() == run);
            let known = is_image || (token as usize) < vocabulary;
            ensure!(known, "token {token} at index {index} is outside the vocabulary of {vocabulary}");
            index += run.len();
        }
        ensure!((1..=slots).contains(&completions), "{completions} completions need as many slots, and -np is {slots}");
        Ok(())
    }

    fn slot(&self, index: usize) -> Result<SlotId> {
        ensure!(index < self.slots, "Invalid slot ID {index}: the slots are 0 to {}", self.slots - 1);
        Ok(SlotId(index))
    }

    /// Why it no longer answers.
    pub fn stopped(&self) -> Error {
        status::why_stopped(&self.status)
    }

    fn send(&self, command: Command) -> Result<()> {
        self.commands.send(command).map_err(|_| self.stopped())
    }

    /// Ends every request, writes the disk tier, and waits for both.
    pub fn stop(&self) {
        self.end_thread();
    }

    /// Returns the runners, unless it has failed or has been stopped before.
    fn end_thread(&self) -> Option<Vec<ModelRunner>> {
        let _ = self.send(Command::Stop);
        self.thread.lock().unwrap_or_else(PoisonError::into_inner).take()?.join().ok()?
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Dropping it cancels the request within a step. What was computed stays cached.
pub struct Submission {
    id: RequestId,
    commands: mpsc::Sender<Command>,
}

impl Submission {
    /// Counts up from 0.
    pub fn id(&self) -> u64 {
        self.id.0
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Cancel(self.id));
    }
}
