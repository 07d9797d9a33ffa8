//! One model at work: its scheduler and cache, and the tiers that hold its bytes.

use std::path::Path;
use std::sync::mpsc;

use super::budget::Budget;
use super::disk::Disk;
use super::identity::Identity;
use super::tiers::Tiers;
use super::{Command, device};
use crate::backend::Device;
use crate::cache::Cache;
use crate::error::Result;
use crate::program::{Program, Step};
use crate::sched::Scheduler;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Target,
    Draft,
}

impl Role {
    /// In the order of a slot file.
    pub const ALL: [Self; 2] = [Self::Target, Self::Draft];
}

pub struct Lane {
    pub sched: Scheduler,
    pub tiers: Tiers,
    pub vocabulary: usize,
}

impl Lane {
    pub fn load(
        role: Role,
        program: &Program,
        device: &dyn Device,
        Budget { limits, cache, sched }: Budget,
        disk: Option<(&Path, &Identity)>,
        commands: mpsc::Sender<Command>,
    ) -> Result<Self> {
        let backend = device::load(device, program, &limits)?;
        let mut cache = Cache::new(cache, fastrand::u64(..1 << 62));
        // A model may draft for itself, and then the two must not share a folder.
        let folder = |root: &Path| if role == Role::Draft { root.join("draft") } else { root.to_owned() };
        let disk = disk.map(|(root, identity)| Disk::open(&folder(root), identity, &mut cache)).transpose()?;
        let tiers = Tiers::new(backend, program.cache.clone(), limits.cache_type, disk, (role, commands));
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

    /// Returns whether to call again.
    pub fn write_behind(&mut self) -> Result<bool> {
        self.tiers.write_behind(&mut self.sched.cache)
    }
}
