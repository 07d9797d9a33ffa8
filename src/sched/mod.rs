//! Admission, batching and preemption. Like the cache it deals in integers only, so a simulation can drive it.
//!
//! The engine's loop is: [`Scheduler::plan`], carry out the cache's actions, run the step, [`Scheduler::complete`],
//! and then for each sequence that has logits [`Scheduler::verify`], and [`Scheduler::push`] or [`Scheduler::finish`].

mod admit;
mod ahead;
mod batch;
mod draft;
// It checks the scheduler's private state, so it is a module of this one.
#[cfg(test)]
#[path = "../testing/simulation.rs"]
mod simulation;
mod slots;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

pub use batch::{Mix, Outcome, SCORED_ROWS, min_pages};
pub use slots::{Slot, SlotReason};

use crate::Token;
use crate::cache::{Cache, Hold, Load, Namespace, SlotId, Tier};

#[derive(Debug, Clone)]
pub struct Config {
    pub slots: usize,
    /// The most rows in a step; at least `slots` and, if images see ahead, one image.
    pub step_rows: usize,
    /// The most drafted tokens in a step.
    pub draft_rows: usize,
    /// The bytes that go to the device between two steps.
    pub transfer_bytes: u64,
    /// Keep nothing beyond what the slots hold.
    pub slots_only: bool,
    /// The share of a prompt that a slot must hold to be chosen for it.
    pub similarity: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// One of a request's completions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SequenceId {
    pub request: RequestId,
    pub index: usize,
}

/// A request as the scheduler sees it. Alone, it fits the pools.
#[derive(Debug, Clone)]
pub struct Job {
    pub id: RequestId,
    pub namespace: Namespace,
    /// Never empty.
    pub prompt: Vec<Token>,
    /// Positions where a later prompt is likely to branch off.
    pub boundaries: Vec<usize>,
    /// More positions at which a recurrent model's steps end, with no checkpoint. A scan's rounding depends on its
    /// chunks, which must not depend on what a checkpoint costs.
    pub chunk_ends: BTreeSet<usize>,
    /// From 1 to the number of slots.
    pub completions: usize,
    pub slot: Option<SlotId>,
    pub reuse: bool,
    pub watched: Watched,
}

/// Cells of a prompt whose results are read as they are computed. The cache has none of those, so it gives no cell
/// from the first of them on.
#[derive(Debug, Clone, Default)]
pub struct Watched {
    pub cells: Range<usize>,
    /// Whether each needs its logits, which a step has for [`SCORED_ROWS`].
    pub scored: bool,
}

/// How much of a prompt the cache gave.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Admission {
    pub slot: SlotId,
    pub reason: SlotReason,
    pub matched: usize,
    pub reused: usize,
    pub tier: Option<Tier>,
}

struct Sequence {
    id: SequenceId,
    slot: SlotId,
    namespace: Namespace,
    /// The prompt and what has been generated, computed or not.
    tokens: Vec<Token>,
    /// Where to take checkpoints, besides the evenly spaced ones.
    stops: BTreeSet<usize>,
    chunk_ends: BTreeSet<usize>,
    /// Where the last message of its prompt ends.
    history: usize,
    reuse: bool,
    /// Those that are yet to be computed.
    watched: Watched,
    /// Whether its reply has begun, so that somebody waits for each next token.
    is_replying: bool,
    /// Kept until the sequence first runs, when it is reported.
    admission: Option<Admission>,
    life: Life,
    /// Guesses at the tokens after `tokens`, for the next step to check.
    drafts: Vec<Token>,
    /// The hold on which guesses are computed.
    trial: Option<Hold>,
    /// The hold on which the step after the one in flight is computed.
    early: Option<Hold>,
    /// How often `tokens` has lost a run, which a follower cannot tell from their number.
    shifts: usize,
    /// The cells of the image whose embeddings are at hand.
    supplied: Range<usize>,
}

impl Sequence {
    fn new(id: SequenceId, slot: SlotId, tokens: Vec<Token>, stops: BTreeSet<usize>) -> Self {
        Self {
            id,
            slot,
            namespace: Namespace::BASE,
            history: tokens.len(),
            tokens,
            stops,
            chunk_ends: BTreeSet::new(),
            reuse: true,
            watched: Watched::default(),
            is_replying: false,
            admission: None,
            life: Life::Waiting,
            drafts: Vec::new(),
            trial: None,
            early: None,
            shifts: Default::default(),
            supplied: 0..0,
        }
    }
}

enum Life {
    /// It has a slot but no pages: it is new or preempted, or another sequence is computing its prefix.
    Waiting,
    Loading(Load),
    Running(Hold),
    /// It starts from the request's first sequence, once that has computed the prompt.
    Unforked,
}

pub struct Scheduler {
    config: Config,
    pub cache: Cache,
    queue: VecDeque<Job>,
    /// Those with a slot, oldest first. The youngest gives way when pages run out.
    active: Vec<Sequence>,
    slots: Vec<Slot>,
    /// The step in flight: each span's sequence and rows.
    in_flight: Vec<(SequenceId, usize)>,
    admissions: Vec<(SequenceId, Admission)>,
    /// A load will get further without any news from outside.
    transferring: bool,
    clock: u64,
    pub preemptions: u64,
    /// The most rows of prompts in a step that also has a decoding sequence. Zero holds them back.
    pub prefill_rows: usize,
    /// If set, only these sequences get rows.
    pub only: Option<Vec<SequenceId>>,
    /// Whether an image's cells attend to each other, and so are computed in one step. Otherwise they are cut as text is.
    pub images_see_ahead: bool,
    /// Whether a sequence stops before each image until [`Self::supply_image`].
    pub awaits_images: bool,
    /// Whether a prompt's step ends where the same prompt would resume from the cache. What follows is then computed in
    /// the same steps both times, which a device needs whose rounding depends on them.
    pub stops_where_resent: bool,
}

impl Scheduler {
    pub fn new(config: Config, cache: Cache) -> Self {
        let slots = (0..config.slots).map(|_| Slot::default()).collect();
        Self {
            prefill_rows: (config.step_rows / 4).max(64),
            only: None,
            images_see_ahead: true,
            awaits_images: false,
            stops_where_resent: false,
            config,
            cache,
            queue: VecDeque::new(),
            active: Vec::new(),
            slots,
            in_flight: Vec::new(),
            admissions: Vec::new(),
            transferring: false,
            clock: 0,
            preemptions: 0,
        }
    }

    pub fn submit(&mut self, job: Job) {
        self.queue.push_back(job);
    }

    /// The requests that wait for a slot.
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Whether `plan` should be called again at once, though it gave no step.
    pub fn is_transferring(&self) -> bool {
        self.transferring
    }

    /// The sequences that have started since the last call.
    pub fn take_admissions(&mut self) -> Vec<(SequenceId, Admission)> {
        std::mem::take(&mut self.admissions)
    }

    /// The sequence of each span of the step in flight.
    pub fn in_flight(&self) -> impl Iterator<Item = SequenceId> {
        self.in_flight.iter().map(|&(id, _)| id)
    }

    fn position(&self, id: SequenceId) -> usize {
        self.active.iter().position(|sequence| sequence.id == id).expect("the sequence is active")
    }

    /// Gives a sequence the token that was sampled from its logits.
    pub fn push(&mut self, id: SequenceId, token: Token) {
        let index = self.position(id);
        self.active[index].tokens.push(token);
        self.active[index].is_replying = true;
    }

    /// Removes a run of a sequence's tokens. Those after it are computed again.
    pub fn shift(&mut self, id: SequenceId, removed: Range<usize>) {
        let index = self.position(id);
        self.suspend(index);
        self.active[index].tokens.drain(removed);
        self.active[index].stops.clear();
        self.active[index].chunk_ends.clear();
        self.active[index].history = self.active[index].tokens.len();
        self.active[index].shifts += 1;
    }

    /// Ends a sequence. What it computed stays cached.
    pub fn finish(&mut self, id: SequenceId) {
        let index = self.position(id);
        self.suspend(index);
        let slot = self.active.remove(index).slot;
        self.vacate(slot);
    }

    /// Ends a request wherever it is. No step is in flight.
    pub fn cancel(&mut self, request: RequestId) {
        self.queue.retain(|job| job.id != request);
        let own: Vec<_> = self.active.iter().map(|sequence| sequence.id).filter(|id| id.request == request).collect();
        // The first sequence goes last, which makes its slot the most recently used.
        for id in own.into_iter().rev() {
            self.finish(id);
        }
    }

    /// Takes a sequence's pages away, leaving its cells in the cache.
    fn suspend(&mut self, index: usize) {
        let sequence = &mut self.active[index];
        sequence.drafts.clear();
        for hold in [sequence.trial.take(), sequence.early.take()].into_iter().flatten() {
            self.cache.release(hold);
        }
        match std::mem::replace(&mut sequence.life, Life::Waiting) {
            Life::Running(hold) => {
                self.slots[sequence.slot.0].tokens = sequence.tokens[..hold.cells()].to_vec();
                self.slots[sequence.slot.0].namespace = sequence.namespace;
                self.cache.commit(hold, sequence.namespace, &sequence.tokens, sequence.slot, sequence.history);
            }
            Life::Loading(load) => self.cache.abandon(load),
            Life::Waiting | Life::Unforked => {}
        }
    }
}
