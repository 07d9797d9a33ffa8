//! What the engine shows of itself.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::request::{Finish, Timings};
use crate::cache::{Tier, Usage};
use crate::error::{Error, ErrorKind};
use crate::sched::{Admission, SlotReason};

const RECENT_REQUESTS: usize = 20;

#[derive(Debug, Clone, Default)]
pub struct Status {
    pub slots: Vec<SlotStatus>,
    /// Requests that wait for a slot.
    pub queued: usize,
    pub usage: Usage,
    pub counters: Counters,
    /// Set once the device is lost. Nothing is served after that.
    pub failure: Option<Error>,
    /// The latest last.
    pub recent: VecDeque<Served>,
}

impl Status {
    pub(super) fn note(&mut self, served: Served) {
        tracing::info!("{served}");
        if self.recent.len() == RECENT_REQUESTS {
            self.recent.pop_front();
        }
        self.recent.push_back(served);
    }
}

/// Why an engine no longer answers.
pub fn why_stopped(status: &Mutex<Status>) -> Error {
    status.lock().unwrap_or_else(PoisonError::into_inner).failure.clone().unwrap_or_else(stopping)
}

pub fn stopping() -> Error {
    Error::new(ErrorKind::Unavailable, "the engine has stopped")
}

/// How much of a request's prompt the cache gave, and why not more.
#[derive(Debug, Clone, Copy)]
pub struct Served {
    pub id: u64,
    pub prompt_tokens: usize,
    pub admission: Admission,
    pub shortfall: &'static str,
}

impl Served {
    pub(super) fn new(id: u64, prompt_tokens: usize, admission: Admission, cache_prompt: bool) -> Self {
        let Admission { matched, reused, .. } = admission;
        let shortfall = match matched - reused {
            _ if !cache_prompt => "cache_prompt is off",
            0 if matched == 0 => "the cache has nothing with this beginning",
            0 => "the rest is new",
            _ if reused + 1 == prompt_tokens => "the last token is computed for its logits",
            _ => "the state after that is evicted or was never a checkpoint",
        };
        Self { id, prompt_tokens, admission, shortfall }
    }
}

impl fmt::Display for Served {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { id, prompt_tokens, admission: Admission { slot, reason, matched, reused, tier }, shortfall } = self;
        let reason = match reason {
            SlotReason::Requested => "as asked",
            SlotReason::LongestPrefix => "longest prefix",
            SlotReason::LeastRecentlyUsed => "least recently used",
        };
        let tier = match tier {
            Some(Tier::Device) => " from the device",
            Some(Tier::Ram) => " from RAM",
            Some(Tier::Disk) => " from disk",
            None => "",
        };
        write!(out, "request {id} started in slot {} ({reason}): {prompt_tokens} prompt tokens, ", slot.0)?;
        write!(out, "{matched} seen before, {reused} reused{tier}; {shortfall}")
    }
}

/// Logs the end of a completion. Without a `finish`, it has failed with `error` or its client has left.
pub(super) fn log_end(id: Option<u64>, timings: &Timings, finish: Option<&Finish>, error: Option<&Error>) {
    let reason = match (finish, error) {
        (Some(Finish::End), _) => "the model finished".into(),
        (Some(Finish::Stop(_)), _) => "a stop string came".into(),
        (Some(Finish::MaxTokens), _) => "it reached its limit".into(),
        (Some(Finish::ContextFull), _) => "the context is full".into(),
        (None, Some(error)) => format!("it failed: {error}"),
        (None, None) => "the client stopped it".into(),
    };
    let Some(id) = id else { return tracing::info!("a request ended before it had a slot: {reason}") };
    let Timings { cached, computed, prompt_time, generated, generation_time, drafted, accepted, .. } = *timings;
    let rate = |tokens: usize, time: Duration| match tokens as f64 / time.as_secs_f64() {
        rate if rate.is_normal() => format!(" at {rate:.1} a second"),
        _ => String::new(),
    };
    let reading = rate(computed, prompt_time);
    // The first token comes from the prompt's last step.
    let writing = rate(generated.saturating_sub(1), generation_time);
    let drafts = if drafted > 0 { format!(", {accepted} of {drafted} drafted tokens accepted") } else { String::new() };
    tracing::info!(
        "request {id} ended: {cached} prompt tokens reused, {computed} computed{reading}, \
         {generated} written{writing}{drafts}; {reason}"
    );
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
    /// Those that were submitted before the step before them was read, and more such that were thrown away.
    pub early_steps: u64,
    pub wasted_steps: u64,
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
