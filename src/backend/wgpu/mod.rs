//! The kernels in shaders/, on Vulkan, Metal or Direct3D 12 through wgpu.

mod adapters;
mod attend;
mod dispatch;
mod gpu;
mod in_parts;
mod kept;
mod loaded;
mod matmul;
mod memory;
mod pools;
mod product;
mod rowwise;
mod scan;
mod slots;
mod sparse;
#[cfg(test)]
mod tests;
mod timing;
mod variants;
mod weights;

use std::sync::Arc;

use adapters::adapters;
use gpu::Gpu;
use memory::Memory;
use variants::Variants;

use super::changed::ChangedKernels;
use super::expert_cache::{ExpertCache, Link};
use super::tuning::{Setting, Tuning};
use super::{Backend, Ceilings, Device, DeviceInfo, Limits};
use crate::error::{Context, Result};
use crate::program::Program;

#[derive(Clone)]
pub struct Wgpu {
    info: DeviceInfo,
    driver: String,
    gpu: Arc<Gpu>,
    is_fixed: bool,
    memory: Arc<Memory>,
}

pub fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(adapters()?.into_iter().map(|(info, _)| info).collect())
}

impl Wgpu {
    /// `SEGNO_WGPU_VARIANTS` may list the variants to use, or say `none`.
    pub fn open(index: usize, changed: Arc<ChangedKernels>) -> Result<Self> {
        let variants = std::env::var("SEGNO_WGPU_VARIANTS").ok().map(|list| list.parse()).transpose()?;
        Self::with(index, variants, u64::MAX, changed)
    }

    /// No binding of weights or cache is larger than `binding_bytes`.
    fn with(
        index: usize,
        variants: Option<Variants>,
        binding_bytes: u64,
        changed: Arc<ChangedKernels>,
    ) -> Result<Self> {
        let mut adapters =
            adapters().map_err(|error| error.during(format_args!("cannot use wgpu:{index}")))?.into_iter();
        let (info, adapter) =
            adapters.nth(index).context(|| format!("there is no wgpu:{index}: see --list-devices"))?;
        let wgpu::AdapterInfo { driver, driver_info, device_type, .. } = adapter.get_info();
        let driver = format!("{driver} {driver_info}{}", changed.label());
        let gpu = Gpu::open(&adapter, variants, binding_bytes, changed).map_err(|error| error.during(&info.id))?;
        let memory = Arc::new(Memory::new(&gpu, device_type)?);
        Ok(Self { info, driver, gpu: Arc::new(gpu), is_fixed: variants.is_some(), memory })
    }
}

impl Device for Wgpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Option<u64> {
        Some(self.memory.free(&self.gpu))
    }

    fn driver(&self) -> String {
        self.driver.clone()
    }

    fn tuning(&self) -> Tuning {
        self.gpu.variants.tuning()
    }

    fn settings(&self, _every: bool) -> Vec<Setting> {
        if self.is_fixed { Vec::new() } else { Variants::possible(self.gpu.device.features()).settings() }
    }

    fn tuned(&self, tuning: &Tuning) -> Result<Box<dyn Device>> {
        let mut gpu = Gpu::clone(&self.gpu);
        gpu.variants = Variants::new(tuning).within(Variants::possible(gpu.device.features()));
        Ok(Box::new(Self { gpu: Arc::new(gpu), ..self.clone() }))
    }

    fn ceilings(&self, bytes: usize) -> Result<Ceilings> {
        timing::ceilings(&self.gpu, bytes)
    }

    fn link(&self) -> Link {
        let most_scratch = self.gpu.device.limits().max_storage_buffer_binding_size;
        if self.memory.is_unified { Link::Unified } else { Link::Staged { most_scratch } }
    }

    fn load_cached(&self, _program: &Program, limits: &Limits, cache: ExpertCache) -> Result<Box<dyn Backend>> {
        let loaded = loaded::Loaded::new(self.gpu.clone(), &cache.layout.program, limits)?;
        Ok(Box::new(loaded.with_cache(cache, limits)?))
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        super::uncached::load(program, limits, |program, limits| {
            Ok(super::deterministic::wrap(loaded::Loaded::new(self.gpu.clone(), program, limits)?, program, limits))
        })
    }
}
