//! Chooses the devices for a model.

use std::str::FromStr;

use super::layers::Devices;
use super::memory::weight_bytes;
use super::offload::Offload;
use crate::backend::select::{self, DeviceId};
use crate::backend::{Device, DeviceInfo};
use crate::check::CheckedDevice;
use crate::error::{Error, Result, ensure};
use crate::program::Program;

/// What `--device` says.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub enum DeviceChoice {
    #[default]
    Auto,
    /// At least one.
    Named(Vec<DeviceId>),
}

impl FromStr for DeviceChoice {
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

/// A named device opens and passes the self-test, or fails. `auto` takes the first of CUDA, hardware wgpu adapters and the CPU that passes a
/// self-test of the kernels that `program` needs.
pub fn choose(choice: &DeviceChoice, offload: Offload, threads: Option<usize>, program: &Program) -> Result<Devices> {
    let (found, why) = match choice {
        DeviceChoice::Named(ids) => {
            (ids.iter().map(|&id| open(id, threads)).collect::<Result<_>>()?, "as named".into())
        }
        DeviceChoice::Auto if offload.gpu_layers == Some(0) => {
            (vec![open(DeviceId::Cpu, threads)?], "since -ngl is 0".into())
        }
        DeviceChoice::Auto => match find_gpus(&offload, program) {
            Ok(gpus) => (gpus, "a GPU that passes the self-test".into()),
            Err(reasons) => {
                let cpu = open(DeviceId::Cpu, threads)?;
                (vec![cpu], format!("since no GPU can be used ({reasons})"))
            }
        },
    };
    for device in &found {
        tracing::info!("device: {} ({}), {why}", device.info().id, device.info().description);
    }
    Devices::new(found, || open(DeviceId::Cpu, threads), offload)
}

/// GPUs of one kind: as many as `-ts` has shares, or else until the weights take at most half of their memory, since
/// one card is faster than two that take turns.
pub fn find_gpus(offload: &Offload, program: &Program) -> std::result::Result<Vec<Box<dyn Device>>, String> {
    let mut found = Vec::<Box<dyn Device>>::new();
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
            match info.id.parse().and_then(|id| open_tested(id, program)) {
                Ok(device) => found.push(device),
                Err(error) => {
                    tracing::warn!("passing over {} ({}): {error}", info.id, info.description);
                    reasons.push(format!("{} was passed over", info.id));
                }
            }
            let free = found.iter().map(|device| device.free_memory().unwrap_or(u64::MAX)).fold(0, u64::saturating_add);
            if found.len() >= offload.shares.len().max(1) && free / 2 >= weight_bytes(program) {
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
    let line = |info: &DeviceInfo| {
        let free =
            info.id.parse::<DeviceId>().and_then(|id| id.open(Some(1))).ok().and_then(|device| device.free_memory());
        let free = free.map(|bytes| format!(", {} MiB free", bytes >> 20)).unwrap_or_default();
        format!("{}: {}{free}", info.id, info.description)
    };
    let lines = |(kind, found): (&str, Result<Vec<DeviceInfo>>)| match found {
        Ok(devices) => devices.iter().map(line).collect(),
        Err(error) => vec![format!("no {kind} device: {error}")],
    };
    [("CUDA", select::cuda_devices()), ("wgpu", select::wgpu_devices()), ("CPU", cpu)]
        .into_iter()
        .flat_map(lines)
        .collect()
}

/// Whatever is loaded on it is first tuned for and self-tested.
fn open(id: DeviceId, threads: Option<usize>) -> Result<Box<dyn Device>> {
    Ok(Box::new(CheckedDevice::new(id.open(threads)?)?))
}

fn open_tested(id: DeviceId, program: &Program) -> Result<Box<dyn Device>> {
    let device = CheckedDevice::new(id.open(None)?)?;
    device.self_test(program)?;
    Ok(Box::new(device))
}
