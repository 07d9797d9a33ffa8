//! Devices that run programs. A backend never learns an architecture's name.

pub mod changed;
pub mod cpu;
pub mod cuda;
mod deterministic;
pub mod expert_cache;
mod readback;
pub mod reference;
pub mod residency;
mod results;
mod rewind;
pub mod select;
pub mod sequences;
mod shared_weights;
mod shortlist;
pub mod split;
mod step_layout;
pub mod tuning;
mod uncached;
mod wgpu;

use std::time::Duration;

use self::expert_cache::{ExpertCache, Link};
use self::residency::Residency;
pub use self::results::{Results, Summary, Ticket};
use self::tuning::{Setting, Tuning};
use crate::error::{Result, bail};
use crate::program::{CacheSpec, CacheType, PageId, Program, Step};

/// A device as `--list-devices` shows it.
#[derive(Debug, Clone)]
pub struct DeviceInfo {
    /// What `--device` takes: `cuda:0`, `cpu`.
    pub id: String,
    pub description: String,
    /// False for an adapter that only imitates a GPU on the CPU, which `auto` passes over.
    pub hardware: bool,
}

/// An opened device, on which any number of programs can be loaded.
pub trait Device: Send {
    fn info(&self) -> &DeviceInfo;

    /// Whether it computes in the host's own memory, and takes what no other device has room for.
    fn is_host(&self) -> bool {
        false
    }

    /// Whether it rounds the activations of a BF16 weight to bf16, which the reference must then do too.
    fn rounds_to_bf16(&self) -> bool {
        false
    }

    /// The bytes that a program and its pools can still take, where the device can tell.
    fn free_memory(&self) -> Option<u64>;

    /// The bytes that a program's weights take, in the device's own layout.
    fn weight_bytes(&self, program: &Program) -> u64 {
        program.weights().iter().map(|weight| weight.bytes() as u64).sum()
    }

    /// The memory that an allocation of `bytes` uses up.
    fn allocation_bytes(&self, bytes: u64) -> u64 {
        bytes
    }

    /// Whether the programs on it use the same memory for their activations.
    fn shares_scratch(&self) -> bool {
        false
    }

    /// The memory that a program takes, beside its activations, to be able to [rewind](Backend::rewind).
    fn rewind_bytes(&self, _program: &Program, _limits: &Limits) -> u64 {
        0
    }

    /// Uploads the weights that no other program on the device has, and allocates
    /// everything that a step within `limits` needs.
    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>>;

    fn link(&self) -> Link {
        Link::None
    }

    /// As `load`, but with slots in place of the experts that `cache` has. Its link must allow that.
    fn load_cached(&self, _program: &Program, _limits: &Limits, _cache: ExpertCache) -> Result<Box<dyn Backend>> {
        bail!("{} keeps no cache of experts", self.info().id)
    }

    /// All that its results and speed depend on beyond its description and tuning: the driver, and any changed kernels.
    fn driver(&self) -> String {
        String::new()
    }

    /// The kernels and launch shapes that its programs use.
    fn tuning(&self) -> Tuning {
        Tuning::default()
    }

    /// What the tuner may choose: nothing if the user has fixed it. With `every`, also candidates that are not worth
    /// timing at a start.
    fn settings(&self, _every: bool) -> Vec<Setting> {
        Vec::new()
    }

    /// The same device with other candidates of its settings.
    fn tuned(&self, tuning: &Tuning) -> Result<Box<dyn Device>> {
        bail!("{} has no such settings as {tuning}", self.info().id)
    }

    /// Measures the best that the device does, streaming through `bytes` of memory.
    fn ceilings(&self, _bytes: usize) -> Result<Ceilings> {
        bail!("{} cannot be timed: name one cpu, cuda or wgpu device", self.info().id)
    }
}

#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct Ceilings {
    /// The better of reading, and of copying with reads and writes together.
    pub bytes_per_second: f64,
    /// In the instructions of the device's prefill products. A multiply and an add count as two.
    pub operations_per_second: f64,
    /// The same for all but products of quantised weights, which a CPU takes in integers.
    pub float_operations_per_second: f64,
}

impl Ceilings {
    /// The higher of each.
    pub fn max(self, other: Self) -> Self {
        Self {
            bytes_per_second: self.bytes_per_second.max(other.bytes_per_second),
            operations_per_second: self.operations_per_second.max(other.operations_per_second),
            float_operations_per_second: self.float_operations_per_second.max(other.float_operations_per_second),
        }
    }
}

/// The shortest of a few runs, in seconds.
fn best_time(mut run: impl FnMut() -> Result<Duration>) -> Result<f64> {
    (0..5).try_fold(f64::MAX, |best, _| Ok(best.min(run()?.as_secs_f64())))
}

/// The largest step and the pools that a loaded program must serve.
#[derive(Debug, Clone)]
pub struct Limits {
    pub max_rows: usize,
    pub max_spans: usize,
    pub max_outputs: usize,
    /// The most cells that one sequence holds.
    pub max_cells: usize,
    /// The size of each group's pool. On the host, a page takes no memory until it is written.
    pub pages: Vec<usize>,
    pub cache_type: CacheType,
    /// Fills the activations with NaN before each step, so that a check sees what a kernel leaves unwritten.
    pub poison: bool,
    /// Whether a row must get the same bits in any step, whatever that costs. On the CPU it always does.
    pub deterministic: bool,
    /// Only the host heeds it.
    pub residency: Residency,
}

impl Limits {
    pub fn each_pool_bytes(&self, cache: &CacheSpec) -> impl Iterator<Item = u64> {
        let pools = self.pages.iter().enumerate();
        pools.map(|(group, &pages)| pages as u64 * cache.page_bytes(group, self.cache_type) as u64)
    }

    pub fn pool_bytes(&self, cache: &CacheSpec) -> u64 {
        self.each_pool_bytes(cache).sum()
    }
}

/// A loaded program with its pools. Calls take effect in order.
///
/// A step's results depend on its shape and on what its pages hold, never on the pages' ids or on timing.
pub trait Backend: Send {
    /// Starts a step. One more may be submitted before its ticket is redeemed.
    fn submit(&mut self, step: &Step) -> Result<Ticket>;

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>>;

    /// Whether `submit` returns while the device still works, so that a second step in flight keeps it busy.
    fn overlaps_steps(&self) -> bool {
        false
    }

    /// Sets the recurrent state of each of these tentative spans of the last step to what it was after so many of the span's
    /// rows, without reading a weight. Says whether it could; if not, those states hold anything.
    fn rewind(&mut self, _lengths: &[(usize, usize)]) -> Result<bool> {
        Ok(false)
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()>;

    /// Reads pages one after another, in the portable form of [`CacheSpec`].
    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()>;

    /// The inverse of `read_pages`, to the bit.
    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()>;

    /// Runs a step, and gives the device's time for the ops between each two of `cuts`, which are ascending indices.
    fn profile(&mut self, _step: &Step, _cuts: &[usize]) -> Result<Vec<Duration>> {
        bail!("this device cannot time its ops: name one cpu, cuda or wgpu device")
    }

    /// Runs only the `index`th of the program's experts ops, on these rows, and leaves out each negative choice.
    fn run_experts(&mut self, _index: usize, _x: &[f32], _route: &[f32], _out: &mut Vec<f32>) -> Result<()> {
        bail!("only the CPU computes the experts that a GPU lacks")
    }

    /// Takes another tuning without being loaded again, and says whether it could.
    fn retune(&mut self, _tuning: &Tuning) -> Result<bool> {
        Ok(false)
    }

    fn compute(&mut self, step: &Step) -> Result<Results<'_>> {
        let ticket = self.submit(step)?;
        self.wait(ticket)
    }

    /// A step's logits alone.
    fn run(&mut self, step: &Step) -> Result<&mut [f32]> {
        Ok(self.compute(step)?.logits)
    }
}
