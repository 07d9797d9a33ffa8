//! What the operating system says about cores and memory. Only Linux says more than the number of threads.

use std::collections::HashSet;
use std::fs::{read_dir, read_to_string};

/// One thread for each core that this process may use: a core's second hardware thread shares its multipliers.
pub fn cores() -> usize {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let cpus = read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    let cores: HashSet<_> = cpus.filter_map(|cpu| read_to_string(cpu.path().join("topology/core_cpus")).ok()).collect();
    if cores.is_empty() { threads } else { threads.min(cores.len()) }
}

/// The text after `key` on the first line of a file that starts with it.
fn entry(path: &str, key: &str) -> Option<String> {
    let text = read_to_string(path).ok()?;
    Some(text.lines().find_map(|line| line.strip_prefix(key))?.trim_matches([' ', '\t', ':']).into())
}

pub fn cpu_name() -> String {
    entry("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into())
}

/// Bytes that can still be mapped, touched or not, if `ulimit -d` or `ulimit -v` sets a limit.
pub fn mappable_memory() -> Option<u64> {
    let room = |(limit, used): (&str, &str)| {
        let limit: u64 = entry("/proc/self/limits", limit)?.split(' ').next()?.parse().ok()?;
        Some(limit.saturating_sub(number("/proc/self/status", used)? * 1024))
    };
    [("Max data size", "VmData"), ("Max address space", "VmSize")].into_iter().filter_map(room).min()
}

fn number(path: &str, key: &str) -> Option<u64> {
    entry(path, key)?.trim_end_matches(" kB").parse().ok()
}

/// Bytes that can be taken without swapping, within the limits of the container and of the process.
pub fn free_memory() -> Option<u64> {
    let available = number("/proc/meminfo", "MemAvailable")? * 1024;
    let used = number("/sys/fs/cgroup/memory.stat", "anon ").unwrap_or(0);
    let in_container = number("/sys/fs/cgroup/memory.max", "").map(|limit| limit.saturating_sub(used));
    [Some(available), in_container, mappable_memory()].into_iter().flatten().min()
}
