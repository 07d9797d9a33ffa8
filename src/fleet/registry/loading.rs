//! One load, on a thread of its own, so that a download holds up no other model.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Instant;

use super::state::{Phase, Shared, State, hand_over};
use super::{Served, stopping};
use crate::backend::cpu::host;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::fleet::load::Neighbours;

pub struct Load<S> {
    pub shared: Arc<Shared<S>>,
    pub id: u64,
}

impl<S: Served> Load<S> {
    pub fn run(&self) {
        let listing = self.shared.lock().entry(self.id).listing.clone();
        let span = self.shared.config.is_router.then(|| tracing::info_span!("model", name = %listing.name()));
        let _log = span.map(tracing::Span::entered);
        let outcome = catch_unwind(AssertUnwindSafe(|| (listing.loader)(&listing, self)));
        self.finish(outcome.unwrap_or_else(|_| Err(Error::system("the loader has crashed"))));
    }

    pub fn finish(&self, outcome: Result<S>) {
        let mut state = self.shared.lock();
        let has_given_up = state.allocating != Some(self.id) && matches!(state.entry(self.id).phase, Phase::Queued);
        self.end_turn(&mut state);
        let entry = state.entry(self.id);
        let answers = match outcome {
            Ok(service) => {
                let parked = entry.conversations.take().into_iter().flat_map(|kept| kept.replicas);
                for (engine, parked) in service.engines().iter().zip(parked) {
                    if let Some(parked) = parked {
                        engine.wake(parked);
                    }
                }
                entry.phase = Phase::Loaded(Arc::new(service));
                entry.last_used = Instant::now();
                entry.tier_limit = None;
                entry.failure = None;
                // Those who have waited for it are served, even if it is to leave afterwards.
                let is_leaving = std::mem::take(&mut entry.is_leaving);
                let answers = entry.grant(&self.shared, self.id);
                entry.is_leaving = is_leaving;
                answers
            }
            // Nobody wanted it any more. Whoever has come since starts another load.
            Err(_) if has_given_up => {
                entry.phase = Phase::Unloaded;
                Vec::new()
            }
            Err(error) => {
                entry.phase = Phase::Unloaded;
                let error = if self.shared.config.is_router {
                    tracing::error!("cannot load the model: {error}");
                    Error::system(format_args!("cannot load {}: {error}", entry.listing.name()))
                } else {
                    error
                };
                entry.failure = Some(error.clone());
                entry.refuse(&error)
            }
        };
        self.shared.publish(&mut state);
        drop(state);
        hand_over(answers);
    }

    fn end_turn(&self, state: &mut State<S>) {
        if state.allocating.take_if(|id| *id == self.id).is_some() {
            displace(state, None);
        }
    }

    /// Waits until `is_done`. If nobody wants the model by then, it gives up its turn and fails.
    fn wait_until(&self, mut is_done: impl FnMut(&mut State<S>) -> bool) -> Result<MutexGuard<'_, State<S>>> {
        let mut state = self.shared.lock();
        loop {
            if state.is_stopping {
                return Err(stopping());
            }
            if state.entry(self.id).wanted_since().is_none() {
                self.end_turn(&mut state);
                return Err(Error::new(ErrorKind::Unavailable, "no request waits for the model"));
            }
            if is_done(&mut state) {
                return Ok(state);
            }
            state = self.shared.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Loads take turns in the order in which their requests came.
    fn take_turn(&self) -> Result<()> {
        self.shared.lock().entry(self.id).phase = Phase::Queued;
        let is_first = |state: &mut State<S>| {
            let queued = state.entries.iter().filter(|(_, entry)| matches!(entry.phase, Phase::Queued));
            let first = queued.filter_map(|(&id, entry)| Some((entry.wanted_since()?, id))).min();
            state.allocating.is_none() && first.is_some_and(|(_, id)| id == self.id)
        };
        self.wait_until(is_first)?.allocating = Some(self.id);
        Ok(())
    }

    /// Has the least recently used idle model unloaded. While all are busy, one of them takes no new requests, or a
    /// steady stream of those would keep this model out for good.
    fn wait_for_fewer_than(&self, loaded: usize) -> Result<()> {
        let has_fewer = |state: &mut State<S>| {
            if count_loaded(state) < loaded {
                displace(state, None);
                self.shared.changed.notify_all();
                return true;
            }
            let candidates = state.entries.iter().filter(|(_, entry)| entry.holds_weights());
            let first = candidates.min_by_key(|(_, entry)| {
                let is_going = matches!(entry.phase, Phase::Unloading(_));
                (!is_going, entry.leases > 0, !entry.is_leaving, !entry.is_displaced, entry.last_used)
            });
            let first = first.map(|(&id, _)| id);
            if displace(state, first) {
                self.shared.changed.notify_all();
            }
            false
        };
        self.wait_until(has_fewer).map(drop)
    }
}

fn count_loaded<S>(state: &State<S>) -> usize {
    state.entries.values().filter(|entry| entry.holds_weights()).count()
}

/// Returns whether that is a change.
fn displace<S>(state: &mut State<S>, chosen: Option<u64>) -> bool {
    let mut has_changed = false;
    for (&id, entry) in &mut state.entries {
        has_changed |= entry.is_displaced != (chosen == Some(id));
        entry.is_displaced = chosen == Some(id);
    }
    has_changed
}

impl<S: Served> Neighbours for Load<S> {
    fn make_room(&self, fits: &dyn Fn(u64) -> Result<bool>) -> Result<()> {
        let config = &self.shared.config;
        self.take_turn()?;
        loop {
            let loaded = count_loaded(&self.shared.lock());
            let has_place = config.most_loaded.is_none_or(|most| loaded < most);
            if loaded == 0 || (has_place && fits(config.margin_bytes)?) {
                return Ok(());
            }
            self.wait_for_fewer_than(loaded)?;
        }
    }

    fn promised_host_bytes(&self) -> u64 {
        let state = self.shared.lock();
        let loaded = state.entries.values().filter(|entry| entry.holds_weights()).filter_map(|entry| entry.service());
        let unfilled = loaded.flat_map(|service| service.engines()).map(Engine::unfilled_host_bytes);
        unfilled.reduce(u64::saturating_add).map_or(0, |bytes| bytes + host::mapped_memory())
    }

    fn earlier_context(&self) -> Option<usize> {
        self.shared.lock().entry(self.id).conversations.as_ref().map(|kept| kept.context)
    }
}
