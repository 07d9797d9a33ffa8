//! NVIDIA GPUs, through the driver alone: the kernels in kernels/ are embedded as PTX.
//!
//! `lower` turns a program and a step's shape into a list of launches, `loaded` runs that list or replays it as a
//! graph, and `driver` is the only file that calls CUDA.

mod attend;
mod driver;
mod loaded;
mod lower;
mod matmul;
mod params;
mod pools;
mod repack;
mod resources;
mod scan;
mod step;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::sync::Arc;

use super::{Backend, Device, DeviceInfo, Limits};
use crate::error::Result;
use crate::program::Program;
use driver::{Card, Context, Stream};
use resources::Queue;

pub struct Cuda {
    info: DeviceInfo,
    queue: Arc<Queue>,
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
        let context = Arc::new(Context::new(index)?);
        Ok(Self { info: describe(index, &context.card), queue: Arc::new(Queue::new(Stream::new(&context)?)) })
    }
}

impl Device for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Option<u64> {
        self.queue.stream.context.free_memory().ok()
    }

    fn shares_scratch(&self) -> bool {
        true
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        Ok(Box::new(loaded::Loaded::new(&self.queue, program, limits)?))
    }
}
