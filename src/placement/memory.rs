//! What a program takes in memory, and loading it if it fits.

use crate::backend::{Backend, Device, Limits};
use crate::error::{Result, ensure};
use crate::program::{Plan, Program};

pub fn weight_bytes(program: &Program) -> u64 {
    program.weights().iter().map(|weight| weight.bytes() as u64).sum()
}

pub fn activation_bytes(program: &Program, limits: &Limits) -> u64 {
    (Plan::new(program, limits.max_rows, limits.max_outputs).floats * size_of::<f32>()) as u64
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
    let needed = bytes.div_ceil(1 << 20);
    let remedy = "use a shorter context (-c) or a smaller quantisation";
    ensure!(bytes <= free, "the model needs {needed} MiB and {id} has {} MiB free: {remedy}", free >> 20);
    device.load(program, limits)
}
