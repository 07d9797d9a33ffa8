//! How much of an adapter's memory is free: by the system's budget where it tells one, and by trial where not.

use std::sync::OnceLock;

use super::gpu::Gpu;
use crate::backend::cpu::host;
use crate::error::{Context, Result};

/// The most MiB that one opening of an adapter may hold.
const CAP_VARIABLE: &str = "SEGNO_WGPU_MEMORY";
/// A trial takes memory in pieces of this size, and gives up on a driver that grants so many.
const TRIAL_BYTES: u64 = 128 << 20;
const MOST_TRIALS: usize = 1024;

/// What the system tells of the memory, in bytes.
struct Budget {
    /// Of the largest part that is local to the device.
    size: u64,
    free: u64,
    /// In all its parts together.
    all_free: u64,
}

pub struct Memory {
    /// Whether it is the host's. A firmware may instead have set more aside for an integrated GPU than the host has left.
    pub is_unified: bool,
    cap: Option<u64>,
    /// All that a trial has found, in use or not.
    tried: OnceLock<u64>,
}

impl Memory {
    pub fn new(gpu: &Gpu, kind: wgpu::DeviceType) -> Result<Self> {
        let parse =
            |text: String| text.trim().parse::<u32>().context(|| format!("{CAP_VARIABLE} must be a number of MiB"));
        let cap = std::env::var(CAP_VARIABLE).ok().filter(|text| !text.is_empty()).map(parse).transpose()?;
        let has_its_own = || budget(gpu).zip(host::total_memory()).is_some_and(|(budget, host)| budget.size > host);
        let is_unified = kind == wgpu::DeviceType::IntegratedGpu && !has_its_own();
        Ok(Self { is_unified, cap: cap.map(|mib| u64::from(mib) << 20), tried: OnceLock::new() })
    }

    pub fn free(&self, gpu: &Gpu) -> u64 {
        // Buffers that have been dropped are freed only now.
        let _ = gpu.device.poll(wgpu::PollType::Poll);
        let allocated = || gpu.device.generate_allocator_report().map_or(0, |report| report.total_allocated_bytes);
        let mut free = match budget(gpu) {
            Some(budget) if self.is_unified => budget.all_free,
            Some(budget) => budget.free,
            None => self.tried.get_or_init(|| allocated() + trial(gpu, MOST_TRIALS)).saturating_sub(allocated()),
        };
        if self.is_unified {
            free = free.min(host::file_cache_memory().unwrap_or(u64::MAX));
        }
        self.cap.map_or(free, |cap| free.min(cap.saturating_sub(allocated())))
    }
}

/// The bytes that the adapter grants, in at most so many pieces. They are never written.
pub fn trial(gpu: &Gpu, pieces: usize) -> u64 {
    let mut held = Vec::new();
    while held.len() < pieces {
        let scope = gpu.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = gpu.buffer(TRIAL_BYTES as usize);
        if pollster::block_on(scope.pop()).is_some() {
            break;
        }
        held.push(buffer);
    }
    let bytes = held.len() as u64 * TRIAL_BYTES;
    drop(held);
    let _ = gpu.device.poll(wgpu::PollType::Poll);
    bytes
}

#[cfg(not(target_vendor = "apple"))]
fn budget(gpu: &Gpu) -> Option<Budget> {
    use ash::vk;

    // SAFETY: the device is only asked about, and nothing of it is destroyed.
    let device = unsafe { gpu.device.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = device.shared_instance();
    let is_told = device.enabled_device_extensions().contains(&ash::ext::memory_budget::NAME);
    if !is_told || instance.instance_api_version() < vk::API_VERSION_1_1 {
        return None;
    }
    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
    // SAFETY: Vulkan 1.1 has the call, the device has the extension, and it writes only these two structures.
    unsafe {
        instance.raw_instance().get_physical_device_memory_properties2(device.raw_physical_device(), &mut properties)
    };
    let properties = properties.memory_properties;
    let heaps = properties.memory_heaps_as_slice();
    let free = |heap: usize| budgets.heap_budget[heap].saturating_sub(budgets.heap_usage[heap]);
    let local = (0..heaps.len()).filter(|&heap| heaps[heap].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let largest = local.max_by_key(|&heap| heaps[heap].size)?;
    Some(Budget { size: heaps[largest].size, free: free(largest), all_free: (0..heaps.len()).map(free).sum() })
}

#[cfg(target_vendor = "apple")]
fn budget(gpu: &Gpu) -> Option<Budget> {
    use objc2_metal::MTLDevice;

    // SAFETY: the device is only asked about, and nothing of it is destroyed.
    let device = unsafe { gpu.device.as_hal::<wgpu::hal::api::Metal>() }?;
    let size = device.raw_device().recommendedMaxWorkingSetSize();
    let free = size.saturating_sub(device.raw_device().currentAllocatedSize() as u64);
    Some(Budget { size, free, all_free: free })
}
