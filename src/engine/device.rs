//! Chooses the device for a model, and loads the model if it fits.

use std::str::FromStr;

use crate::backend::select::{self, DeviceId};
use crate::backend::{Backend, Device, DeviceInfo, Limits};
use crate::check;
use crate::error::{Error, Result, ensure};
use crate::program::{Plan, Program};

/// What `--device` says.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Choice {
    #[default]
    Auto,
    Named(DeviceId),
}

impl FromStr for Choice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name.eq_ignore_ascii_case("auto") { Ok(Self::Auto) } else { name.parse().map(Self::Named) }
    }
}

/// A named device opens or fails. `auto` takes the first of CUDA, a hardware wgpu adapter and the CPU that holds the
/// weights and passes a self-test of the kernels that `program` needs.
pub fn choose(choice: Choice, threads: Option<usize>, program: &Program) -> Result<Box<dyn Device>> {
    let announce = |device: Box<dyn Device>, why: &str| {
        tracing::info!("device: {} ({}), {why}", device.info().id, device.info().description);
        device
    };
    if let Choice::Named(id) = choice {
        return Ok(announce(id.open(threads)?, "as named"));
    }
    let mut reasons = Vec::new();
    type Family = (&'static str, fn() -> Result<Vec<DeviceInfo>>);
    for (family, list) in [("CUDA", select::cuda_devices), ("wgpu", select::wgpu_devices)] as [Family; 2] {
        let devices = list().map(|devices| devices.into_iter().filter(|info| info.hardware).collect::<Vec<_>>());
        match &devices {
            Err(error) => reasons.push(format!("{family}: {error}")),
            Ok(none) if none.is_empty() => reasons.push(format!("{family}: no GPU")),
            Ok(_) => {}
        }
        for info in devices.unwrap_or_default() {
            match info.id.parse().and_then(|id| open_tested(id, threads, program)) {
                Ok(device) => return Ok(announce(device, "the first GPU to pass the self-test")),
                Err(error) => {
                    tracing::warn!("passing over {} ({}): {error}", info.id, info.description);
                    reasons.push(format!("{} was passed over", info.id));
                }
            }
        }
    }
    let cpu = DeviceId::Cpu.open(threads)?;
    self_test(&*cpu, program)?;
    Ok(announce(cpu, &format!("since no GPU can be used ({})", reasons.join("; "))))
}

/// A line for each device, and for each kind of which there is none.
pub fn list() -> Vec<String> {
    let cpu = DeviceId::Cpu.open(None).map(|cpu| vec![cpu.info().clone()]);
    let lines = |(kind, found): (&str, Result<Vec<DeviceInfo>>)| match found {
        Ok(devices) => devices.iter().map(|info| format!("{}: {}", info.id, info.description)).collect(),
        Err(error) => vec![format!("no {kind} device: {error}")],
    };
    [("CUDA", select::cuda_devices()), ("wgpu", select::wgpu_devices()), ("CPU", cpu)]
        .into_iter()
        .flat_map(lines)
        .collect()
}

fn open_tested(id: DeviceId, threads: Option<usize>, program: &Program) -> Result<Box<dyn Device>> {
    let device = id.open(threads)?;
    ensure_fits(&*device, weight_bytes(program), "use a smaller quantisation")?;
    self_test(&*device, program)?;
    Ok(device)
}

fn self_test(device: &dyn Device, program: &Program) -> Result<()> {
    for case in check::quick(program) {
        case.run(device, 1).map_err(|error| error.during(format_args!("the self-test failed in {}", case.name)))?;
    }
    Ok(())
}

pub fn weight_bytes(program: &Program) -> u64 {
    program.weights().iter().map(|weight| weight.bytes() as u64).sum()
}

/// The memory that a loaded program takes when its pools are full.
pub fn footprint(program: &Program, limits: &Limits) -> u64 {
    let activations = Plan::new(program, limits.max_rows, limits.max_outputs).floats * size_of::<f32>();
    weight_bytes(program) + activations as u64 + limits.pool_bytes(&program.cache)
}

fn ensure_fits(device: &dyn Device, bytes: u64, remedy: &str) -> Result<()> {
    let free = device.free_memory().unwrap_or(u64::MAX);
    let (id, needed, free_mib) = (&device.info().id, bytes.div_ceil(1 << 20), free >> 20);
    ensure!(bytes <= free, "the model needs {needed} MiB and {id} has {free_mib} MiB free: {remedy}");
    Ok(())
}

pub fn load(device: &dyn Device, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
    for dtype in [limits.cache_type.k, limits.cache_type.v] {
        let odd = program.cache.layers.iter().find(|layer| layer.head_dim % dtype.block_len() != 0);
        ensure!(odd.is_none(), "a {dtype} cache needs head sizes that are multiples of {}: use f16", dtype.block_len());
    }
    ensure_fits(device, footprint(program, limits), "use a shorter context (-c) or a smaller quantisation")?;
    device.load(program, limits)
}
