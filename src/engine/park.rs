//! An engine's share of the host's memory and disk, and what is left of it while its model is not loaded.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::command::Command;
use super::runner::{ModelRunner, ParkedRunner};
use super::status::Counters;
use super::{AdapterScales, Engine};
use crate::error::Result;
use crate::gguf::FileVersion;
use crate::placement::Options;
use crate::storage::tiers::PerTier;

/// What an engine was given at its start.
pub struct Footprint {
    /// For each runner.
    tier_sizes: Vec<PerTier<u64>>,
    /// With `--cache-ram 0`, RAM holds only what the slots need, and cannot give any of it up.
    is_ram_fixed: bool,
    /// Of the target's pools.
    pages: usize,
    is_on_host: bool,
    is_parked: AtomicBool,
    /// Of all pools, if they are in the host's memory.
    host_pool_bytes: u64,
}

impl Footprint {
    pub fn new<'a>(runners: impl Iterator<Item = &'a mut ModelRunner>, is_on_host: bool, options: &Options) -> Self {
        let runners: Vec<&ModelRunner> = runners.map(|runner| &*runner).collect();
        let pools = runners.iter().flat_map(|runner| &runner.sched.cache.config().pools);
        Self {
            tier_sizes: runners.iter().map(|runner| runner.tier_sizes()).collect(),
            is_ram_fixed: options.ram_bytes == Some(0),
            pages: runners[0].sched.cache.config().pools.iter().map(|pool| pool.pages).sum(),
            is_on_host,
            is_parked: false.into(),
            host_pool_bytes: if is_on_host { pools.map(|pool| pool.pages as u64 * pool.page_bytes).sum() } else { 0 },
        }
    }
}

/// The cache, slots and totals of an engine that has given up its weights and pools.
pub struct Parked {
    runners: Vec<ParkedRunner>,
    versions: Vec<FileVersion>,
    counters: Counters,
    adapters: AdapterScales,
}

/// Cuts amounts in proportion, so that together they are at most `most`.
fn cut(amounts: impl Iterator<Item = u64> + Clone, most: u64) -> impl Iterator<Item = u64> {
    let total: u128 = amounts.clone().map(u128::from).sum();
    amounts.map(move |amount| (u128::from(amount) * total.min(most.into()) / total.max(1)) as u64)
}

impl Parked {
    pub fn ram_bytes(&self) -> u64 {
        self.runners.iter().map(ParkedRunner::ram_bytes).sum()
    }

    /// Drops what is worth least, until at most `ram_bytes` are left.
    pub fn trim(&mut self, ram_bytes: u64) {
        let sizes: Vec<_> = cut(self.runners.iter().map(ParkedRunner::ram_bytes), ram_bytes).collect();
        for (runner, bytes) in self.runners.iter_mut().zip(sizes) {
            runner.trim(bytes);
        }
    }
}

impl Engine {
    /// Whether its main device is the host.
    pub fn is_on_host(&self) -> bool {
        self.footprint.is_on_host
    }

    pub fn is_parked(&self) -> bool {
        self.footprint.is_parked.load(Relaxed)
    }

    /// Stops it and frees its devices. Nothing is left of one that has failed.
    pub fn park(&self) -> Option<Parked> {
        let runners = self.end_thread()?.into_iter().map(ModelRunner::park).collect::<Result<_>>();
        self.footprint.is_parked.store(true, Relaxed);
        Some(Parked {
            runners: runners.inspect_err(|error| tracing::warn!("the cache in memory is lost: {error}")).ok()?,
            versions: self.versions.clone(),
            counters: self.status().counters,
            adapters: self.adapters.defaults(),
        })
    }

    /// Goes on where an engine with the same settings stopped. It must have had no request yet.
    pub fn wake(&self, parked: Parked) {
        if parked.versions != self.versions {
            return tracing::info!("the model's files have changed, so its cache in memory is dropped");
        }
        let scales: Vec<_> = parked.adapters.scales.iter().copied().enumerate().collect();
        // As many adapters have taken these scales before, and an engine that has failed says so to its requests.
        let _ = self.adapters.set_defaults(&scales);
        let _ = self.send(Command::Wake(parked.runners, parked.counters));
    }

    /// Lets its tiers take no more than this, nor more than they were given at the start.
    pub fn limit_tiers(&self, most: PerTier<u64>) {
        let Footprint { tier_sizes, is_ram_fixed, .. } = &self.footprint;
        let ram = cut(tier_sizes.iter().map(|sizes| sizes.ram), if *is_ram_fixed { u64::MAX } else { most.ram });
        let disk = cut(tier_sizes.iter().map(|sizes| sizes.disk), most.disk);
        let _ = self.send(Command::Limit(ram.zip(disk).map(|(ram, disk)| PerTier { ram, disk }).collect()));
    }

    /// About what its tiers hold. A draft model's part is taken to be as full as the target's.
    pub fn tier_bytes(&self) -> PerTier<u64> {
        let usage = self.status().usage;
        let sizes = &self.footprint.tier_sizes;
        let with_draft = |bytes: u64, size: fn(&PerTier<u64>) -> u64| {
            let all: f64 = sizes.iter().map(|sizes| size(sizes) as f64).sum();
            (bytes as f64 * (all / size(&sizes[0]).max(1) as f64).max(1.0)) as u64
        };
        PerTier {
            ram: with_draft(usage.ram_bytes, |sizes| sizes.ram),
            disk: with_draft(usage.disk_bytes, |sizes| sizes.disk),
        }
    }

    /// About how much more of the host's memory its pools will take as they fill.
    pub fn unfilled_host_bytes(&self) -> u64 {
        let Footprint { pages, host_pool_bytes, .. } = self.footprint;
        let empty = pages.saturating_sub(self.status().usage.device_pages);
        host_pool_bytes / pages.max(1) as u64 * empty as u64
    }
}
