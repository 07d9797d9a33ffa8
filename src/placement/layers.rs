//! Decides which device runs which layers, and counts what each then needs.
//!
//! The head counts as one more layer. The last layers go to the listed devices by their shares, and the host takes
//! the rest, together with the experts of the first layers.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::memory::{Beside, Need, activation_bytes, experts_scratch_bytes};
use super::offload::Offload;
use crate::backend::expert_cache::Link;
use crate::backend::residency::Residency;
use crate::backend::split::stage_limits;
use crate::backend::{Device, Limits};
use crate::error::{Result, ensure};
use crate::program::{Op, OpKind, Program, Stage, WeightId};

#[derive(Debug, Clone, Copy)]
pub(super) struct Layout {
    pub gpu_layers: usize,
    pub cpu_experts: usize,
    /// Whether a GPU's layers whose experts are in RAM stay whole, with a cache of those. If not, they are cut in three.
    pub is_cached: bool,
}

/// The devices that one model may use.
pub struct Devices {
    /// Those that were listed or found, and after them the host unless it is among them.
    pub(super) members: Vec<Box<dyn Device>>,
    listed: usize,
    pub(super) offload: Offload,
    /// The weights that other programs have on the main device already.
    loaded: Mutex<HashSet<WeightId>>,
}

/// A program, and all else that decides what it needs.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    pub program: &'a Program,
    pub limits: &'a Limits,
    pub beside: &'a Beside,
}

pub(super) fn is_expert(op: &Op) -> bool {
    matches!(op.kind, OpKind::Route(_) | OpKind::Experts(_))
}

pub(super) fn layers(program: &Program) -> usize {
    program.ops.last().map_or(0, |op| op.layer + 1)
}

impl Devices {
    /// `host` is called unless the CPU is among `listed`.
    pub fn new(
        mut members: Vec<Box<dyn Device>>,
        host: impl FnOnce() -> Result<Box<dyn Device>>,
        mut offload: Offload,
    ) -> Result<Self> {
        let listed = members.len();
        if members.iter().all(|device| device.is_host()) {
            offload = Offload { memory: offload.memory, ..Offload::default() };
        }
        let Offload { shares, .. } = &offload;
        let extra = shares.iter().skip(listed).any(|&share| share > 0.0);
        ensure!(!extra, "-ts has {} shares for {listed} devices: list them with --device", shares.len());
        let valid = shares.iter().all(|share| (0.0..f32::INFINITY).contains(share));
        ensure!(valid && (shares.is_empty() || shares.iter().sum::<f32>() > 0.0), "-ts needs shares such as 3,1");
        if !members.iter().any(|device| device.is_host()) {
            members.push(host()?);
        }
        Ok(Self { members, listed, offload, loaded: Mutex::default() })
    }

    pub fn map(self, wrap: impl FnMut(Box<dyn Device>) -> Box<dyn Device>) -> Self {
        Self { members: self.members.into_iter().map(wrap).collect(), ..self }
    }

    /// Where a draft model and an image encoder run: the first device that is not the host, if there is one.
    pub fn main(&self) -> &dyn Device {
        &*self.members[self.main_index()]
    }

    /// Notes that a program has been loaded on the main device, so that the weights that it shares count only once.
    pub fn note_loaded(&self, program: &Program) {
        self.loaded().extend(program.weights().iter().map(|weight| weight.id()));
    }

    pub(super) fn loaded(&self) -> MutexGuard<'_, HashSet<WeightId>> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn main_index(&self) -> usize {
        self.members.iter().position(|device| !device.is_host()).unwrap_or(0)
    }

    pub(super) fn host(&self) -> usize {
        self.members.iter().position(|device| device.is_host()).expect("the host is a member")
    }

    pub(super) fn requested(&self, Demand { program, limits, .. }: Demand) -> Layout {
        let mut gpus = self.members.iter().filter(|device| !device.is_host()).peekable();
        let can_cache =
            gpus.peek().is_some() && gpus.all(|gpu| matches!(gpu.link(), Link::Pinned | Link::Staged { .. }));
        Layout {
            gpu_layers: self.offload.gpu_layers.unwrap_or(usize::MAX).min(layers(program)),
            cpu_experts: self.offload.cpu_experts.unwrap_or(0),
            // The GPU and the CPU round differently, so a result would depend on what the cache holds.
            is_cached: can_cache && !limits.deterministic,
        }
    }

    fn default_shares(&self) -> Vec<f32> {
        let listed = &self.members[..self.listed];
        if listed.len() == 1 {
            return vec![1.0];
        }
        let known = listed.iter().all(|device| device.free_memory().is_some());
        let share = |device: &dyn Device| match device.free_memory() {
            _ if device.is_host() => 0.0,
            Some(free) if known => free.max(1) as f32,
            _ => 1.0,
        };
        listed.iter().map(|device| share(&**device)).collect()
    }

    fn has_experts_in_ram(&self, layout: Layout, op: &Op) -> bool {
        op.layer < layout.cpu_experts || self.offload.more_cpu_experts.contains(&op.layer)
    }

    /// Whether one of a stage's ops has its experts in the cache of the stage's device.
    pub(super) fn is_cached(&self, layout: Layout, stage: &Stage, op: &Op) -> bool {
        matches!(op.kind, OpKind::Experts(_)) && stage.device != self.host() && self.has_experts_in_ram(layout, op)
    }

    fn stays_on_host(&self, op: &Op) -> bool {
        match &op.kind {
            OpKind::Embed(embed) => embed.stays_on_host || self.offload.cpu_tables.contains(&embed.table.name),
            OpKind::Ngrams(_) => true,
            _ => false,
        }
    }

    pub(super) fn stages(&self, program: &Program, layout: Layout) -> Vec<Stage> {
        let Layout { gpu_layers, is_cached, .. } = layout;
        let host = self.host();
        let first = layers(program) - gpu_layers;
        let is_in_ram = |op: &Op| is_expert(op) && self.has_experts_in_ram(layout, op);
        let on_host = |op: &Op| op.layer < first || self.stays_on_host(op) || (is_in_ram(op) && !is_cached);
        let mut shares = self.offload.shares.clone();
        let mut sizes = vec![1.0; gpu_layers];
        if shares.is_empty() {
            shares = self.default_shares();
            for op in program.ops.iter().filter(|op| !on_host(op) && !is_in_ram(op)) {
                sizes[op.layer - first] += op.kind.weights().iter().map(|weight| weight.bytes() as f32).sum::<f32>();
            }
        }
        let scale = sizes.iter().sum::<f32>() / shares.iter().sum::<f32>();
        // A layer goes to the device whose share holds its middle.
        let owner = |layer: usize| {
            let middle = sizes[..layer].iter().sum::<f32>() + sizes[layer] / 2.0;
            (1..shares.len()).take_while(|&device| shares[..device].iter().sum::<f32>() * scale < middle).count()
        };
        let owners: Vec<_> = (0..gpu_layers).map(owner).collect();
        let mut stages = program.stages(|op| if on_host(op) { host } else { owners[op.layer - first] });
        if let [only] = &mut stages[..] {
            // It then takes the caller's steps and pages as they are.
            only.program = program.clone();
            only.groups = (0..program.cache.groups.len()).collect();
        }
        stages
    }

    /// What each member needs, apart from any cache of experts.
    pub(super) fn needs(&self, demand: Demand, layout: Layout, stages: &[Stage], residency: Residency) -> Vec<Need> {
        let mut needs = vec![Need::default(); self.members.len()];
        needs[self.main_index()].companions = demand.beside.bytes;
        for (index, stage) in stages.iter().enumerate() {
            let limits = stage_limits(stages, index, demand.limits);
            let Stage { device, program, .. } = stage;
            let member = &self.members[*device];
            let is_cached = |op: &Op| self.is_cached(layout, stage, op);
            let is_shared = |op: &Op| *device == self.main_index() && demand.beside.shares(op);
            let own = program.only(|op| !is_cached(op) && !is_shared(op));
            let on_host = if member.is_host() { &own } else { &program.only(is_cached) };
            let resident = residency.bytes(on_host);
            needs[self.host()].weights += resident;
            needs[self.host()].in_file += super::memory::weight_bytes(on_host) - resident;

            let need = &mut needs[*device];
            let mut scratch = member.allocation_bytes(activation_bytes(program, &limits));
            if !member.is_host() {
                need.weights += member.weight_bytes(&own);
            }
            if member.link() != Link::None {
                scratch += experts_scratch_bytes(program, &limits);
            }
            need.pools += member.rewind_bytes(program, &limits);
            need.pools +=
                limits.each_pool_bytes(&program.cache).map(|bytes| member.allocation_bytes(bytes)).sum::<u64>();
            need.scratch = if member.shares_scratch() { scratch.max(need.scratch) } else { scratch + need.scratch };
        }
        needs
    }
}
