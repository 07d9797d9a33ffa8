//! The thread that starts loads, unloads models and keeps their tiers within the budget.

use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::loading::Load;
use super::state::{Conversations, Phase, Shared, State, hand_over};
use super::{Served, budget, stopping};
use crate::engine::Engine;
use crate::error::Error;
use crate::storage::UnusedTiers;

/// How often the budget is shared out while a model works, and how long the keeper waits at other times.
const BUSY_PAUSE: Duration = Duration::from_millis(250);
const IDLE_PAUSE: Duration = Duration::from_secs(60);
/// An engine goes on writing its disk tier for a while after its last request.
const SETTLING: Duration = Duration::from_secs(10);
/// Templates recurse, and a loader tries them out.
const LOADER_STACK_BYTES: usize = 16 << 20;

pub struct Keeper<S> {
    shared: Arc<Shared<S>>,
    /// Absent from when a model is loaded or unloaded until they are looked for again.
    unused_tiers: Option<UnusedTiers>,
}

/// Returns once the registry is stopping and no model is loaded.
pub fn run<S: Served>(shared: &Arc<Shared<S>>) {
    let mut keeper = Keeper { shared: shared.clone(), unused_tiers: None };
    let mut state = shared.lock();
    while !state.is_stopping {
        if let Some(id) = keeper.next_to_unload(&state) {
            keeper.unload(state, id);
        } else if let Some(id) = next_to_load(&state) {
            keeper.start_load(state, id);
        } else {
            let mut answers = Vec::new();
            for (&id, entry) in &mut state.entries {
                answers.extend(entry.grant(shared, id));
            }
            if answers.is_empty() {
                keeper.tidy(&mut state);
                let pause = keeper.pause(&state);
                state = shared.changed.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
                continue;
            }
            drop(state);
            hand_over(answers);
        }
        state = shared.lock();
    }
    let services: Vec<_> = state.entries.values().filter_map(|entry| entry.service().cloned()).collect();
    let answers = state.entries.values_mut().flat_map(|entry| entry.refuse(&stopping())).collect();
    drop(state);
    hand_over(answers);
    std::thread::scope(|scope| {
        for engine in services.iter().flat_map(|service| service.engines()) {
            scope.spawn(|| engine.stop());
        }
    });
}

fn next_to_load<S>(state: &State<S>) -> Option<u64> {
    // An earlier model of the same name may still have the disk tier open.
    let is_blocked = |name| state.entries.values().any(|other| !other.is_at_rest() && other.listing.name() == name);
    let mut wanted = state.entries.iter().filter(|(_, entry)| entry.is_at_rest() && entry.wanted_since().is_some());
    wanted.find(|(_, entry)| !is_blocked(entry.listing.name())).map(|(&id, _)| id)
}

impl<S: Served> Keeper<S> {
    fn next_to_unload(&self, state: &State<S>) -> Option<u64> {
        let mut idle = state.entries.iter().filter(|(_, entry)| entry.holds_weights() && entry.leases == 0);
        let found = idle.find(|(_, entry)| {
            let has_expired = entry.expiry().is_some_and(|time| time <= Instant::now());
            entry.is_leaving || entry.is_displaced || (has_expired && entry.waiting.is_empty())
        });
        found.map(|(&id, _)| id)
    }

    fn unload(&mut self, mut state: MutexGuard<State<S>>, id: u64) {
        let entry = state.entry(id);
        let service = entry.service().cloned().expect("it is loaded");
        entry.phase = Phase::Unloading(service.clone());
        let name = entry.listing.name().to_owned();
        drop(state);

        let engines = service.engines();
        let context = engines.iter().map(Engine::context).min().unwrap_or_default();
        let replicas: Vec<_> = engines.iter().map(Engine::park).collect();
        let is_kept = replicas.iter().any(Option::is_some);

        let mut state = self.shared.lock();
        let entry = state.entry(id);
        let sleeps = is_kept && !(self.shared.config.is_router && (entry.is_leaving || entry.is_displaced));
        entry.conversations = is_kept.then_some(Conversations { replicas, context });
        entry.phase = if sleeps { Phase::Asleep(service.clone()) } else { Phase::Unloaded };
        drop(service);
        entry.is_leaving = false;
        entry.is_displaced = false;
        if entry.waiting.is_empty() {
            entry.keep_alive = None;
        }
        tracing::info!("{name} {}", if sleeps { "sleeps" } else { "is unloaded" });
        self.unused_tiers = None;
        self.shared.publish(&mut state);
    }

    fn start_load(&mut self, mut state: MutexGuard<State<S>>, id: u64) {
        state.entry(id).phase = Phase::Preparing;
        state.entry(id).is_leaving = false;
        drop(state);
        self.unused_tiers = None;
        let load = || Load { shared: self.shared.clone(), id };
        let own = load();
        let thread = std::thread::Builder::new().name("load".into()).stack_size(LOADER_STACK_BYTES);
        if let Err(error) = thread.spawn(move || own.run()) {
            load().finish(Err(Error::system(format_args!("cannot start a thread: {error}"))));
        }
    }

    fn tidy(&mut self, state: &mut State<S>) {
        state.entries.retain(|_, entry| !(entry.is_withdrawn && entry.is_at_rest()));
        let config = &self.shared.config;
        if !config.is_router {
            return;
        }
        let left = budget::share_out(state, config.tiers);
        // Looking into a folder locks it, which would fail a load that opens it.
        if let Some(root) = &config.disk
            && !state.entries.values().any(|entry| entry.is_loading())
        {
            self.unused_tiers.get_or_insert_with(|| UnusedTiers::find(root)).trim(left.disk);
        }
    }

    fn pause(&self, state: &State<S>) -> Duration {
        let loaded = || state.entries.values().filter(|entry| entry.holds_weights());
        let is_busy = loaded().any(|entry| entry.leases > 0 || entry.last_used.elapsed() < SETTLING);
        let longest = if is_busy && self.shared.config.is_router { BUSY_PAUSE } else { IDLE_PAUSE };
        let expiries = loaded().filter(|entry| entry.leases == 0).filter_map(|entry| entry.expiry());
        expiries.map(|time| time.saturating_duration_since(Instant::now())).fold(longest, Duration::min)
    }
}
