//! Decides which device runs which layers.
//!
//! The head counts as one more layer. The last layers go to the listed devices by their shares, and the host takes
//! the rest, together with the experts of the first layers.

use super::memory::{activation_bytes, weight_bytes};
use crate::backend::split::{Split, stage_limits};
use crate::backend::tuning::Tuning;
use crate::backend::{Backend, Device, DeviceInfo, Limits};
use crate::error::{Result, bail, ensure};
use crate::program::{Op, OpKind, Program, Stage};

/// A device that cannot tell its free memory is trusted to hold this much cache, or half as much as the weights.
const BLIND_POOL_BYTES: u64 = 1 << 30;

/// What the flags say. With none of them, whatever does not fit leaves for the host, experts first.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Offload {
    pub gpu_layers: Option<usize>,
    /// For each listed device, its share of the layers. By default, of the bytes, as it has memory free.
    pub shares: Vec<f32>,
    /// The layers whose experts stay on the host.
    pub cpu_experts: Option<usize>,
}

#[derive(Clone, Copy)]
struct Layout {
    gpu_layers: usize,
    cpu_experts: usize,
}

/// The devices that one model may use.
pub struct Devices {
    /// Those that were listed or found, and after them the host unless it is among them.
    members: Vec<Box<dyn Device>>,
    listed: usize,
    offload: Offload,
}

fn is_expert(op: &Op) -> bool {
    matches!(op.kind, OpKind::Route(_) | OpKind::Experts(_))
}

fn stays_on_host(op: &Op) -> bool {
    matches!(&op.kind, OpKind::Embed(embed) if embed.stays_on_host)
}

fn layers(program: &Program) -> usize {
    program.ops.last().map_or(0, |op| op.layer + 1)
}

fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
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
            offload = Offload::default();
        }
        let Offload { shares, .. } = &offload;
        let extra = shares.iter().skip(listed).any(|&share| share > 0.0);
        ensure!(!extra, "-ts has {} shares for {listed} devices: list them with --device", shares.len());
        let valid = shares.iter().all(|share| (0.0..f32::INFINITY).contains(share));
        ensure!(valid && (shares.is_empty() || shares.iter().sum::<f32>() > 0.0), "-ts needs shares such as 3,1");
        if !members.iter().any(|device| device.is_host()) {
            members.push(host()?);
        }
        Ok(Self { members, listed, offload })
    }

    pub fn map(self, wrap: impl FnMut(Box<dyn Device>) -> Box<dyn Device>) -> Self {
        Self { members: self.members.into_iter().map(wrap).collect(), ..self }
    }

    /// Where a draft model and an image encoder run: the first device that is not the host, if there is one.
    pub fn main(&self) -> &dyn Device {
        let gpu = self.members.iter().find(|device| !device.is_host());
        &**gpu.unwrap_or(&self.members[0])
    }

    fn host(&self) -> usize {
        self.members.iter().position(|device| device.is_host()).expect("the host is a member")
    }

    fn requested(&self, program: &Program) -> Layout {
        let gpu_layers = self.offload.gpu_layers.unwrap_or(usize::MAX).min(layers(program));
        Layout { gpu_layers, cpu_experts: self.offload.cpu_experts.unwrap_or(0) }
    }

    fn default_shares(&self) -> Vec<f32> {
        let listed = &self.members[..self.listed];
        let known = listed.iter().all(|device| device.free_memory().is_some());
        let share = |device: &dyn Device| match device.free_memory() {
            _ if device.is_host() && self.members.len() > 1 => 0.0,
            Some(free) if known => free.max(1) as f32,
            _ => 1.0,
        };
        listed.iter().map(|device| share(&**device)).collect()
    }

    fn stages(&self, program: &Program, Layout { gpu_layers, cpu_experts }: Layout) -> Vec<Stage> {
        let host = self.host();
        let first = layers(program) - gpu_layers;
        let on_host = |op: &Op| op.layer < first || stays_on_host(op) || (is_expert(op) && op.layer < cpu_experts);
        let mut shares = self.offload.shares.clone();
        let mut sizes = vec![1.0; gpu_layers];
        if shares.is_empty() {
            shares = self.default_shares();
            for op in program.ops.iter().filter(|op| !on_host(op)) {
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
        program.stages(|op| if on_host(op) { host } else { owners[op.layer - first] })
    }

    /// The bytes that each member needs.
    fn needs(&self, stages: &[Stage], limits: &Limits) -> Vec<u64> {
        let mut fixed = vec![0; self.members.len()];
        let mut scratch = vec![0; self.members.len()];
        for (index, Stage { device, program, .. }) in stages.iter().enumerate() {
            let limits = stage_limits(stages, index, limits);
            let member = &self.members[*device];
            let pools = limits.each_pool_bytes(&program.cache).map(|bytes| member.allocation_bytes(bytes));
            fixed[*device] += member.weight_bytes(program) + member.rewind_bytes(program, &limits) + pools.sum::<u64>();
            let known = scratch[*device];
            let own = member.allocation_bytes(activation_bytes(program, &limits));
            scratch[*device] = if member.shares_scratch() { own.max(known) } else { own + known };
        }
        fixed.into_iter().zip(scratch).map(|(fixed, scratch)| fixed + scratch).collect()
    }

    /// Whether a layout leaves a share of each memory alone, with `more` bytes on the main device. The host counts
    /// only where it is the main device: otherwise it takes what nothing else can.
    fn is_roomy(&self, program: &Program, layout: Layout, limits: &Limits, more: u64) -> bool {
        let needs = self.needs(&self.stages(program, layout), limits);
        self.members.iter().zip(needs).all(|(device, needed)| {
            let is_main = std::ptr::addr_eq(&**device, self.main());
            // On the host the RAM tier and other programs need their part of what the weights leave.
            let (tenths, weights) = if device.is_host() { (7, weight_bytes(program)) } else { (9, 0) };
            let room = |free: u64| weights.min(free) + free.saturating_sub(weights) / 10 * tenths;
            let room = device.free_memory().map_or(u64::MAX, room);
            (device.is_host() && !is_main) || needed + if is_main { more } else { 0 } <= room
        })
    }

    /// Whether a model fits with room to spare as the flags place it, or if `without_experts`, once those have left.
    pub(super) fn holds(&self, program: &Program, limits: &Limits, more: u64, without_experts: bool) -> bool {
        let is_blind = self.members.iter().any(|device| !device.is_host() && device.free_memory().is_none());
        if is_blind && limits.pool_bytes(&program.cache) > BLIND_POOL_BYTES.max(weight_bytes(program) / 2) {
            return false;
        }
        let mut layout = self.requested(program);
        if without_experts && self.offload == Offload::default() {
            layout.cpu_experts = usize::MAX;
        }
        self.is_roomy(program, layout, limits, more)
    }

    /// Whether a model fits with room to spare as the flags place it, as far as the devices can tell.
    pub(super) fn is_roomy_as_requested(&self, program: &Program, limits: &Limits, more: u64) -> bool {
        self.is_roomy(program, self.requested(program), limits, more)
    }

    /// The least of a program's weights that stays in the host's memory.
    pub(super) fn host_weights(&self, program: &Program) -> u64 {
        let rooms = self.members.iter().filter(|device| !device.is_host()).map(|device| device.free_memory());
        rooms.map(|free| free.unwrap_or(u64::MAX)).fold(weight_bytes(program), u64::saturating_sub)
    }

    /// The layout that fits with the least on the host.
    fn fitted(&self, program: &Program, limits: &Limits) -> Layout {
        let all = layers(program);
        let with_experts = program.ops.iter().rfind(|op| is_expert(op)).map_or(0, |op| op.layer + 1);
        let experts_leave = (0..=with_experts).map(|cpu_experts| Layout { gpu_layers: all, cpu_experts });
        let layers_leave = (0..all).rev().map(|gpu_layers| Layout { gpu_layers, cpu_experts: with_experts });
        let layouts: Vec<_> = experts_leave.chain(layers_leave).collect();
        let is_tight = |layout: &Layout| !self.is_roomy(program, *layout, limits, 0);
        let first = if is_tight(&layouts[0]) { layouts.partition_point(is_tight) } else { 0 };
        layouts[first.min(layouts.len() - 1)]
    }

    fn plan(&self, program: &Program, limits: &Limits) -> Result<Vec<Stage>> {
        let is_free = self.offload == Offload::default();
        let stages = self.stages(program, if is_free { self.fitted(program, limits) } else { self.requested(program) });
        let needs = self.needs(&stages, limits);
        for (device, &needed) in self.members.iter().zip(&needs) {
            let Some(free) = device.free_memory().filter(|&free| free < needed) else { continue };
            let remedy = match self.fitted(program, limits) {
                _ if device.is_host() => {
                    "use a shorter context (-c), fewer slots (-np) or a smaller quantisation".into()
                }
                Layout { gpu_layers, cpu_experts: 0 } => format!("-ngl {gpu_layers} would fit"),
                Layout { gpu_layers, cpu_experts } => format!("-ngl {gpu_layers} --n-cpu-moe {cpu_experts} would fit"),
            };
            let id = &device.info().id;
            let needed = mib(needed);
            bail!("the model needs {needed} MiB on {id}, which has {} MiB free: {remedy}", free >> 20);
        }
        let used = needs.iter().enumerate().filter(|(_, needed)| **needed > 0);
        let line = |(index, &needed): (usize, &u64)| {
            format!("{} has {} ({} MiB)", self.members[index].info().id, contents(&stages, index), mib(needed))
        };
        tracing::info!("placement: {}", used.map(line).collect::<Vec<_>>().join("; "));
        Ok(stages)
    }
}

/// What a device runs, in words.
fn contents(stages: &[Stage], device: usize) -> String {
    let head = stages.last().map_or(0, |stage| layers(&stage.program) - 1);
    let ops = || stages.iter().filter(|stage| stage.device == device).flat_map(|stage| &stage.program.ops);
    let dense: Vec<_> = ops().filter(|op| matches!(op.kind, OpKind::Matmul(_))).map(|op| op.layer).collect();
    let experts: Vec<_> = ops().filter(|op| is_expert(op) && !dense.contains(&op.layer)).map(|op| op.layer).collect();
    let span = |layers: &[usize]| match (layers.first()?, layers.iter().rfind(|&&layer| layer < head)?) {
        (first, last) if first == last => Some(format!("layer {first}")),
        (first, last) => Some(format!("layers {first} to {last}")),
    };
    let parts = [
        span(&dense),
        span(&experts).map(|layers| format!("the experts of {layers}")),
        dense.contains(&head).then(|| "the head".to_owned()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" and ")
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
        let stages = self.plan(program, limits)?;
        if let [only] = &stages[..] {
            return self.members[only.device].load(program, limits);
        }
        let load = |(index, stage): (usize, &Stage)| {
            self.members[stage.device].load(&stage.program, &stage_limits(&stages, index, limits))
        };
        let backends = stages.iter().enumerate().map(load).collect::<Result<_>>()?;
        Ok(Box::new(Split::new(program, limits.cache_type, stages, backends)))
    }
}

#[cfg(test)]
mod tests;
