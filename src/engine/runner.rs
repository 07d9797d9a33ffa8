//! One model at work: its scheduler and cache, and the tiers that hold its bytes.

use std::path::Path;
use std::time::Duration;

use crate::backend::Device;
use crate::cache::Cache;
use crate::error::Result;
use crate::placement::budget::Budget;
use crate::program::{Program, Step};
use crate::sched::Scheduler;
use crate::storage::disk::Disk;
use crate::storage::identity::Identity;
use crate::storage::tiers::{OnFetched, Tiers};
use crate::{Token, placement};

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

impl ModelRunner {
    pub fn load(
        role: ModelRole,
        program: &Program,
        device: &dyn Device,
        Budget { limits, cache, sched }: Budget,
        disk: Option<(&Path, &Identity)>,
        on_fetched: OnFetched,
    ) -> Result<Self> {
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
}

/// Runs a draft model, to which a token that it has no embedding for, an image's or a larger relative's, is its first.
pub fn run(tiers: &mut Tiers, mut step: Step, vocabulary: usize) -> Result<&mut [f32]> {
    for token in step.tokens.iter_mut().filter(|token| token.0 as usize >= vocabulary) {
        *token = Token(0);
    }
    tiers.backend.run(&step)
}
