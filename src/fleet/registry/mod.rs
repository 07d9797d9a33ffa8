//! A server's models: which there are, which are loaded, and which gives way to the next.
//!
//! A request takes a [`Lease`], and waits for it if its model is not loaded. A model that is unloaded keeps its cache.

mod budget;
mod keeper;
mod loading;
mod state;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use self::state::Lease;
use self::state::{Entry, Phase, Shared, State, hand_over};
use super::listing::Listing;
use crate::engine::{Engine, Parked};
use crate::error::{Error, ErrorKind, Result};
use crate::hub::stores::by_name;
use crate::storage::tiers::PerTier;

/// The most names in the error for an unknown one.
const MOST_NAMES: usize = 100;

/// What a loader makes of a model.
pub trait Served: Send + Sync + 'static {
    fn engines(&self) -> &[Engine];
}

#[derive(Debug, Clone, Default)]
pub struct Config {
    /// Otherwise there is one model, which answers to any name.
    pub is_router: bool,
    pub most_loaded: Option<usize>,
    /// What is to stay free on a model's main device, if others are loaded beside it.
    pub margin_bytes: u64,
    /// For all of a router's models together.
    pub tiers: PerTier<u64>,
    /// The folder that their disk tiers are in.
    pub disk: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Status {
    Unloaded,
    /// It is unloaded, for this reason.
    Failed(String),
    Loading,
    Loaded,
    Sleeping,
}

/// Is told of each new status of a model, with the registry locked.
pub type Observer<S> = Box<dyn Fn(&str, &Status, Option<&S>) + Send + Sync>;

/// A model at one moment.
pub struct Snapshot<S> {
    id: u64,
    pub listing: Arc<Listing<S>>,
    pub status: Status,
    /// If it is loaded or asleep. Nothing keeps its engines running.
    pub service: Option<Arc<S>>,
    pub requests: usize,
    /// When it falls asleep, unless a request comes first.
    pub expiry: Option<Instant>,
    /// What its conversations take while it is not loaded.
    pub parked_bytes: u64,
}

impl<S> Snapshot<S> {
    fn new(id: u64, entry: &Entry<S>) -> Self {
        let parked = entry.conversations.iter().flat_map(|kept| &kept.replicas).flatten();
        Self {
            id,
            listing: entry.listing.clone(),
            status: entry.status(),
            service: entry.service().cloned(),
            requests: entry.leases + entry.waiting.len(),
            expiry: entry.expiry(),
            parked_bytes: parked.map(Parked::ram_bytes).sum(),
        }
    }

    pub fn is_running(&self) -> bool {
        !matches!(self.status, Status::Unloaded | Status::Failed(_))
    }
}

pub struct Registry<S> {
    shared: Arc<Shared<S>>,
    keeper: Mutex<Option<JoinHandle<()>>>,
}

fn stopping() -> Error {
    Error::new(ErrorKind::Unavailable, "the server is stopping")
}

fn withdrawn() -> Error {
    Error::new(ErrorKind::Unavailable, "the model has just been changed or removed: try again")
}

impl<S: Served> Registry<S> {
    pub fn start(config: Config, observer: Observer<S>) -> Result<Self> {
        let state = State { entries: BTreeMap::new(), allocating: None, is_stopping: false, last_number: 0 };
        let shared = Arc::new(Shared { config, observer, state: Mutex::new(state), changed: Condvar::new() });
        let own = shared.clone();
        let keeper = std::thread::Builder::new().name("models".into()).spawn(move || keeper::run(&own));
        let keeper = keeper.map_err(|error| Error::system(format_args!("cannot start a thread: {error}")))?;
        Ok(Self { shared, keeper: Mutex::new(Some(keeper)) })
    }

    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    /// Makes these the models, and returns whether that is a change. One that is in use and has changed or gone is
    /// unloaded if `unloads`, and otherwise left as it is.
    pub fn set_listings(&self, mut listings: Vec<Listing<S>>, unloads: bool) -> bool {
        let mut state = self.shared.lock();
        let mut answers = Vec::new();
        let mut has_changed = false;
        for entry in state.entries.values_mut().filter(|entry| !entry.is_withdrawn) {
            let index = listings.iter().position(|listing| listing.name() == entry.listing.name());
            let is_same = index.is_some_and(|index| listings[index].is_same_as(&entry.listing));
            let is_in_use = !entry.is_at_rest() || entry.wanted_since().is_some();
            if is_same || (is_in_use && !unloads) {
                index.map(|index| listings.remove(index));
                continue;
            }
            has_changed = true;
            // Its conversations stay. An engine takes them only if its own files are what they were.
            if let Some(index) = index
                && !is_in_use
                && listings[index].definition.flags == entry.listing.definition.flags
            {
                entry.listing = Arc::new(listings.remove(index));
                entry.failure = None;
                continue;
            }
            answers.extend(entry.withdraw(&withdrawn()));
        }
        for listing in listings {
            has_changed = true;
            let id = state.number();
            state.entries.insert(id, Entry::new(listing));
        }
        self.shared.publish(&mut state);
        drop(state);
        hand_over(answers);
        has_changed
    }

    /// In the order of their names.
    pub fn all(&self) -> Vec<Snapshot<S>> {
        let state = self.shared.lock();
        let listed = state.entries.iter().filter(|(_, entry)| !entry.is_withdrawn);
        let mut all: Vec<_> = listed.map(|(&id, entry)| Snapshot::new(id, entry)).collect();
        all.sort_by(|a, b| a.listing.name().cmp(b.listing.name()));
        all
    }

    /// A name is only ever looked up: it is no path and no repository.
    pub fn find(&self, name: &str) -> Result<Snapshot<S>> {
        let mut all = self.all();
        let index = if self.config().is_router {
            let found =
                by_name(all.iter(), name, |one| (&one.listing.definition.name, &one.listing.definition.aliases));
            found.and_then(|found| all.iter().position(|one| one.id == found.id))
        } else {
            all.first().map(|_| 0)
        };
        index.map(|index| all.swap_remove(index)).ok_or_else(|| unknown(name, &all))
    }

    /// Gives `sink` a lease or the reason for none, at once or from another thread, unless the result is dropped first.
    /// `keep_alive` replaces the model's idle limit until it is unloaded.
    pub fn lease(
        &self,
        model: &Snapshot<S>,
        keep_alive: Option<Duration>,
        sink: impl FnOnce(Result<Lease<S>>) + Send + 'static,
    ) -> Result<Waiting<S>> {
        let mut state = self.shared.lock();
        if state.is_stopping {
            return Err(stopping());
        }
        let number = state.number();
        let entry = state.entries.get_mut(&model.id).filter(|entry| !entry.is_withdrawn).ok_or_else(withdrawn)?;
        entry.keep_alive = keep_alive.or(entry.keep_alive);
        entry.is_leaving |= self.config().is_router && entry.has_lost_its_devices();
        entry.waiting.insert(number, Box::new(sink));
        let answers = entry.grant(&self.shared, model.id);
        if answers.is_empty() {
            self.shared.publish(&mut state);
        } else if self.config().is_router {
            self.shared.changed.notify_all();
        }
        drop(state);
        hand_over(answers);
        Ok(Waiting { shared: self.shared.clone(), id: model.id, number })
    }

    /// Starts to load it.
    pub fn load(&self, model: &Snapshot<S>) {
        let number = self.shared.lock().number();
        self.change(model, |entry| entry.demand = entry.demand.or(Some(number)));
    }

    /// Unloads it once it has served the requests that it has. A server's only model sleeps.
    pub fn unload(&self, model: &Snapshot<S>) {
        self.change(model, |entry| {
            entry.demand = None;
            entry.is_leaving = !entry.is_at_rest();
            if self.config().is_router && entry.is_at_rest() {
                entry.phase = Phase::Unloaded;
            }
        });
    }

    /// Takes its name away at once, and unloads it once it has served the requests that it has.
    pub fn withdraw(&self, model: &Snapshot<S>) {
        let mut answers = Vec::new();
        self.change(model, |entry| answers = entry.withdraw(&withdrawn()));
        hand_over(answers);
    }

    fn change(&self, model: &Snapshot<S>, change: impl FnOnce(&mut Entry<S>)) {
        let mut state = self.shared.lock();
        if let Some(entry) = state.entries.get_mut(&model.id).filter(|entry| !entry.is_withdrawn) {
            change(entry);
            self.shared.publish(&mut state);
        }
    }

    /// Ends every request, writes the disk tiers, and waits for both.
    pub fn stop(&self) {
        self.shared.lock().is_stopping = true;
        self.shared.changed.notify_all();
        if let Some(keeper) = self.keeper.lock().unwrap_or_else(PoisonError::into_inner).take() {
            let _ = keeper.join();
        }
    }
}

fn unknown<S>(name: &str, all: &[Snapshot<S>]) -> Error {
    let shown = all.iter().filter(|one| !one.listing.definition.is_hidden);
    let mut names: Vec<_> = shown.map(|one| one.listing.name()).take(MOST_NAMES + 1).collect();
    if let Some(last) = names.get_mut(MOST_NAMES) {
        *last = "and more, which /models lists";
    }
    let known = match &names[..] {
        [] => "there are none yet, so run `segno pull OWNER/NAME` or give --models-dir".into(),
        names => format!("the models are {}", names.join(", ")),
    };
    match name {
        "" => Error::invalid(format_args!("model name is missing from the request: {known}")),
        name => Error::invalid(format_args!("model '{name:.200}' is not found: {known}")),
    }
}

/// A request's place in the queue for its model.
pub struct Waiting<S> {
    shared: Arc<Shared<S>>,
    id: u64,
    number: u64,
}

impl<S> Drop for Waiting<S> {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        if state.entries.get_mut(&self.id).and_then(|entry| entry.waiting.remove(&self.number)).is_some() {
            self.shared.publish(&mut state);
        }
    }
}
