//! Chooses the replica for a prompt.

use std::cmp::Reverse;
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Token;
use crate::cache::{Cache, Namespace, common_prefix};
use crate::engine::Engine;
use crate::error::{Error, Result, bail};

/// The share of a prompt below which a match does not count, since every chat starts with the same header.
const LEAST_MATCH: f64 = 0.3;
const HASHED_TOKENS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    CacheAware,
    PrefixHash,
    RoundRobin,
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name.to_ascii_lowercase().replace('-', "_").as_str() {
            "cache_aware" => Self::CacheAware,
            "prefix_hash" => Self::PrefixHash,
            "round_robin" => Self::RoundRobin,
            _ => bail!("write cache_aware, prefix_hash or round_robin"),
        })
    }
}

/// A request's place on a replica. It counts as load, and its prompt as cached there, until it is dropped.
pub struct Claim {
    pub replica: usize,
    namespace: Namespace,
    prompt: Arc<[Token]>,
    sequences: usize,
}

#[derive(Default, Clone)]
struct ReplicaLoad {
    claims: Vec<Weak<Claim>>,
    /// The number of requests that had been routed when it last got one.
    last_chosen: u64,
    requests: u64,
    time: Duration,
}

impl ReplicaLoad {
    fn open(&self) -> impl Iterator<Item = Arc<Claim>> {
        self.claims.iter().filter_map(Weak::upgrade)
    }

    fn load(&self) -> usize {
        self.open().map(|claim| claim.sequences).sum()
    }
}

pub struct Router {
    policy: Policy,
    /// One for each replica. Locked while a request is routed, so that those that arrive together see each other.
    loads: Mutex<Vec<ReplicaLoad>>,
}

impl Router {
    pub fn new(policy: Policy, replicas: usize) -> Self {
        Self { policy, loads: Mutex::new(vec![ReplicaLoad::default(); replicas]) }
    }

    /// For each replica, the requests that it has been given and the time that routing them took.
    pub fn totals(&self) -> Vec<(u64, Duration)> {
        let loads = self.loads.lock().unwrap_or_else(PoisonError::into_inner);
        loads.iter().map(|load| (load.requests, load.time)).collect()
    }

    /// `prompt` is the first of a request's `sequences`. A replica that has failed is chosen only if all have.
    pub fn route(
        &self,
        engines: &[Engine],
        namespace: Namespace,
        prompt: &[Token],
        sequences: usize,
        pinned: Option<usize>,
    ) -> Arc<Claim> {
        let start = Instant::now();
        let prompt = Arc::<[Token]>::from(prompt);
        let mut loads = self.loads.lock().unwrap_or_else(PoisonError::into_inner);
        let alive: Vec<_> = (0..engines.len()).filter(|&index| !engines[index].has_failed()).collect();
        let chosen = match self.policy {
            _ if pinned.is_some() || alive.len() < 2 => pinned.or(alive.first().copied()),
            Policy::CacheAware => {
                by_prefix(engines, &loads, &alive, namespace, &prompt).or_else(|| emptiest(engines, &loads, &alive))
            }
            // Each replica draws a lot for the prefix, so the loss of one moves only its own prefixes.
            Policy::PrefixHash => {
                let key: Vec<u8> = prompt.iter().take(HASHED_TOKENS).flat_map(|token| token.0.to_le_bytes()).collect();
                alive.into_iter().max_by_key(|&index| xxh3_64_with_seed(&key, index as u64))
            }
            Policy::RoundRobin => alive.into_iter().min_by_key(|&index| loads[index].last_chosen),
        };
        let claim = Arc::new(Claim { replica: chosen.unwrap_or_default(), namespace, prompt, sequences });
        let routed: u64 = loads.iter().map(|load| load.requests).sum();
        let load = &mut loads[claim.replica];
        load.claims.retain(|claim| claim.strong_count() > 0);
        load.claims.push(Arc::downgrade(&claim));
        load.last_chosen = routed + 1;
        load.requests += 1;
        load.time += start.elapsed();
        claim
    }
}

/// The replica that can reuse the most of a prompt, among those whose load is not far above the least.
fn by_prefix(
    engines: &[Engine],
    loads: &[ReplicaLoad],
    alive: &[usize],
    namespace: Namespace,
    prompt: &Arc<[Token]>,
) -> Option<usize> {
    let least = alive.iter().map(|&index| loads[index].load()).min()?;
    let has_room = |&index: &usize| loads[index].load() <= (least + engines[index].slots()).max(least * 3 / 2);
    let ask = |index: usize| {
        let prompt = prompt.clone();
        (index, engines[index].ask_cache(move |cache| cache.find(namespace, &prompt, prompt.len()).cells))
    };
    let asked: Vec<_> = alive.iter().copied().filter(has_room).map(ask).collect();
    let coming = |index: usize| {
        loads[index]
            .open()
            .filter(|claim| claim.namespace == namespace)
            .map(|claim| common_prefix(&claim.prompt, prompt))
            .max()
    };
    let matches = asked.into_iter().map(|(index, cached)| (index, cached().max(coming(index).unwrap_or(0))));
    let useful = matches.filter(|&(_, length)| length as f64 >= LEAST_MATCH * prompt.len() as f64);
    let best = useful.min_by_key(|&(index, length)| (Reverse(length), loads[index].load(), loads[index].last_chosen));
    best.map(|(index, _)| index)
}

/// The least busy replica, and of those the one with the fewest cached tokens.
fn emptiest(engines: &[Engine], loads: &[ReplicaLoad], alive: &[usize]) -> Option<usize> {
    let least = alive.iter().map(|&index| loads[index].load()).min()?;
    let idlest = alive.iter().copied().filter(|&index| loads[index].load() == least);
    let asked: Vec<_> = idlest.map(|index| (index, engines[index].ask_cache(Cache::tokens))).collect();
    let sizes: Vec<_> = asked.into_iter().map(|(index, tokens)| (index, tokens())).collect();
    // Full caches differ by a few tokens for good, and must take turns all the same.
    let fewest = sizes.iter().map(|&(_, tokens)| tokens).min()?;
    let tied = sizes.into_iter().filter(|&(_, tokens)| tokens <= fewest + fewest / 16);
    tied.map(|(index, _)| index).min_by_key(|&index| loads[index].last_chosen)
}
