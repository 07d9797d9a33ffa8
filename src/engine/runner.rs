//! One model at work: its scheduler and cache, and the tiers that hold its bytes.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use crate::backend::Device;
use crate::cache::{Action, BlobId, Cache};
use crate::error::Result;
use crate::placement;
use crate::placement::budget::Budget;
use crate::program::{Program, Step};
use crate::sched::Scheduler;
use crate::storage::Page;
use crate::storage::disk::Disk;
use crate::storage::identity::Identity;
use crate::storage::tiers::{OnFetched, PerTier, Tiers};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelRole {
    Target,
    Draft,
}

impl ModelRole {
    /// In the order of a slot file.
    pub const ALL: [Self; 2] = [Self::Target, Self::Draft];
}

pub struct ModelRunner {
    pub sched: Scheduler,
    pub tiers: Tiers,
    pub vocabulary: usize,
}

/// What outlasts a runner's device.
pub struct ParkedRunner {
    sched: Scheduler,
    ram: HashMap<BlobId, Page>,
}

impl ParkedRunner {
    pub fn ram_bytes(&self) -> u64 {
        self.sched.cache.usage().ram_bytes
    }

    /// The disk is closed, and is brought into line at waking.
    pub fn trim(&mut self, ram_bytes: u64) {
        self.sched.cache.limit_ram(ram_bytes);
        for action in self.sched.cache.take_actions() {
            if let Action::Forget(blob) = action {
                self.ram.remove(&blob);
            }
        }
    }
}

impl ModelRunner {
    pub fn load(
        role: ModelRole,
        program: &Program,
        device: &dyn Device,
        Budget { mut limits, cache, sched }: Budget,
        disk: Option<(&Path, &Identity)>,
        on_fetched: OnFetched,
    ) -> Result<Self> {
        // A head may have states that last only for a step, which the cache does not know of.
        limits.pages.resize(program.cache.groups.len(), limits.max_spans);
        let backend = placement::load(device, program, &limits)?;
        let mut cache = Cache::new(cache, fastrand::u64(..1 << 62));
        // A model may draft for itself, and then the two must not share a folder.
        let folder = |root: &Path| if role == ModelRole::Draft { root.join("draft") } else { root.to_owned() };
        let disk = disk.map(|(root, identity)| Disk::open(&folder(root), identity, &mut cache)).transpose()?;
        let tiers = Tiers::new(backend, program.cache.clone(), limits.cache_type, disk, on_fetched);
        Ok(Self { sched: Scheduler::new(sched, cache), tiers, vocabulary: program.output_width() })
    }

    pub fn perform(&mut self) -> Result<()> {
        self.tiers.perform(&mut self.sched.cache)
    }

    /// The next step, with all that must come before it done.
    pub fn plan(&mut self) -> Result<Option<Step>> {
        let step = self.sched.plan();
        self.perform().map(|()| step)
    }

    /// Returns how soon to call again, unless all is written.
    pub fn write_behind(&mut self) -> Result<Option<Duration>> {
        self.tiers.write_behind(&mut self.sched.cache)
    }

    /// Waits until the disk tier is written.
    pub fn close(&mut self) -> Result<()> {
        self.tiers.close(&mut self.sched.cache)
    }

    /// Frees the device, once no sequence is left.
    pub fn park(mut self) -> Result<ParkedRunner> {
        self.sched.park();
        self.perform()?;
        Ok(ParkedRunner { sched: self.sched, ram: self.tiers.ram })
    }

    /// Takes over from a runner of the same model, before this one has run anything.
    pub fn wake(&mut self, parked: ParkedRunner) -> Result<()> {
        self.perform()?;
        let found = self.sched.cache.on_disk();
        self.tiers.ram = parked.ram;
        self.sched.wake(parked.sched);
        self.tiers.reconcile(&mut self.sched.cache, found);
        self.perform()
    }

    /// Gives the tiers other sizes.
    pub fn limit(&mut self, bytes: PerTier<u64>) {
        self.sched.cache.limit_ram(bytes.ram);
        self.sched.cache.limit_disk(bytes.disk);
    }

    pub fn tier_sizes(&self) -> PerTier<u64> {
        let config = self.sched.cache.config();
        PerTier { ram: config.ram_bytes, disk: config.disk_bytes }
    }
}
