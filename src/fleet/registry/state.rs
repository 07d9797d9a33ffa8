//! What the registry knows of each model, under its one lock.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{Config, Observer, Served, Status};
use crate::engine::Parked;
use crate::error::{Error, Result};
use crate::fleet::listing::Listing;
use crate::storage::tiers::PerTier;

pub struct Shared<S> {
    pub config: Config,
    pub observer: Observer<S>,
    pub state: Mutex<State<S>>,
    /// Is notified of every change that a thread may be waiting for.
    pub changed: Condvar,
}

impl<S> Shared<S> {
    pub fn lock(&self) -> MutexGuard<'_, State<S>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the observer of each status that has changed, and wakes all who wait.
    pub fn publish(&self, state: &mut State<S>) {
        for entry in state.entries.values_mut() {
            let status = entry.status();
            if status != entry.published {
                (self.observer)(entry.listing.name(), &status, entry.service().map(Arc::as_ref));
                entry.published = status;
            }
        }
        self.changed.notify_all();
    }
}

pub struct State<S> {
    /// By a number that is never used again, since a name may pass to another model.
    pub entries: BTreeMap<u64, Entry<S>>,
    /// The entry that is making room or allocating. Two at once would both count on the same free memory.
    pub allocating: Option<u64>,
    pub is_stopping: bool,
    pub last_number: u64,
}

impl<S> State<S> {
    pub fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// An entry is not removed while it loads, serves or unloads.
    pub fn entry(&mut self, id: u64) -> &mut Entry<S> {
        self.entries.get_mut(&id).expect("it is in use")
    }
}

pub enum Phase<S> {
    Unloaded,
    /// Its engines have stopped, and it can still describe itself.
    Asleep(Arc<S>),
    /// It is being downloaded and read.
    Preparing,
    /// It waits for its turn to allocate, or has it.
    Queued,
    Loaded(Arc<S>),
    Unloading(Arc<S>),
}

/// The caches of a model's replicas while it is not loaded.
pub struct Conversations {
    pub replicas: Vec<Option<Parked>>,
    /// The most tokens in one of them.
    pub context: usize,
}

pub type Sink<S> = Box<dyn FnOnce(Result<Lease<S>>) + Send>;

pub struct Entry<S> {
    pub listing: Arc<Listing<S>>,
    pub phase: Phase<S>,
    pub conversations: Option<Conversations>,
    /// The requests that wait for it, by their numbers.
    pub waiting: BTreeMap<u64, Sink<S>>,
    /// The number of a demand to load it that no request waits for.
    pub demand: Option<u64>,
    pub leases: usize,
    pub last_used: Instant,
    /// What a request has set in place of the listing's idle limit.
    pub keep_alive: Option<Duration>,
    /// It takes no more requests, and is unloaded once it has none.
    pub is_leaving: bool,
    /// The same, for as long as the model that is allocating needs its room.
    pub is_displaced: bool,
    /// Its name means it no longer.
    pub is_withdrawn: bool,
    /// Why its last load failed.
    pub failure: Option<Error>,
    /// What its engines were last told that their tiers may take.
    pub tier_limit: Option<PerTier<u64>>,
    published: Status,
}

impl<S> Entry<S> {
    pub fn new(listing: Listing<S>) -> Self {
        Self {
            listing: Arc::new(listing),
            phase: Phase::Unloaded,
            conversations: None,
            waiting: BTreeMap::new(),
            demand: None,
            leases: 0,
            last_used: Instant::now(),
            keep_alive: None,
            is_leaving: false,
            is_displaced: false,
            is_withdrawn: false,
            failure: None,
            tier_limit: None,
            published: Status::Unloaded,
        }
    }

    pub fn status(&self) -> Status {
        match (&self.phase, &self.failure) {
            (Phase::Loaded(_) | Phase::Unloading(_), _) => Status::Loaded,
            (Phase::Preparing | Phase::Queued, _) => Status::Loading,
            _ if self.wanted_since().is_some() => Status::Loading,
            (Phase::Asleep(_), _) => Status::Sleeping,
            (Phase::Unloaded, Some(error)) => Status::Failed(error.to_string()),
            (Phase::Unloaded, None) => Status::Unloaded,
        }
    }

    /// The number of the earliest request or demand that waits for it.
    pub fn wanted_since(&self) -> Option<u64> {
        self.waiting.keys().next().copied().into_iter().chain(self.demand).min()
    }

    pub fn service(&self) -> Option<&Arc<S>> {
        match &self.phase {
            Phase::Asleep(service) | Phase::Loaded(service) | Phase::Unloading(service) => Some(service),
            Phase::Unloaded | Phase::Preparing | Phase::Queued => None,
        }
    }

    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Unloaded | Phase::Asleep(_))
    }

    pub fn is_loading(&self) -> bool {
        matches!(self.phase, Phase::Preparing | Phase::Queued)
    }

    pub fn holds_weights(&self) -> bool {
        matches!(self.phase, Phase::Loaded(_) | Phase::Unloading(_))
    }

    /// When it falls asleep, unless a request comes first.
    pub fn expiry(&self) -> Option<Instant> {
        let since = if self.leases > 0 { Instant::now() } else { self.last_used };
        let limit = self.keep_alive.or(self.listing.definition.idle_limit)?;
        since.checked_add(limit).filter(|_| self.holds_weights())
    }

    /// Counts a lease for each request that waits, if it takes requests. They are to be handed over without the lock.
    pub fn grant(&mut self, shared: &Arc<Shared<S>>, id: u64) -> Vec<(Sink<S>, Result<Lease<S>>)> {
        let Phase::Loaded(service) = &self.phase else { return Vec::new() };
        if self.is_leaving || self.is_displaced {
            return Vec::new();
        }
        self.demand = None;
        self.leases += self.waiting.len();
        let lease = || Ok(Lease { service: Some(service.clone()), shared: shared.clone(), id });
        std::mem::take(&mut self.waiting).into_values().map(|sink| (sink, lease())).collect()
    }

    pub fn withdraw(&mut self, error: &Error) -> Vec<(Sink<S>, Result<Lease<S>>)> {
        self.is_withdrawn = true;
        self.is_leaving = true;
        self.refuse(error)
    }

    /// As [`Self::grant`], with an error for each.
    pub fn refuse(&mut self, error: &Error) -> Vec<(Sink<S>, Result<Lease<S>>)> {
        self.demand = None;
        std::mem::take(&mut self.waiting).into_values().map(|sink| (sink, Err(error.clone()))).collect()
    }
}

impl<S: Served> Entry<S> {
    pub fn has_lost_its_devices(&self) -> bool {
        matches!(&self.phase, Phase::Loaded(service) if service.engines().iter().all(|engine| engine.has_failed()))
    }
}

pub fn hand_over<S>(answers: Vec<(Sink<S>, Result<Lease<S>>)>) {
    for (sink, answer) in answers {
        sink(answer);
    }
}

/// A model stays loaded for as long as one of these exists.
pub struct Lease<S> {
    /// Absent only while it is dropped, so that the last one does not keep an unloaded model's memory.
    service: Option<Arc<S>>,
    shared: Arc<Shared<S>>,
    id: u64,
}

impl<S> Lease<S> {
    pub fn service(&self) -> Arc<S> {
        self.service.clone().expect("it is not being dropped")
    }
}

impl<S> Drop for Lease<S> {
    fn drop(&mut self) {
        self.service = None;
        let mut state = self.shared.lock();
        let entry = state.entry(self.id);
        entry.leases -= 1;
        entry.last_used = Instant::now();
        let is_awaited = entry.is_leaving || entry.is_displaced || entry.expiry().is_some();
        if entry.leases == 0 && (is_awaited || self.shared.config.is_router) {
            self.shared.changed.notify_all();
        }
    }
}
