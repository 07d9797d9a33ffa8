//! NVIDIA GPUs, through the driver alone: the kernels in kernels/ are embedded as PTX.
//!
//! `lower` turns a program and a step's shape into a list of launches, `loaded` runs that list or replays it as a
//! graph, and `driver` is the only file that calls CUDA.

mod attend;
mod ceilings;
mod driver;
mod fusion;
mod gemm_wide;
mod graphs;
mod in_parts;
mod kept;
mod loaded;
mod lower;
mod matmul;
mod memory;
mod ngrams;
mod params;
mod pools;
mod repack;
mod resources;
mod route;
mod scan;
mod slots;
mod sparse;
mod stack;
mod streams;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod tuning;
mod variant;

use std::sync::Arc;

use super::changed::ChangedKernels;
use super::expert_cache::{ExpertCache, Link};
use super::tuning::{Setting, Tuning};
use super::{Backend, Ceilings, Device, DeviceInfo, Limits};
use crate::error::Result;
use crate::program::Program;
use driver::{Card, Context, Stream};
use fusion::Fusions;
use resources::Queue;
use tuning::LaunchShapes;

/// Fixes the launch shapes, which are then not measured.
const TUNING_VARIABLE: &str = "SEGNO_CUDA_TUNING";

#[derive(Clone)]
pub struct Cuda {
    info: DeviceInfo,
    queue: Arc<Queue>,
    /// For the programs that give way. The card shares its time between the two streams.
    side_queue: Arc<Queue>,
    shapes: LaunchShapes,
    is_fixed: bool,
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
    pub fn open(index: usize, changed: Arc<ChangedKernels>) -> Result<Self> {
        let fixed = std::env::var(TUNING_VARIABLE).ok().filter(|text| !text.is_empty());
        let tuning = fixed.as_deref().unwrap_or("default").parse();
        let shapes = tuning.and_then(|tuning| LaunchShapes::new(&tuning));
        let shapes = shapes.map_err(|error| error.during(TUNING_VARIABLE))?;
        let context = Arc::new(Context::new(index, changed)?);
        shapes.ensure_supported(&context.card).map_err(|error| error.during(TUNING_VARIABLE))?;
        let queue = Arc::new(Queue::new(Stream::new(&context)?));
        let side_queue = Arc::new(Queue::new(Stream::new(&context)?));
        Ok(Self { info: describe(index, &context.card), queue, side_queue, shapes, is_fixed: fixed.is_some() })
    }
}

impl Device for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Option<u64> {
        self.queue.stream.context.free_memory().ok()
    }

    fn weight_bytes(&self, program: &Program) -> u64 {
        memory::weight_bytes(program)
    }

    fn allocation_bytes(&self, bytes: u64) -> u64 {
        memory::allocation_bytes(bytes)
    }

    fn shares_scratch(&self) -> bool {
        true
    }

    fn rewind_bytes(&self, program: &Program, limits: &Limits) -> u64 {
        let plan = super::rewind::plan(program, limits, Fusions::of(program).latest());
        plan.map_or(0, |plan| memory::allocation_bytes(4 * plan.floats as u64))
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        super::uncached::load(program, limits, |program, limits| {
            let queue = if program.gives_way { &self.side_queue } else { &self.queue };
            Ok(super::deterministic::wrap(loaded::Loaded::new(queue, program, limits, self.shapes)?, program, limits))
        })
    }

    fn link(&self) -> Link {
        Link::Pinned
    }

    fn load_cached(&self, _program: &Program, limits: &Limits, cache: ExpertCache) -> Result<Box<dyn Backend>> {
        let loaded = loaded::Loaded::new(&self.queue, &cache.layout.program, limits, self.shapes)?;
        Ok(Box::new(loaded.with_cache(cache)?))
    }

    fn driver(&self) -> String {
        let context = &self.queue.stream.context;
        let Card { driver, multiprocessors, .. } = &context.card;
        format!("{driver}, {multiprocessors} multiprocessors{}", context.changed.label())
    }

    fn tuning(&self) -> Tuning {
        self.shapes.tuning()
    }

    fn settings(&self, _every: bool) -> Vec<Setting> {
        if self.is_fixed { Vec::new() } else { tuning::settings() }
    }

    fn tuned(&self, tuning: &Tuning) -> Result<Box<dyn Device>> {
        Ok(Box::new(Self { shapes: LaunchShapes::new(tuning)?, ..self.clone() }))
    }

    fn ceilings(&self, bytes: usize) -> Result<Ceilings> {
        let _turn = self.queue.take_turn()?;
        ceilings::measure(&self.queue.stream, bytes)
    }
}
