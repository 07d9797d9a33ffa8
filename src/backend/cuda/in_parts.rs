//! Runs a step in parts, between which the host serves an expert cache. Each part of a short step is a graph.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use super::driver::{Graph, Pinned, Stream};
use super::lower::{Layout, Lowered, Lowering};
use super::resources::Resources;
use super::slots::SlotBus;
use crate::backend::expert_cache::{Bus, ExpertCache, Filled, StepInParts};
use crate::backend::step_layout::StepShape;
use crate::error::Result;
use crate::program::{BufferId, Step};

/// Each shape has two graphs for every layer, so fewer are kept than of whole steps.
const MOST_SHAPES: usize = 16;

struct Parts {
    shape: StepShape,
    lowered: Lowered,
    /// By their first launch.
    graphs: HashMap<usize, Graph>,
}

/// The pinned memory through which a layer's rows pass.
struct Exchange {
    read: Pinned,
    /// One for each kind of [`Filled`].
    written: [Pinned; 2],
}

pub struct InParts {
    cache: ExpertCache,
    bus: SlotBus,
    exchange: Exchange,
    /// The most recently used comes last.
    shapes: Vec<Parts>,
}

struct Running<'a> {
    stream: &'a Stream,
    layout: &'a Layout,
    parts: &'a mut Parts,
    bus: &'a mut SlotBus,
    exchange: &'a mut Exchange,
}

impl InParts {
    /// `layout` has the cache's program.
    pub fn new(mut cache: ExpertCache, layout: &Layout, resources: &mut Resources) -> Result<Self> {
        let max_rows = layout.limits.max_rows;
        let context = &resources.queue.stream.context;
        let mut read = 0;
        let mut route = 0;
        let mut misses = 0;
        for op in cache.layout.layers.iter().map(|layer| &layer.op) {
            read = read.max([op.x, op.route].iter().map(|view| layout.program.buffer(view.buffer).width).sum());
            route = route.max(op.route.width);
            misses = misses.max(op.down.weight.rows);
        }
        let pinned = |width: usize| Pinned::new(context, max_rows * width);
        let exchange = Exchange { read: pinned(read)?, written: [pinned(route)?, pinned(misses)?] };
        let mut bus = SlotBus::new(resources, &cache.layout, cache.policy.pinned_layers)?;
        cache.policy.pinned_layers = bus.pinned_layers();
        cache.measure(&mut bus, max_rows)?;
        Ok(Self { cache, bus, exchange, shapes: Vec::new() })
    }

    /// Puts all of a step's launches on the stream, and says where they leave the runs that are picked of the logits.
    pub fn run(&mut self, layout: &Layout, resources: &mut Resources, step: &Step, shape: StepShape) -> Result<u64> {
        let parts = match self.shapes.iter().position(|parts| parts.shape == shape) {
            Some(index) => self.shapes.remove(index),
            None => Parts { shape, lowered: Lowering::run(layout, resources, shape)?, graphs: HashMap::new() },
        };
        if self.shapes.len() == MOST_SHAPES {
            self.shapes.remove(0);
        }
        let parts = self.shapes.push_mut(parts);
        let stream = &resources.queue.stream;
        let mut running = Running { stream, layout, parts, bus: &mut self.bus, exchange: &mut self.exchange };
        let next = self.cache.run(&mut running, step)?;
        running.run(next..layout.program.ops.len())?;
        Ok(running.parts.lowered.picked)
    }

    pub fn forget_launches(&mut self) {
        self.shapes.clear();
    }
}

impl StepInParts for Running<'_> {
    fn bus(&mut self) -> &mut dyn Bus {
        self.bus
    }

    fn run(&mut self, ops: Range<usize>) -> Result<()> {
        let Parts { shape, lowered, graphs } = &mut *self.parts;
        let first = lowered.starts[ops.start];
        let launches = &lowered.launches[first..lowered.starts[ops.end]];
        let launch = || self.stream.launch_all(launches);
        if shape.wide.count > 0 || launches.len() < 2 {
            return launch();
        }
        match graphs.entry(first) {
            Entry::Occupied(known) => self.stream.replay(known.get()),
            Entry::Vacant(place) => self.stream.replay(place.insert(self.stream.capture(launch)?)),
        }
    }

    fn read(&mut self, buffers: [(BufferId, &mut [f32]); 2]) -> Result<()> {
        let mut start = 0;
        for (buffer, values) in buffers.iter().filter(|(_, values)| !values.is_empty()) {
            // SAFETY: the memory outlives the program's steps, and is read only after the wait below.
            unsafe {
                self.stream.download_later(
                    &self.exchange.read,
                    start..start + values.len(),
                    self.layout.row(*buffer, 0),
                )
            }?;
            start += values.len();
        }
        self.stream.wait()?;
        let mut floats: &[f32] = bytemuck::cast_slice(self.exchange.read.words());
        for (_, values) in buffers {
            values.copy_from_slice(floats.split_off(..values.len()).expect("there is room for both"));
        }
        Ok(())
    }

    fn write(&mut self, kind: Filled, buffer: BufferId, values: &[f32]) -> Result<()> {
        let pinned = &mut self.exchange.written[kind as usize];
        pinned.words()[..values.len()].copy_from_slice(bytemuck::cast_slice(values));
        // SAFETY: the next write of this kind comes after a read, which waits for the stream. So does the program's `drop`.
        unsafe { self.stream.upload_later(self.layout.row(buffer, 0), pinned, values.len()) }
    }

    fn clear(&mut self, buffer: BufferId, floats: usize) -> Result<()> {
        self.stream.fill(self.layout.row(buffer, 0), 4 * floats, 0)
    }
}
