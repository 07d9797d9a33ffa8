//! The kernels in shaders/, on Vulkan, Metal or Direct3D 12 through wgpu.

mod attend;
mod dispatch;
mod gpu;
mod loaded;
mod matmul;
mod pools;
mod rowwise;
mod scan;
#[cfg(test)]
mod tests;
mod timing;
mod weights;

use std::sync::Arc;

use gpu::{Gpu, Variants};

use super::{Backend, Ceilings, Device, DeviceInfo, Limits};
use crate::error::{Context, Result, ensure};
use crate::program::Program;

pub struct Wgpu {
    info: DeviceInfo,
    gpu: Arc<Gpu>,
}

/// Discrete GPUs first, imitations last.
fn adapters() -> Result<Vec<(DeviceInfo, wgpu::Adapter)>> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    (descriptor.backends, descriptor.flags) = (wgpu::Backends::PRIMARY, wgpu::InstanceFlags::empty());
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    ensure!(!adapters.is_empty(), "no Vulkan, Metal or Direct3D 12 driver is installed");
    use wgpu::DeviceType::*;
    let kinds = [DiscreteGpu, IntegratedGpu, VirtualGpu, Other, Cpu];
    adapters.sort_by_key(|adapter| kinds.iter().position(|&kind| kind == adapter.get_info().device_type));
    let describe = |(index, adapter): (usize, wgpu::Adapter)| {
        let wgpu::AdapterInfo { name, backend, device_type, .. } = adapter.get_info();
        let (id, description) = (format!("wgpu:{index}"), format!("{name}, {backend}"));
        (DeviceInfo { id, description, hardware: device_type != Cpu }, adapter)
    };
    Ok(adapters.into_iter().enumerate().map(describe).collect())
}

pub fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(adapters()?.into_iter().map(|(info, _)| info).collect())
}

impl Wgpu {
    /// `SEGNO_WGPU_VARIANTS` may list which of `subgroups`, `f16`, `packed-dot` and `unroll` to use, or say `none`.
    pub fn open(index: usize) -> Result<Self> {
        let variants = std::env::var("SEGNO_WGPU_VARIANTS").ok().map(|list| list.parse()).transpose()?;
        Self::with(index, variants, u64::MAX)
    }

    /// No binding of weights or cache is larger than `binding_bytes`.
    fn with(index: usize, variants: Option<Variants>, binding_bytes: u64) -> Result<Self> {
        let mut adapters =
            adapters().map_err(|error| error.during(format_args!("cannot use wgpu:{index}")))?.into_iter();
        let (mut info, adapter) =
            adapters.nth(index).context(|| format!("there is no wgpu:{index}: see --list-devices"))?;
        let gpu = Gpu::open(&adapter, variants, binding_bytes).map_err(|error| error.during(&info.id))?;
        info.description += &format!(", {}", gpu.variants);
        Ok(Self { info, gpu: Arc::new(gpu) })
    }
}

impl Device for Wgpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// wgpu does not tell.
    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn ceilings(&self, bytes: usize) -> Result<Ceilings> {
        timing::ceilings(&self.gpu, bytes)
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        Ok(Box::new(loaded::Loaded::new(self.gpu.clone(), program, limits)?))
    }
}
