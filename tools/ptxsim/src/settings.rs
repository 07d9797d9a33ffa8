//! The simulated machine, as the environment describes it.

use std::path::PathBuf;
use std::sync::LazyLock;

/// Shared memory that a block gets without asking.
pub const DEFAULT_SHARED: usize = 48 << 10;
/// Shared memory that a block may ask for: the least of any supported card (sm_86, sm_89, sm_120).
pub const MAX_SHARED: usize = 99 << 10;

pub struct Settings {
    pub devices: usize,
    pub memory: usize,
    pub multiprocessors: i32,
    pub driver_version: i32,
    /// Picks the orders in which blocks and warps run.
    pub seed: u64,
    /// Each context loses its device after this many kernels.
    pub lose_after: u64,
    /// Receives a line of JSON for each launch, wait and allocation.
    pub count_file: Option<PathBuf>,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    devices: number("PTXSIM_DEVICES", 1),
    memory: number("PTXSIM_MEMORY_MB", 8192_usize) << 20,
    multiprocessors: number("PTXSIM_MULTIPROCESSORS", 132),
    driver_version: number("PTXSIM_DRIVER_VERSION", 12040),
    seed: number("PTXSIM_SEED", 0),
    lose_after: number("PTXSIM_LOSE_AFTER", u64::MAX),
    count_file: std::env::var_os("PTXSIM_COUNT").map(PathBuf::from),
});

fn number<T: std::str::FromStr>(name: &str, default: T) -> T {
    let Ok(text) = std::env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| {
        eprintln!("ptxsim: {name} must be a whole number, not {text:?}");
        std::process::exit(2)
    })
}
