//! The CPU backend: integer kernels over interleaved weights, written once for every instruction set.

// Kernels index several arrays by one counter, in loops that must unroll.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod simd;

mod attend;
mod ceilings;
mod cells;
mod compress;
mod conv;
mod elementwise;
mod experts;
mod floats;
mod formats;
mod gemm;
pub mod host;
mod in_file;
mod loaded;
mod math;
mod matmul;
mod memory;
mod ngrams;
mod norm;
mod panels;
mod pools;
mod product;
mod rewind;
mod rope_store;
mod rounding;
mod scan;
mod select_blocks;
mod shared;
mod state_tiles;
mod store_blocks;
mod streams;
mod summary;
mod team;
#[cfg(test)]
mod tests;
mod transpose;

use std::sync::Arc;

use self::loaded::{Context, Loaded};
use self::team::Threads;
use super::tuning::{Setting, TrialStep, Tuning};
use super::{Backend, Ceilings, Device, DeviceInfo, Limits};
use crate::error::{Context as _, Result, ensure};
use crate::program::Program;

const MAX_THREADS: usize = 1024;

/// Names a kernel set to use, which is then not left to the tuner.
const KERNELS_VARIABLE: &str = "SEGNO_CPU_KERNELS";

type Load = dyn Fn(&Program, &Limits, Arc<Threads>) -> Result<Box<dyn Backend>> + Send;
type Measure = dyn Fn(&Threads, usize) -> Result<Ceilings> + Send;

/// The kernels for one instruction set.
struct Kernels {
    name: &'static str,
    load: Box<Load>,
    ceilings: Box<Measure>,
}

impl Kernels {
    fn new<S: simd::Simd>(name: &'static str, s: S) -> Self {
        Self {
            name,
            ceilings: Box::new(move |threads, bytes| ceilings::measure(s, threads, bytes)),
            load: Box::new(move |program, limits, threads| Ok(Box::new(Loaded::new(s, program, limits, threads)?))),
        }
    }

    /// Those that this CPU can run. The first is the default, so one that was never timed is not first.
    fn available() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(|s| Self::new("avx512", s)),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(|s| Self::new("avx2", s)),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect_with_vnni().map(|s| Self::new("avxvnni", s)),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(|s| Self::new("neon", s)),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect_with_i8mm().map(|s| Self::new("i8mm", s)),
            Some(Self::new("portable", simd::Portable)),
        ];
        sets.into_iter().flatten().collect()
    }

    fn named(name: Option<&str>) -> Result<Self> {
        let sets = Self::available();
        let names = sets.iter().map(|set| set.name).collect::<Vec<_>>().join(", ");
        let found = sets.into_iter().find(|set| name.is_none_or(|name| set.name == name));
        found.context(|| format!("this CPU has no kernel set {:?}, only {names}", name.unwrap_or_default()))
    }
}

pub struct Cpu {
    info: DeviceInfo,
    kernels: Kernels,
    threads: Arc<Threads>,
    is_fixed: bool,
}

impl Cpu {
    /// By default there is a thread for each core.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        let fixed = std::env::var(KERNELS_VARIABLE).ok().filter(|name| !name.is_empty());
        let kernels = Kernels::named(fixed.as_deref()).map_err(|error| error.during(KERNELS_VARIABLE))?;
        let threads = threads.filter(|&threads| threads > 0).unwrap_or_else(host::cores);
        Ok(Self { is_fixed: fixed.is_some(), ..Self::with(kernels, threads)? })
    }

    fn with(kernels: Kernels, threads: usize) -> Result<Self> {
        ensure!(threads <= MAX_THREADS, "{threads} threads are too many: give -t {MAX_THREADS} or fewer");
        let plural = if threads == 1 { "" } else { "s" };
        let description = format!("{}, {threads} thread{plural}", host::cpu_name());
        let info = DeviceInfo { id: "cpu".into(), description, hardware: true };
        Ok(Self { info, kernels, threads: Arc::new(Threads::new(threads)?), is_fixed: false })
    }
}

impl Device for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn is_host(&self) -> bool {
        true
    }

    fn rounds_to_bf16(&self) -> bool {
        true
    }

    fn free_memory(&self) -> Option<u64> {
        host::free_memory()
    }

    fn tuning(&self) -> Tuning {
        [("kernels", self.kernels.name)].into_iter().collect()
    }

    fn settings(&self, every: bool) -> Vec<Setting> {
        let sets = Kernels::available().into_iter().filter(|set| every || set.name != "portable");
        let candidates: Vec<String> = sets.map(|set| set.name.into()).collect();
        if self.is_fixed || candidates.len() < 2 {
            return Vec::new();
        }
        // Each set packs the weights in its own way, so one must serve all steps.
        let trials = vec![TrialStep::DECODE, TrialStep::prefill(4), TrialStep::prefill(64)];
        // Only `portable`, which has no fused multiply-add, rounds in another way.
        vec![Setting { name: "kernels", candidates, trials, same_bits: !every }]
    }

    fn tuned(&self, tuning: &Tuning) -> Result<Box<dyn Device>> {
        let kernels = Kernels::named(tuning.get("kernels"))?;
        Ok(Box::new(Self { info: self.info.clone(), kernels, threads: self.threads.clone(), is_fixed: self.is_fixed }))
    }

    fn ceilings(&self, bytes: usize) -> Result<Ceilings> {
        (self.kernels.ceilings)(&self.threads, bytes)
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        super::uncached::load(program, limits, |program, limits| {
            (self.kernels.load)(program, limits, self.threads.clone())
        })
    }
}
