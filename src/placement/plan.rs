//! Where each part of a program goes and what it takes there, and loading it so.

use super::fitting::host_room;
use super::layers::{Demand, Devices, Layout, is_expert, layers};
use super::memory::{Beside, Need, mib};
use crate::backend::expert_cache::{CacheLayout, ExpertCache, Link, Policy};
use crate::backend::residency::Residency;
use crate::backend::split::{Split, stage_limits};
use crate::backend::tuning::Tuning;
use crate::backend::{Backend, Device, DeviceInfo, Limits};
use crate::error::{Result, bail, ensure};
use crate::program::{Op, OpKind, Program, Stage};

pub struct Placement {
    layout: Layout,
    stages: Vec<Stage>,
    /// For each stage.
    caches: Vec<Option<StageCache>>,
    residency: Residency,
    /// One for each member.
    pub shares: Vec<DeviceShare>,
}

struct StageCache {
    layout: CacheLayout,
    pinned_layers: usize,
}

/// One device's part of a model.
pub struct DeviceShare {
    pub id: String,
    /// In words.
    pub contents: String,
    pub need: Need,
    pub free: Option<u64>,
}

impl Placement {
    /// The slots of all the caches, and the experts that they serve.
    pub fn cached_experts(&self) -> Option<(usize, usize)> {
        let layouts = || self.caches.iter().flatten().map(|cache| &cache.layout);
        layouts().next().map(|_| (layouts().map(CacheLayout::slots).sum(), layouts().map(CacheLayout::experts).sum()))
    }

    /// The devices that have a part.
    pub fn used(&self) -> impl Iterator<Item = &DeviceShare> {
        self.shares.iter().filter(|share| share.need.total() + share.need.in_file > 0)
    }

    fn log(&self) {
        let line =
            |share: &DeviceShare| format!("{} has {} ({} MiB)", share.id, share.contents, mib(share.need.total()));
        tracing::info!("placement: {}", self.used().map(line).collect::<Vec<_>>().join("; "));
        if let Some((slots, experts)) = self.cached_experts() {
            let bytes = self.shares.iter().map(|share| share.need.expert_cache).sum();
            tracing::info!("expert cache: {} MiB, for {slots} of the {experts} experts in RAM", mib(bytes));
        }
        let in_file = self.shares.iter().map(|share| share.need.in_file).sum();
        if in_file > 0 {
            tracing::info!("{} MiB of weights are read from the file as they are needed", mib(in_file));
        }
    }
}

impl Devices {
    /// Decides all, and loads nothing. What does not fit is refused.
    pub fn place(&self, demand: Demand) -> Result<Placement> {
        if !self.offload.is_free() {
            return self.place_as(demand, self.requested(demand));
        }
        let least = self.fitted(demand);
        let placement = self.place_as(demand, self.with_room_for_cache(demand, least));
        // Where the GPU's memory is the host's, the file cache makes better use of it than a few layers do.
        let is_starved = placement.as_ref().is_ok_and(|placement| placement.residency.experts_in_file);
        if is_starved && least.cpu_experts > 0 && self.main().link() == Link::Unified {
            return self.place_as(demand, Layout { cpu_experts: layers(demand.program), ..least });
        }
        placement
    }

    /// Whether steps as long as `long`'s are worth their memory: experts are in RAM anyway, and a GPU then computes them all.
    pub fn prefers_long_steps(&self, short: Demand, long: Demand) -> bool {
        if !self.requested(short).is_cached {
            return false;
        }
        let Some(short) = self.place(short).ok().filter(|short| short.cached_experts().is_some()) else { return false };
        let Ok(long) = self.place(long) else { return false };
        let takes_scratch = |(index, share): (usize, &DeviceShare)| match self.members[index].link() {
            Link::Staged { most_scratch } => share.need.scratch <= most_scratch / 2,
            _ => true,
        };
        long.layout.gpu_layers == short.layout.gpu_layers
            && long.layout.is_cached
            && long.caches.iter().flatten().all(|cache| cache.layout.holds_any_layer())
            && long.shares.iter().enumerate().all(takes_scratch)
    }

    /// The host's memory that a program's weights take, in every copy.
    pub(super) fn host_weights(&self, demand: Demand) -> u64 {
        let Ok(Placement { shares, .. }) = self.place(demand) else { return 0 };
        let on_host = |(index, share): (usize, &DeviceShare)| match self.members[index].link() {
            _ if index == self.host() => share.need.weights + share.need.pinned,
            Link::Unified => share.need.total(),
            _ => 0,
        };
        shares.iter().enumerate().map(on_host).sum()
    }

    fn place_as(&self, demand: Demand, layout: Layout) -> Result<Placement> {
        let host = self.host();
        let stages = self.stages(demand.program, layout);
        let mut residency = self.offload.memory.residency;
        let mut needs = self.needs(demand, layout, &stages, residency);
        let mut free: Vec<_> = self.members.iter().map(|device| device.free_memory()).collect();
        free[host] = self.host_free(&needs);
        if free[host].is_some_and(|free| free < needs[host].total()) {
            residency = self.offload.memory.lean_residency();
            needs = self.needs(demand, layout, &stages, residency);
        }
        for (index, need) in needs.iter().enumerate() {
            let Some(free) = free[index].filter(|&free| free < need.total()) else { continue };
            let id = &self.members[index].info().id;
            let lean = if need.in_file > 0 {
                format!(" beside {} MiB that stay in the file", mib(need.in_file))
            } else {
                "".into()
            };
            let remedy = if index == host {
                self.host_remedy(demand, layout, &stages, need, free)
            } else {
                self.gpu_remedy(demand)
            };
            bail!(
                "the model needs {} MiB on {id}{lean}, which has {} MiB free: {remedy}",
                mib(need.total()),
                free >> 20
            );
        }

        let Some(mut caches) = self.caches(layout, &stages, &mut needs, &free)? else {
            return self.place_as(demand, Layout { is_cached: false, ..layout });
        };
        if !residency.experts_in_file {
            self.pin(&stages, &mut caches, &mut needs[host], free[host]);
        }
        let share = |(index, need): (usize, Need)| DeviceShare {
            id: self.members[index].info().id.clone(),
            contents: self.contents(layout, &stages, index),
            need,
            free: free[index],
        };
        let shares = needs.into_iter().enumerate().map(share).collect();
        Ok(Placement { layout, stages, caches, residency, shares })
    }

    fn gpu_remedy(&self, demand: Demand) -> String {
        match self.fitted(demand) {
            Layout { gpu_layers, cpu_experts: 0, .. } => format!("-ngl {gpu_layers} would fit"),
            Layout { gpu_layers, cpu_experts, .. } => format!("-ngl {gpu_layers} --n-cpu-moe {cpu_experts} would fit"),
        }
    }

    fn host_remedy(&self, demand: Demand, layout: Layout, stages: &[Stage], need: &Need, free: u64) -> String {
        let leanest = Residency { experts_in_file: true, largest_table: 0, ..Residency::default() };
        if self.needs(demand, layout, stages, leanest)[self.host()].total() <= free {
            "with --load-mode mmap and --lazy-mode auto, experts and tables are read from the file as they are needed"
                .into()
        } else if need.weights < free {
            "use a shorter context (-c), fewer slots (-np) or a smaller quantisation".into()
        } else {
            format!(
                "its weights alone take {} MiB, so use a smaller quantisation, or put layers on a GPU (-ngl)",
                mib(need.weights)
            )
        }
    }

    /// A cache for each stage that has experts in RAM, unless one has no room.
    fn caches(
        &self,
        layout: Layout,
        stages: &[Stage],
        needs: &mut [Need],
        free: &[Option<u64>],
    ) -> Result<Option<Vec<Option<StageCache>>>> {
        let memory = &self.offload.memory;
        let cached_bytes = |stage: &Stage| {
            self.members[stage.device].weight_bytes(&stage.program.only(|op| self.is_cached(layout, stage, op)))
        };
        let mut caches = Vec::new();
        for stage in stages {
            let own = cached_bytes(stage);
            if own == 0 {
                caches.push(None);
                continue;
            }
            let device = &self.members[stage.device];
            let all: u64 = stages.iter().filter(|other| other.device == stage.device).map(cached_bytes).sum();
            let others = Need { expert_cache: 0, ..needs[stage.device] }.total();
            let left = free[stage.device].map_or(0, |free| memory.room(stage.device, free).saturating_sub(others));
            let room = match memory.cache_bytes {
                None => left,
                Some(0) => left.min(self.prompt_bytes(layout, stage)),
                Some(bytes) => {
                    let most = free[stage.device].map_or(u64::MAX, |free| free - others);
                    let id = &device.info().id;
                    let wanted = bytes >> 20;
                    ensure!(
                        bytes.min(all) <= most,
                        "--moe-cache-mib is {wanted}, and {id} has room for {}",
                        most >> 20
                    );
                    bytes.min(most)
                }
            };
            let room = (u128::from(room) * u128::from(own) / u128::from(all)) as u64;
            let is_cached = |op: &Op| self.is_cached(layout, stage, op);
            let Some(cache) = CacheLayout::new(&stage.program, is_cached, room, |part| device.weight_bytes(part))
            else {
                return Ok(None);
            };
            needs[stage.device].expert_cache += cache.bytes;
            caches.push(Some(StageCache { layout: cache, pinned_layers: 0 }));
        }
        Ok(Some(caches))
    }

    /// Room for the experts of a stage's three largest cached layers, which is all that prompts can use.
    fn prompt_bytes(&self, layout: Layout, stage: &Stage) -> u64 {
        let cached = stage.program.ops.iter().filter(|op| self.is_cached(layout, stage, op));
        let bytes = |op: &Op| self.members[stage.device].weight_bytes(&stage.program.only(|other| other.out == op.out));
        3 * cached.map(bytes).max().unwrap_or(0)
    }

    /// Gives layers a pinned copy in the GPU's layout for as long as the host has room.
    fn pin(&self, stages: &[Stage], caches: &mut [Option<StageCache>], need: &mut Need, free: Option<u64>) {
        let room = free.map_or(0, |free| host_room(free, need.weights));
        for (stage, cache) in stages.iter().zip(caches) {
            let Some(cache) = cache.as_mut().filter(|_| self.members[stage.device].link() == Link::Pinned) else {
                continue;
            };
            for layer in &cache.layout.layers {
                let bytes: u64 = layer.op.stacks().iter().map(|stack| stack.weight.bytes() as u64).sum();
                if need.total() + bytes > room {
                    return;
                }
                need.pinned += bytes;
                cache.pinned_layers += 1;
            }
        }
    }

    /// What a device runs or holds, in words.
    fn contents(&self, layout: Layout, stages: &[Stage], device: usize) -> String {
        let head = stages.last().map_or(0, |stage| layers(&stage.program) - 1);
        let mut dense = Vec::new();
        let mut experts = Vec::new();
        for stage in stages {
            for op in &stage.program.ops {
                let holder = if self.is_cached(layout, stage, op) { self.host() } else { stage.device };
                match op.kind {
                    OpKind::Matmul(_) if holder == device => dense.push(op.layer),
                    _ if is_expert(op) && holder == device => experts.push(op.layer),
                    _ => {}
                }
            }
        }
        experts.retain(|layer| !dense.contains(layer));
        let has_head = dense.contains(&head);
        dense.retain(|&layer| layer < head);
        let parts = [
            runs_of(dense),
            runs_of(experts).map(|layers| format!("the experts of {layers}")),
            has_head.then(|| "the head".to_owned()),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        if parts.is_empty() { "lookup tables".into() } else { parts.join(" and ") }
    }

    fn load_stage(&self, stage: &Stage, limits: &Limits, cache: Option<StageCache>) -> Result<Box<dyn Backend>> {
        let device = &self.members[stage.device];
        let Some(StageCache { layout, pinned_layers }) = cache else { return device.load(&stage.program, limits) };
        let on_host = Limits { max_outputs: limits.max_rows, pages: Vec::new(), poison: false, ..limits.clone() };
        let host = self.members[self.host()].load(&layout.host_program(), &on_host)?;
        let memory = &self.offload.memory;
        let policy = Policy { keeps: memory.cache_bytes != Some(0), send_from: memory.send_from, pinned_layers };
        device.load_cached(&stage.program, limits, ExpertCache::new(layout, policy, host))
    }
}

/// Ascending layers, as `layers 0 to 3, 5`.
fn runs_of(mut layers: Vec<usize>) -> Option<String> {
    layers.dedup();
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = layers.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    let plural = if layers.len() == 1 { "" } else { "s" };
    (!layers.is_empty()).then(|| format!("layer{plural} {}", runs.join(", ")))
}

impl Device for Devices {
    fn info(&self) -> &DeviceInfo {
        self.main().info()
    }

    fn driver(&self) -> String {
        self.main().driver()
    }

    fn tuning(&self) -> Tuning {
        self.main().tuning()
    }

    /// There is no one figure, and `load` refuses what does not fit.
    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        let beside = Beside { bytes: 0, weights: self.loaded().clone() };
        let placement = self.place(Demand { program, limits, beside: &beside })?;
        placement.log();
        let Placement { stages, caches, residency, .. } = placement;
        let limits = &Limits { residency, ..limits.clone() };
        let mut backends = Vec::new();
        for (index, cache) in caches.into_iter().enumerate() {
            backends.push(self.load_stage(&stages[index], &stage_limits(&stages, index, limits), cache)?);
        }
        if backends.len() == 1 {
            return Ok(backends.remove(0));
        }
        Ok(Box::new(Split::new(program, limits.cache_type, stages, backends)))
    }
}

#[cfg(test)]
mod tests;
