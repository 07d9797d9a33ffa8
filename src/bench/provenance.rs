//! What a figure was measured on, which every row of JSON and CSV repeats.

use std::sync::LazyLock;

use crate::backend::Device;
use crate::backend::cpu::host;

/// A hash of the binary, which tells two builds of one version apart. It is empty if the file cannot be read.
static BUILD: LazyLock<String> = LazyLock::new(|| {
    let binary = std::env::current_exe().and_then(std::fs::read);
    binary.map(|bytes| format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&bytes))).unwrap_or_default()
});

#[derive(Debug, Clone, serde::Serialize)]
pub struct Provenance {
    pub version: &'static str,
    pub build: String,
    pub device: String,
    pub description: String,
    pub driver: String,
    /// The kernel set, variants or launch shapes.
    pub kernels: String,
    pub n_threads: usize,
}

impl Provenance {
    pub fn of(device: &dyn Device, threads: Option<usize>) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            build: BUILD.clone(),
            device: device.info().id.clone(),
            description: device.info().description.clone(),
            driver: device.driver(),
            kernels: device.tuning().to_string(),
            n_threads: threads.filter(|&threads| threads > 0).unwrap_or_else(host::cores),
        }
    }
}
