//! What a program takes in memory, and loading it if it fits.

use std::collections::HashSet;

use crate::backend::{Backend, Device, Limits};
use crate::error::{Result, ensure};
use crate::program::{Op, OpKind, Plan, Program, WeightId};

/// The bytes that a model takes on one device.
#[derive(Debug, Clone, Copy, Default)]
pub struct Need {
    pub weights: u64,
    /// The cache of the context.
    pub pools: u64,
    pub scratch: u64,
    /// What runs beside it.
    pub companions: u64,
    pub expert_cache: u64,
    /// On the host: the second copy of experts from which a GPU fetches them.
    pub pinned: u64,
    /// On the host: weights that are read from the file as they are needed, and are not in the total.
    pub in_file: u64,
}

impl Need {
    pub fn total(&self) -> u64 {
        (self.weights + self.pools + self.scratch + self.expert_cache + self.pinned).saturating_add(self.companions)
    }
}

/// What else goes on the main device.
#[derive(Default)]
pub struct Beside {
    pub bytes: u64,
    /// The weights among those bytes, or on the device already, that a model need not bring again.
    pub weights: HashSet<WeightId>,
}

impl Beside {
    pub fn program(program: &Program, limits: &Limits) -> Self {
        Self {
            bytes: footprint(program, limits),
            weights: program.weights().iter().map(|weight| weight.id()).collect(),
        }
    }

    /// Whether it has all of an op's weights.
    pub(super) fn shares(&self, op: &Op) -> bool {
        !self.weights.is_empty() && op.kind.weights().iter().all(|weight| self.weights.contains(&weight.id()))
    }
}

pub fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

pub fn weight_bytes(program: &Program) -> u64 {
    program.weights().iter().map(|weight| weight.bytes() as u64).sum()
}

pub fn activation_bytes(program: &Program, limits: &Limits) -> u64 {
    (Plan::new(program, limits.max_rows, limits.max_outputs).floats * size_of::<f32>()) as u64
}

/// What a GPU keeps of each choice of an expert, beside the activations: its hidden values and its result.
pub fn experts_scratch_bytes(program: &Program, limits: &Limits) -> u64 {
    let floats = |op: &Op| match &op.kind {
        OpKind::Experts(op) => op.top_k() * (op.up.weight.rows + op.down.weight.rows),
        _ => 0,
    };
    (limits.max_rows * program.ops.iter().map(floats).max().unwrap_or(0) * size_of::<f32>()) as u64
}

/// The memory that a loaded program takes when its pools are full.
pub fn footprint(program: &Program, limits: &Limits) -> u64 {
    weight_bytes(program) + activation_bytes(program, limits) + limits.pool_bytes(&program.cache)
}

/// The same beyond the weights that it shares with another program.
pub fn footprint_beside(program: &Program, limits: &Limits, other: &Program) -> u64 {
    let theirs: Vec<_> = other.weights().iter().map(|weight| weight.id()).collect();
    let shared = program.weights().into_iter().filter(|weight| theirs.contains(&weight.id()));
    footprint(program, limits) - shared.map(|weight| weight.bytes() as u64).sum::<u64>()
}

pub fn load(device: &dyn Device, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
    for dtype in [limits.cache_type.k, limits.cache_type.v] {
        let odd = program.cache.layers.iter().find(|layer| layer.head_dim % dtype.block_len() != 0);
        ensure!(odd.is_none(), "a {dtype} cache needs head sizes that are multiples of {}: use f16", dtype.block_len());
    }
    let bytes = footprint(program, limits);
    let free = device.free_memory().unwrap_or(u64::MAX);
    let id = &device.info().id;
    let needed = mib(bytes);
    let remedy = "use a shorter context (-c) or a smaller quantisation";
    ensure!(bytes <= free, "the model needs {needed} MiB and {id} has {} MiB free: {remedy}", free >> 20);
    device.load(program, limits)
}
