//! What other threads ask of the engine's thread, which carries it out between two steps.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use super::boundaries::Boundaries;
use super::generation::Generation;
use super::readout::Readout;
use super::request::{EmbeddingJob, Event, Request};
use super::runner::{ModelRole, ParkedRunner};
use super::status::{Counters, Status};
use crate::Token;
use crate::cache::{BlobId, Namespace, SlotId, Snapshot, StoredPage};
use crate::media::Image;
use crate::sched::{Job, RequestId, SequenceId};
use crate::storage::Page;
use crate::storage::tiers::PerTier;
use crate::text::Tokenizer;

pub enum Command {
    Submit(Job, Box<Generation>),
    Embed(EmbeddingJob),
    Cancel(RequestId),
    /// Empties the slots and the cache, and answers whether it could: no request may be open.
    Flush(Sender<bool>),
    /// Waits until the slot is idle, and then comes before any request that waits for it.
    Slot(SlotId, SlotCommand),
    /// Answers with the bytes of each pinned page, or with none if they cannot be read.
    Export(Vec<(ModelRole, StoredPage<BlobId>, Sender<Option<Page>>)>),
    /// Releases what [`SlotCommand::Snapshot`] pinned.
    Unpin(Vec<Snapshot<BlobId>>),
    /// The disk has read a page, or has failed to.
    Fetched(ModelRole, BlobId, Option<Page>),
    /// A grammar has looked at a token of this sequence, which may be waiting for that.
    Checked(SequenceId),
    /// An image's embeddings, or why there are none.
    Encoded(Image, crate::Result<Vec<f32>>),
    /// The first command, if any: what an earlier engine's runners left, and its totals.
    Wake(Vec<ParkedRunner>, Counters),
    /// The size of each runner's tiers.
    Limit(Vec<PerTier<u64>>),
    Stop,
}

/// Turns requests into commands, on any thread.
#[derive(Clone)]
pub struct Submitter {
    pub commands: Sender<Command>,
    pub status: Arc<Mutex<Status>>,
    pub tokenizer: Arc<Tokenizer>,
    pub boundary_spacing: usize,
    pub next_request: Arc<AtomicU64>,
}

impl Submitter {
    pub fn next_id(&self) -> RequestId {
        RequestId(self.next_request.fetch_add(1, Ordering::Relaxed))
    }

    /// For a request that has been checked. `open` is held for as long as it runs.
    pub fn command(
        &self,
        id: RequestId,
        request: Request,
        sink: Box<dyn FnMut(Event) + Send>,
        open: Arc<()>,
    ) -> Command {
        let boundaries = Boundaries::find(&request.prompt, &self.tokenizer);
        let job = Job {
            id,
            namespace: request.adapters.as_ref().map(|adapters| adapters.namespace).unwrap_or_default(),
            prompt: request.prompt.clone(),
            boundaries: boundaries.spaced(self.boundary_spacing).positions().collect(),
            chunk_ends: boundaries.positions().collect(),
            completions: request.samplers.len(),
            slot: request.slot.map(SlotId),
            reuse: request.cache_prompt,
            watched: request.readout.as_ref().map(Readout::watched).unwrap_or_default(),
        };
        let commands = self.commands.clone();
        let on_checked = Arc::new(move |id| drop(commands.send(Command::Checked(id))));
        let generation = Generation::new(request, sink, open, self.status.clone(), on_checked);
        Command::Submit(job, Box::new(generation))
    }
}

/// Each model's state of a slot, pinned; or what the slot holds, if the cache has had to drop some of their state.
pub type Snapshots = Result<Vec<Snapshot<BlobId>>, (Namespace, Vec<Token>)>;

pub enum SlotCommand {
    /// Answers with the number of tokens that the slot held.
    Erase(Sender<usize>),
    Snapshot(Sender<Snapshots>),
    /// Takes each model's state.
    Restore(Vec<Snapshot<Page>>, Sender<()>),
}
