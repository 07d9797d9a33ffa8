//! Names, lists and opens devices.

use std::str::FromStr;
use std::sync::Arc;

use super::changed::ChangedKernels;
use super::{Device, DeviceInfo, reference};
use crate::error::{Error, Result, bail};

/// One device, as `--device` names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceId {
    Cpu,
    Cuda(usize),
    Wgpu(usize),
    Reference,
}

impl FromStr for DeviceId {
    type Err = Error;

    /// Takes llama-server's spellings too: `CUDA0`, `Vulkan1`, `none`.
    fn from_str(name: &str) -> Result<Self> {
        let lower = name.trim().to_ascii_lowercase();
        let kind = lower.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &lower[kind.len()..];
        let index = if digits.is_empty() && !kind.ends_with(':') { Some(0) } else { digits.parse().ok() };
        Ok(match (kind.trim_end_matches(':'), index) {
            ("cpu" | "none", Some(0)) => Self::Cpu,
            ("reference", Some(0)) => Self::Reference,
            ("cuda", Some(index)) => Self::Cuda(index),
            ("wgpu" | "vulkan" | "metal" | "mtl", Some(index)) => Self::Wgpu(index),
            _ => bail!("unknown device {name:?}: use auto, cpu, cuda[:N], wgpu[:N] or reference"),
        })
    }
}

impl DeviceId {
    /// `threads` is how many the CPU backend uses; by default, one for each core.
    pub fn open(self, threads: Option<usize>) -> Result<Box<dyn Device>> {
        self.open_with(threads, Arc::new(ChangedKernels::from_env()?))
    }

    pub fn open_with(self, threads: Option<usize>, changed: Arc<ChangedKernels>) -> Result<Box<dyn Device>> {
        match self {
            Self::Cpu => Ok(Box::new(super::cpu::Cpu::new(threads)?)),
            Self::Cuda(index) => Ok(Box::new(super::cuda::Cuda::open(index, changed)?)),
            Self::Wgpu(index) => Ok(Box::new(super::wgpu::Wgpu::open(index, changed)?)),
            Self::Reference => Ok(Box::new(reference::Reference::new())),
        }
    }
}

/// The CUDA devices, or why there are none.
pub fn cuda_devices() -> Result<Vec<DeviceInfo>> {
    super::cuda::devices()
}

/// The wgpu adapters, best first, or why there are none.
pub fn wgpu_devices() -> Result<Vec<DeviceInfo>> {
    super::wgpu::devices()
}
