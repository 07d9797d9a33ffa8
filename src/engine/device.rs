//! Chooses the devices for a model, and loads the model if it fits.

use std::str::FromStr;

use super::placement::{Devices, Wishes};
use crate::backend::select::{self, DeviceId};
use crate::backend::{Backend, Device, DeviceInfo, Limits};
use crate::check;
use crate::error::{Error, Result, ensure};
use crate::program::{Plan, Program};

/// What `--device` says.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub enum Choice {
    #[default]
    Auto,
    /// At least one.
    Named(Vec<DeviceId>),
}

impl FromStr for Choice {
    type Err = Error;

    fn from_str(names: &str) -> Result<Self> {
        if names.eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        let ids: Vec<DeviceId> = names.split(',').map(str::parse).collect::<Result<_>>()?;
        ensure!((1..ids.len()).all(|index| !ids[..index].contains(&ids[index])), "a device is listed twice");
        Ok(Self::Named(ids))
    }
}

/// A named device opens or fails. `auto` takes the first of CUDA, hardware wgpu adapters and the CPU that passes a
/// self-test of the kernels that `program` needs.
pub fn choose(choice: &Choice, wishes: Wishes, threads: Option<usize>, program: &Program) -> Result<Devices> {
    let (found, why) = match choice {
        Choice::Named(ids) => (ids.iter().map(|id| id.open(threads)).collect::<Result<_>>()?, "as named".into()),
        Choice::Auto if wishes.gpu_layers == Some(0) => (vec![DeviceId::Cpu.open(threads)?], "since -ngl is 0".into()),
        Choice::Auto => match find_gpus(&wishes, program) {
            Ok(gpus) => (gpus, "a GPU that passes the self-test".into()),
            Err(reasons) => {
                let cpu = open_tested(DeviceId::Cpu, threads, program)?;
                (vec![cpu], format!("since no GPU can be used ({reasons})"))
            }
        },
    };
    for device in &found {
        tracing::info!("device: {} ({}), {why}", device.info().id, device.info().description);
    }
    Devices::new(found, || DeviceId::Cpu.open(threads), wishes)
}

/// GPUs of one kind: as many as `-ts` has shares, or else until the weights take at most half of their memory, since
/// one card is faster than two that take turns.
pub(super) fn find_gpus(wishes: &Wishes, program: &Program) -> std::result::Result<Vec<Box<dyn Device>>, String> {
    let (mut found, mut reasons) = (Vec::<Box<dyn Device>>::new(), Vec::new());
    type Family = (&'static str, fn() -> Result<Vec<DeviceInfo>>);
    for (family, list) in [("CUDA", select::cuda_devices), ("wgpu", select::wgpu_devices)] as [Family; 2] {
        let devices = list().map(|devices| devices.into_iter().filter(|info| info.hardware).collect::<Vec<_>>());
        match &devices {
            Err(error) => reasons.push(format!("{family}: {error}")),
            Ok(none) if none.is_empty() => reasons.push(format!("{family}: no GPU")),
            Ok(_) => {}
        }
        for info in devices.unwrap_or_default() {
            match info.id.parse().and_then(|id| open_tested(id, None, program)) {
                Ok(device) => found.push(device),
                Err(error) => {
                    tracing::warn!("passing over {} ({}): {error}", info.id, info.description);
                    reasons.push(format!("{} was passed over", info.id));
                }
            }
            let free = found.iter().map(|device| device.free_memory().unwrap_or(u64::MAX)).fold(0, u64::saturating_add);
            if found.len() >= wishes.shares.len().max(1) && free / 2 >= weight_bytes(program) {
                break;
            }
        }
        if !found.is_empty() {
            return Ok(found);
        }
    }
    Err(reasons.join("; "))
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
    for case in check::quick(program) {
        case.run(&*device, 1).map_err(|error| error.during(format_args!("the self-test failed in {}", case.name)))?;
    }
    Ok(device)
}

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

pub fn load(device: &dyn Device, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
    for dtype in [limits.cache_type.k, limits.cache_type.v] {
        let odd = program.cache.layers.iter().find(|layer| layer.head_dim % dtype.block_len() != 0);
        ensure!(odd.is_none(), "a {dtype} cache needs head sizes that are multiples of {}: use f16", dtype.block_len());
    }
    let (bytes, free) = (footprint(program, limits), device.free_memory().unwrap_or(u64::MAX));
    let (id, needed, remedy) =
        (&device.info().id, bytes.div_ceil(1 << 20), "use a shorter context (-c) or a smaller quantisation");
    ensure!(bytes <= free, "the model needs {needed} MiB and {id} has {} MiB free: {remedy}", free >> 20);
    device.load(program, limits)
}
