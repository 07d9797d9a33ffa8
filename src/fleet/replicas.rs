//! Deals devices, memory and threads out to the replicas of one model.

use crate::backend::cpu::host;
use crate::backend::expert_cache::{ExpertCache, Link};
use crate::backend::select::DeviceId;
use crate::backend::tuning::Tuning;
use crate::backend::{Backend, Device, DeviceInfo, Limits};
use crate::error::Result;
use crate::placement;
use crate::placement::{DeviceChoice, Devices, Offload, Options, weight_bytes};
use crate::program::Program;

/// Calls `start` for each of `options.replicas` in turn. `promised` bytes of the host's free memory are other models'.
pub fn start_each<T>(
    (choice, offload, threads): (&DeviceChoice, Offload, Option<usize>),
    program: &Program,
    options: &Options,
    promised: u64,
    start: impl Fn(&Devices, &Options) -> Result<T>,
) -> Result<Vec<T>> {
    let count = options.replicas;
    let unpromised = |free: u64| free.saturating_sub(promised);
    if count == 1 {
        let withhold = |device: Box<dyn Device>| -> Box<dyn Device> {
            if promised == 0 || !device.is_host() {
                return device;
            }
            let at_first = device.free_memory();
            Box::new(MemoryQuota { device, allowance: at_first.map(unpromised), at_first })
        };
        return Ok(vec![start(&placement::choose(choice, offload, threads, program)?.map(withhold), options)?]);
    }
    let hands = deal(&listed(choice, &offload, count, program)?, count);
    let threads = (threads.unwrap_or_else(host::cores) / count).max(1);
    // The host holds the weights once, and its pools take memory only as they fill, so it is measured once too.
    let weights = weight_bytes(program);
    let of_host =
        host::free_memory().map(unpromised).map(|free| weights.min(free) + free.saturating_sub(weights) / count as u64);
    let start_one = |(index, hand): (usize, &Vec<DeviceId>)| {
        let _log = tracing::info_span!("replica", index).entered();
        let share = |device: Box<dyn Device>| -> Box<dyn Device> {
            let id = device.info().id.parse().ok();
            let at_first = device.free_memory();
            let takers = hands[index..].iter().filter(|hand| id.is_some_and(|id| hand.contains(&id))).count().max(1);
            let allowance = if id == Some(DeviceId::Cpu) { of_host } else { at_first.map(|free| free / takers as u64) };
            Box::new(MemoryQuota { device, allowance, at_first })
        };
        let devices = placement::choose(&DeviceChoice::Named(hand.clone()), offload.clone(), Some(threads), program)?;
        // The first keeps the folder of a server without replicas.
        let disk = options
            .disk
            .as_ref()
            .map(|root| if index == 0 { root.clone() } else { root.join(format!("replica-{index}")) });
        start(&devices.map(share), &Options { disk, ..options.clone() })
    };
    hands.iter().enumerate().map(start_one).collect()
}

/// What is named, or else as many GPUs as the replicas can use, or else the CPU.
fn listed(choice: &DeviceChoice, offload: &Offload, count: usize, program: &Program) -> Result<Vec<DeviceId>> {
    if let DeviceChoice::Named(ids) = choice {
        return Ok(ids.clone());
    }
    let for_all = Offload { shares: vec![1.0; count * offload.shares.len().max(1)], ..offload.clone() };
    let gpus =
        if offload.gpu_layers == Some(0) { Err("-ngl is 0".into()) } else { placement::find_gpus(&for_all, program) };
    match gpus {
        Ok(gpus) => gpus.iter().map(|gpu| gpu.info().id.parse()).collect(),
        Err(reasons) => {
            tracing::info!("the replicas run on the CPU, since no GPU can be used ({reasons})");
            Ok(vec![DeviceId::Cpu])
        }
    }
}

/// Deals in turn until every device is taken and every replica has one.
fn deal(ids: &[DeviceId], count: usize) -> Vec<Vec<DeviceId>> {
    let hand = |first: usize| (first..ids.len().max(count)).step_by(count).map(|turn| ids[turn % ids.len()]).collect();
    (0..count).map(hand).collect()
}

/// A device of whose memory one model or replica sees only its part.
struct MemoryQuota {
    device: Box<dyn Device>,
    allowance: Option<u64>,
    at_first: Option<u64>,
}

impl Device for MemoryQuota {
    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    fn is_host(&self) -> bool {
        self.device.is_host()
    }

    fn rounds_to_bf16(&self) -> bool {
        self.device.rounds_to_bf16()
    }

    fn free_memory(&self) -> Option<u64> {
        Some(self.allowance?.saturating_sub(self.at_first?.saturating_sub(self.device.free_memory()?)))
    }

    fn weight_bytes(&self, program: &Program) -> u64 {
        self.device.weight_bytes(program)
    }

    fn allocation_bytes(&self, bytes: u64) -> u64 {
        self.device.allocation_bytes(bytes)
    }

    fn shares_scratch(&self) -> bool {
        self.device.shares_scratch()
    }

    fn rewind_bytes(&self, program: &Program, limits: &Limits) -> u64 {
        self.device.rewind_bytes(program, limits)
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        self.device.load(program, limits)
    }

    fn link(&self) -> Link {
        self.device.link()
    }

    fn load_cached(&self, program: &Program, limits: &Limits, cache: ExpertCache) -> Result<Box<dyn Backend>> {
        self.device.load_cached(program, limits, cache)
    }

    fn driver(&self) -> String {
        self.device.driver()
    }

    fn tuning(&self) -> Tuning {
        self.device.tuning()
    }
}

#[cfg(test)]
mod tests {
    use super::DeviceId::Cuda;
    use super::*;

    #[test]
    fn devices_are_dealt_in_turn() {
        assert_eq!(deal(&[Cuda(0), Cuda(1)], 3), [[Cuda(0)], [Cuda(1)], [Cuda(0)]]);
        assert_eq!(deal(&[0, 1, 2].map(Cuda), 2), [vec![Cuda(0), Cuda(2)], vec![Cuda(1)]]);
    }
}
