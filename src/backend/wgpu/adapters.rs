//! Finds the machine's adapters.

use crate::backend::DeviceInfo;
use crate::error::{Result, ensure};

fn descriptor() -> wgpu::InstanceDescriptor {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = wgpu::Backends::PRIMARY;
    descriptor.flags = wgpu::InstanceFlags::empty();
    if cfg!(windows) {
        // Windows would grant more than its budget and page it out, so that no trial could find the budget.
        descriptor.memory_budget_thresholds.for_resource_creation = Some(100);
    }
    descriptor.with_env()
}

#[cfg(not(target_os = "linux"))]
fn instance() -> Option<wgpu::Instance> {
    Some(wgpu::Instance::new(descriptor()))
}

/// wgpu asks Vulkan for every window system, whereupon Mesa looks for a Wayland display and, on a server, prints
/// `error: XDG_RUNTIME_DIR is invalid`. Nothing is drawn here, so this instance does not ask for Wayland.
#[cfg(target_os = "linux")]
fn instance() -> Option<wgpu::Instance> {
    use wgpu::hal;

    let wanted = Some(descriptor()).filter(|wanted| wanted.backends.contains(wgpu::Backends::VULKAN))?;
    let descriptor = hal::InstanceDescriptor {
        name: "segno",
        flags: wanted.flags,
        memory_budget_thresholds: wanted.memory_budget_thresholds,
        backend_options: wanted.backend_options,
        telemetry: None,
        display: None,
    };
    let without_wayland: Box<hal::vulkan::CreateInstanceCallback> =
        Box::new(|instance| instance.extensions.retain(|&name| name != c"VK_KHR_wayland_surface"));
    // SAFETY: the callback removes no feature. It leaves out one extension that wgpu treats as optional, as wgpu itself
    // does where the loader lacks it, and that only a surface would use.
    let vulkan = unsafe { hal::vulkan::Instance::init_with_callback(&descriptor, Some(without_wayland)) }.ok()?;
    // SAFETY: the instance was just made, and nothing else holds it.
    Some(unsafe { wgpu::Instance::from_hal::<hal::api::Vulkan>(vulkan) })
}

/// Discrete GPUs first, imitations last.
pub fn adapters() -> Result<Vec<(DeviceInfo, wgpu::Adapter)>> {
    let enumerate = |instance: wgpu::Instance| pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    let mut adapters = instance().map(enumerate).unwrap_or_default();
    ensure!(!adapters.is_empty(), "no Vulkan, Metal or Direct3D 12 driver is installed");
    use wgpu::DeviceType::*;
    let kinds = [DiscreteGpu, IntegratedGpu, VirtualGpu, Other, Cpu];
    adapters.sort_by_key(|adapter| kinds.iter().position(|&kind| kind == adapter.get_info().device_type));
    let describe = |(index, adapter): (usize, wgpu::Adapter)| {
        let wgpu::AdapterInfo { name, backend, device_type, .. } = adapter.get_info();
        let description = format!("{name}, {backend}");
        (DeviceInfo { id: format!("wgpu:{index}"), description, hardware: device_type != Cpu }, adapter)
    };
    Ok(adapters.into_iter().enumerate().map(describe).collect())
}
