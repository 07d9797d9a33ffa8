//! NVIDIA GPUs, through the driver alone: the kernels in kernels/ are embedded as PTX.
//!
//! `lower` turns a program and a step's shape into a list of launches, `loaded` runs that list or replays it as a
//! graph, and `driver` is the only file that calls CUDA.

mod attend;
mod ceilings;
mod driver;
mod loaded;
mod lower;
mod matmul;
mod params;
mod pools;
mod repack;
mod resources;
mod scan;
mod stack;
mod step;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod tuning;

use std::path::PathBuf;
use std::sync::Arc;

use super::{Backend, Ceilings, Device, DeviceInfo, Limits};
use crate::error::Result;
use crate::program::{Program, Weight};
use driver::{Card, Context, Stream};
use repack::{Format, GROUP_ROWS};
use resources::Queue;
use tuning::Tuning;

/// Fixes the launch shapes, which are then not measured.
const TUNING_VARIABLE: &str = "SEGNO_CUDA_TUNING";
/// A smaller model's steps are too short for launch shapes to matter.
const TUNED_BYTES: usize = 64 << 20;

pub struct Cuda {
    info: DeviceInfo,
    queue: Arc<Queue>,
    fixed: Option<Tuning>,
}

fn describe(index: usize, card: &Card) -> DeviceInfo {
    let description = format!("{}, {} MiB", card.name, card.memory >> 20);
    DeviceInfo { id: format!("cuda:{index}"), description, hardware: true }
}

/// Every card that the driver has, or why there is none.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(driver::cards()?.iter().enumerate().map(|(index, card)| describe(index, card)).collect())
}

impl Cuda {
    pub fn open(index: usize) -> Result<Self> {
        let fixed =
            std::env::var(TUNING_VARIABLE).ok().filter(|text| !text.is_empty()).map(|text| text.parse::<Tuning>());
        let fixed = fixed.transpose().map_err(|error| error.during(TUNING_VARIABLE))?;
        let context = Arc::new(Context::new(index)?);
        Ok(Self { info: describe(index, &context.card), queue: Arc::new(Queue::new(Stream::new(&context)?)), fixed })
    }

    /// Where the launch shapes for this card, these matrices and these sizes of step are remembered.
    fn tuning_file(&self, program: &Program, limits: &Limits) -> Option<PathBuf> {
        let matrices: Vec<_> =
            program.weights().iter().map(|weight| (weight.dtype, weight.rows, weight.cols)).collect();
        let sizes = (limits.max_rows.min(512), limits.max_spans.min(8), limits.max_cells.min(512));
        let card = (&self.info.description, self.queue.stream.context.card.multiprocessors);
        let key = format!("{:?}", (env!("CARGO_PKG_VERSION"), card, matrices, sizes));
        let name = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(key.as_bytes()));
        Some(crate::folders::cache()?.join("cuda").join(name))
    }
}

impl Device for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Option<u64> {
        self.queue.stream.context.free_memory().ok()
    }

    fn weight_bytes(&self, weight: &Weight) -> usize {
        let (slabs, headers) = Format::of(weight.dtype).group_bytes(weight.cols);
        weight.matrices.len() * weight.rows.div_ceil(GROUP_ROWS) * (slabs + headers)
    }

    fn shares_scratch(&self) -> bool {
        true
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        let mut loaded = loaded::Loaded::new(&self.queue, program, limits, self.fixed.unwrap_or_default())?;
        let bytes: usize = program.multiplied().map(|weight| weight.bytes()).sum();
        let is_model = !limits.pages.is_empty() && !limits.pages.contains(&0);
        if self.fixed.is_none() && is_model && bytes >= TUNED_BYTES {
            loaded.tune(self.tuning_file(program, limits).as_deref())?;
        }
        Ok(Box::new(loaded))
    }

    fn ceilings(&self, bytes: usize) -> Result<Ceilings> {
        let _turn = self.queue.take_turn()?;
        ceilings::measure(&self.queue.stream, bytes)
    }
}
