//! What the operating system says about cores and memory.

use std::sync::LazyLock;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// One thread for each core that this process may use: a core's second hardware thread shares its multipliers.
pub fn cores() -> usize {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(threads, |cores| cores.clamp(1, threads))
}

pub fn cpu_name() -> String {
    static NAME: LazyLock<Option<String>> = LazyLock::new(|| {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing())).ok()?;
        Some(system.cpus().first()?.brand().trim().to_owned()).filter(|name| !name.is_empty())
    });
    NAME.as_deref().unwrap_or(std::env::consts::ARCH).into()
}

/// Bytes that can still be mapped, touched or not, if `ulimit -d` or `ulimit -v` sets a limit.
#[cfg(target_os = "linux")]
pub fn mappable_memory() -> Option<u64> {
    use procfs::process::{Limit, LimitValue, Process};

    let process = Process::myself().ok()?;
    let limits = process.limits().ok()?;
    let status = process.status().ok()?;
    let room = |limit: Limit, used_kib: Option<u64>| match limit.soft_limit {
        LimitValue::Value(bytes) => Some(bytes.saturating_sub(used_kib? * 1024)),
        LimitValue::Unlimited => None,
    };
    [room(limits.max_data_size, status.vmdata), room(limits.max_address_space, status.vmsize)]
        .into_iter()
        .flatten()
        .min()
}

/// Other systems enforce no such limits.
#[cfg(not(target_os = "linux"))]
pub fn mappable_memory() -> Option<u64> {
    None
}

/// Bytes of mapped files that this process has in memory, which [`free_memory`] counts as free. Only Linux tells.
pub fn mapped_memory() -> u64 {
    #[cfg(target_os = "linux")]
    if let Ok(status) = procfs::process::Process::myself().and_then(|process| process.status()) {
        return status.rssfile.unwrap_or(0) * 1024;
    }
    0
}

/// Bytes that can be taken without swapping, within the limits of the process and of every cgroup around it.
pub fn free_memory() -> Option<u64> {
    Some(file_cache_memory()?.min(mappable_memory().unwrap_or(u64::MAX)))
}

/// The same for the system's file cache, on which the process's own limits have no hold.
pub fn file_cache_memory() -> Option<u64> {
    let mut system = with_ram()?;
    let own = sysinfo::get_current_pid().ok()?;
    let _ = system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    // A cgroup's files in the page cache count against it, but give way.
    let limits = system.process(own).and_then(|process| process.cgroup_limits());
    let in_cgroup = limits.map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Some(system.available_memory().min(in_cgroup.unwrap_or(u64::MAX)))
}

pub fn total_memory() -> Option<u64> {
    Some(with_ram()?.total_memory())
}

fn with_ram() -> Option<System> {
    System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram())).ok()
}
