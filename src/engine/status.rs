//! What the engine shows of itself.

use std::time::Duration;

use super::Timings;
use crate::cache::Usage;
use crate::error::Error;

#[derive(Debug, Clone, Default)]
pub struct Status {
    pub slots: Vec<SlotStatus>,
    /// Requests that wait for a slot.
    pub queued: usize,
    pub usage: Usage,
    pub counters: Counters,
    /// Set once the device is lost. Nothing is served after that.
    pub failure: Option<Error>,
}

#[derive(Debug, Clone, Default)]
pub struct SlotStatus {
    /// The tokens that it held when it was last idle.
    pub tokens: usize,
    /// The id of the request that runs in it, and how far that is.
    pub running: Option<(u64, Timings)>,
}

/// Totals since the start.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counters {
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub prompt_time: Duration,
    pub generated_tokens: u64,
    pub generation_time: Duration,
    pub steps: u64,
    /// The sum over steps of the sequences in them.
    pub sequences_in_steps: u64,
    pub longest_sequence: usize,
    pub preemptions: u64,
    pub drafts: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub encoded_images: u64,
}

impl Counters {
    pub(super) fn add(&mut self, timings: &Timings) {
        self.prompt_tokens += timings.computed as u64;
        self.cached_tokens += timings.cached as u64;
        self.prompt_time += timings.prompt_time;
        self.generated_tokens += timings.generated as u64;
        self.generation_time += timings.generation_time;
        self.drafted_tokens += timings.drafted as u64;
        self.accepted_tokens += timings.accepted as u64;
        self.longest_sequence = self.longest_sequence.max(timings.cells);
    }
}
