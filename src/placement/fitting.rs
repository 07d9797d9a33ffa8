//! Searches for the layout that fits the devices' free memory.

use super::layers::{Demand, Devices, Layout, is_expert, layers};
use super::memory::{Need, weight_bytes};
use crate::backend::expert_cache::Link;
use crate::program::{Op, Program};

/// A device that cannot tell its free memory is trusted to hold this much cache, or half as much as the weights. So is one
/// that only imitates a GPU.
const BLIND_POOL_BYTES: u64 = 1 << 30;

/// The host's other programs and its RAM tier need their part of what its weights leave.
pub(super) fn host_room(free: u64, weights: u64) -> u64 {
    weights.min(free) + free.saturating_sub(weights) / 10 * 7
}

/// The bytes of the experts in these layers.
fn expert_bytes(program: &Program, is_counted: impl Fn(usize) -> bool) -> u64 {
    let ops = program.ops.iter().filter(|op| is_expert(op) && is_counted(op.layer));
    ops.flat_map(|op: &Op| op.kind.weights()).map(|weight| weight.bytes() as u64).sum()
}

impl Devices {
    /// The host's free memory, less what these needs take of it through GPUs that have no memory of their own.
    pub(super) fn host_free(&self, needs: &[Need]) -> Option<u64> {
        let unified = self.members.iter().zip(needs).filter(|(device, _)| device.link() == Link::Unified);
        let free = self.members[self.host()].free_memory()?;
        Some(free.saturating_sub(unified.map(|(_, need)| need.total()).sum()))
    }

    /// What a layout leaves of each member's memory beside its margin, if it fits. The host counts only where it is the
    /// main device: otherwise it takes what nothing else can. With `may_read_file`, weights that it has no room for stay
    /// in the file.
    fn spare(&self, demand: Demand, layout: Layout, may_read_file: bool) -> Option<Vec<u64>> {
        let memory = &self.offload.memory;
        let stages = self.stages(demand.program, layout);
        let mut needs = self.needs(demand, layout, &stages, memory.residency);
        let mut spare = Vec::new();
        for (index, device) in self.members.iter().enumerate() {
            let is_counted = !device.is_host() || index == self.main_index();
            let room = match is_counted.then(|| device.free_memory()).flatten() {
                None => u64::MAX,
                Some(free) if device.is_host() => {
                    if may_read_file && needs[index].weights > free {
                        needs = self.needs(demand, layout, &stages, memory.lean_residency());
                    }
                    host_room(free, needs[index].weights)
                }
                Some(free) => memory.room(index, free),
            };
            spare.push(room.checked_sub(needs[index].total())?);
        }
        Some(spare)
    }

    /// Whether a model fits with room to spare as the flags place it, or if `without_experts`, once those have left.
    pub(super) fn holds(&self, demand: Demand, without_experts: bool) -> bool {
        let Demand { program, limits, .. } = demand;
        let mut gpus = self.members.iter().filter(|device| !device.is_host());
        let is_blind = gpus.any(|gpu| !gpu.info().hardware || gpu.free_memory().is_none());
        if is_blind && limits.pool_bytes(&program.cache) > BLIND_POOL_BYTES.max(weight_bytes(program) / 2) {
            return false;
        }
        let mut layout = self.requested(demand);
        if without_experts && self.offload.is_free() {
            layout.cpu_experts = usize::MAX;
        }
        self.spare(demand, layout, true).is_some()
    }

    /// Whether all of a model fits with room to spare as the flags place it, as far as the devices can tell.
    pub(super) fn is_roomy_as_requested(&self, demand: Demand) -> bool {
        self.spare(demand, self.requested(demand), false).is_some()
    }

    /// The layout that fits with the least on the host.
    pub(super) fn fitted(&self, demand: Demand) -> Layout {
        let program = demand.program;
        let whole = Layout { gpu_layers: layers(program), cpu_experts: 0, ..self.requested(demand) };
        if self.main().is_host() {
            return whole;
        }
        let with_experts = program.ops.iter().rfind(|op| is_expert(op)).map_or(0, |op| op.layer + 1);
        let experts_leave = (0..=with_experts).map(|cpu_experts| Layout { cpu_experts, ..whole });
        let layers_leave =
            (0..whole.gpu_layers).rev().map(|gpu_layers| Layout { gpu_layers, cpu_experts: with_experts, ..whole });
        let layouts: Vec<_> = experts_leave.chain(layers_leave).collect();
        let is_tight = |layout: &Layout| self.spare(demand, *layout, true).is_none();
        let first = if is_tight(&layouts[0]) { layouts.partition_point(is_tight) } else { 0 };
        layouts[first.min(layouts.len() - 1)]
    }

    /// Moves further experts to RAM, so that a cache takes their place. It serves far more choices than the same bytes
    /// of whole layers, but each of its layers costs a wait, and twice its size in RAM.
    pub(super) fn with_room_for_cache(&self, demand: Demand, mut layout: Layout) -> Layout {
        if !layout.is_cached || layout.cpu_experts == 0 {
            return layout;
        }
        let program = demand.program;
        let host_free = self.members[self.host()].free_memory().unwrap_or(u64::MAX);
        let largest = (0..layers(program)).map(|layer| expert_bytes(program, |own| own == layer)).max().unwrap_or(0);
        // With some room for the GPU's own layout, and for pages.
        let for_prompts = 2 * largest + largest / 4;
        let in_ram = |layers: usize| expert_bytes(program, |layer| layer < layers);
        while in_ram(layout.cpu_experts) < in_ram(usize::MAX) {
            let Some(spare) = self.spare(demand, layout, true) else { break };
            let gpus = self.members.iter().zip(spare).filter(|(device, _)| !device.is_host());
            let spare = gpus.map(|(_, spare)| spare).fold(0, u64::saturating_add);
            let [now, next] = [layout.cpu_experts, layout.cpu_experts + 1].map(in_ram);
            let wanted = match self.offload.memory.cache_bytes {
                Some(0) => for_prompts,
                Some(bytes) => bytes,
                None if host_room(host_free, next) / 2 < next => for_prompts,
                None => for_prompts.max(now / 2),
            };
            let would_leave_ram = now <= host_free && next > host_free;
            if spare >= wanted || would_leave_ram {
                break;
            }
            layout.cpu_experts += 1;
        }
        layout
    }
}
