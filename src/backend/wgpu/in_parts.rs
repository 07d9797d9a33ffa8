//! Runs a step in parts, between which the host serves an expert cache. The one queue takes the experts that are sent
//! in order with what it computes.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::dispatch::Dispatch;
use super::gpu::Gpu;
use super::slots::SlotBuffers;
use super::weights;
use crate::backend::expert_cache::{Bus, CacheLayout, ExpertCache, Filled, StepInParts, Transfer};
use crate::error::Result;
use crate::program::{BufferId, Linear, Plan, Step};

/// Experts are repacked, and handed to the queue, so many at a time.
const BATCH_EXPERTS: usize = 16;

struct SlotBus {
    gpu: Arc<Gpu>,
    buffers: SlotBuffers,
}

pub struct InParts {
    cache: ExpertCache,
    bus: SlotBus,
    staging: wgpu::Buffer,
}

/// A step's dispatches.
pub struct Parts<'a> {
    pub arena: &'a wgpu::Buffer,
    pub plan: &'a Plan,
    pub dispatches: &'a [Dispatch],
    pub grids: &'a [[usize; 3]],
    /// For each op, the number of dispatches before it.
    pub starts: &'a [usize],
    /// The most dispatches in one submission.
    pub each: usize,
}

struct Running<'a> {
    parts: Parts<'a>,
    bus: &'a mut SlotBus,
    staging: &'a wgpu::Buffer,
}

impl InParts {
    pub fn new(gpu: Arc<Gpu>, mut cache: ExpertCache, buffers: SlotBuffers, max_rows: usize) -> Result<Self> {
        let CacheLayout { program, layers, .. } = &cache.layout;
        let widths =
            layers.iter().map(|layer| [layer.op.x, layer.op.route].map(|view| program.buffer(view.buffer).width));
        let staging = gpu.staging(4 * max_rows * widths.map(|[x, route]| x + route).max().unwrap_or(0));
        let mut bus = SlotBus { gpu, buffers };
        cache.measure(&mut bus, max_rows)?;
        Ok(Self { cache, bus, staging })
    }

    /// Submits a step up to its last cached layer's misses, and says how many of its dispatches are done with.
    pub fn run(&mut self, parts: Parts, step: &Step) -> Result<usize> {
        let mut running = Running { parts, bus: &mut self.bus, staging: &self.staging };
        let next = self.cache.run(&mut running, step)?;
        Ok(running.parts.starts[next])
    }
}

impl SlotBus {
    /// `packed` is the expert's matrix of `stack`, and `slots` the stack of its pool.
    fn write(&self, stack: &Linear, slots: &Linear, transfer: &Transfer, packed: &[u8]) {
        let rows = stack.weight.rows;
        let runs = &self.buffers.runs.borrow()[&slots.weight.name];
        let run = runs.iter().find(|run| run.rows.contains(&(transfer.slot * rows))).expect("a slot is in one run");
        let first_row = transfer.slot * rows - run.rows.start;
        self.gpu.queue.write_buffer(&run.buffer, weights::row_start(&stack.weight, first_row), packed);
        for vectors in self.buffers.vectors.borrow().iter() {
            for (side, _) in ["a", "b"].into_iter().zip(&vectors.weights).filter(|(_, buffer)| **buffer == run.buffer) {
                for (name, values) in [("scales", &stack.scales), ("bias", &stack.bias)] {
                    let start = vectors.starts.iter().find(|(known, _)| *known == format!("{name}_{side}"));
                    let Some((values, (_, start))) = values.as_ref().zip(start) else { continue };
                    let own = bytemuck::cast_slice(&values[transfer.expert * rows..][..rows]);
                    self.gpu.queue.write_buffer(&vectors.buffer, 4 * (start + first_row) as u64, own);
                }
            }
        }
    }
}

impl Bus for SlotBus {
    fn send(&mut self, layout: &CacheLayout, transfers: &[Transfer]) -> Result<()> {
        for transfers in transfers.chunks(BATCH_EXPERTS) {
            let pack = |transfer: &Transfer| -> Vec<Vec<u8>> {
                let stacks = layout.layers[transfer.layer].op.stacks();
                stacks.into_par_iter().map(|stack| weights::pack_matrix(&stack.weight, transfer.expert)).collect()
            };
            let packed: Vec<_> = transfers.par_iter().map(pack).collect();
            for (transfer, packed) in transfers.iter().zip(packed) {
                let layer = &layout.layers[transfer.layer];
                let stacks = layer.op.stacks().into_iter().zip(layout.pools[layer.pool].stacks.stacks());
                for ((stack, slots), packed) in stacks.zip(packed) {
                    self.write(stack, slots, transfer, &packed);
                }
            }
            if transfers.len() == BATCH_EXPERTS {
                self.gpu.submit(None);
            }
        }
        self.gpu.check()
    }

    fn follow(&mut self, _batch: u64) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.gpu.finish()
    }
}

impl Running<'_> {
    fn start(&self, buffer: BufferId) -> u64 {
        4 * self.parts.plan.offset(buffer) as u64
    }
}

impl StepInParts for Running<'_> {
    fn bus(&mut self) -> &mut dyn Bus {
        self.bus
    }

    fn run(&mut self, ops: Range<usize>) -> Result<()> {
        let Parts { dispatches, grids, starts, each, .. } = self.parts;
        for first in (starts[ops.start]..starts[ops.end]).step_by(each) {
            let mut encoder = self.bus.gpu.encoder();
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for index in first..starts[ops.end].min(first + each) {
                dispatches[index].record(&mut pass, grids[index]);
            }
            drop(pass);
            self.bus.gpu.submit(Some(encoder.finish()));
        }
        Ok(())
    }

    fn read(&mut self, buffers: [(BufferId, &mut [f32]); 2]) -> Result<()> {
        let gpu = &self.bus.gpu;
        let mut encoder = gpu.encoder();
        let mut bytes = 0;
        for (buffer, values) in &buffers {
            let length = size_of_val(*values);
            encoder.copy_buffer_to_buffer(
                self.parts.arena,
                self.start(*buffer),
                self.staging,
                bytes as u64,
                length as u64,
            );
            bytes += length;
        }
        gpu.submit(Some(encoder.finish()));
        gpu.read(self.staging, bytes, |found| {
            let mut floats: &[f32] = bytemuck::cast_slice(found);
            for (_, values) in buffers {
                values.copy_from_slice(floats.split_off(..values.len()).expect("both were read"));
            }
        })
    }

    fn write(&mut self, _kind: Filled, buffer: BufferId, values: &[f32]) -> Result<()> {
        self.bus.gpu.queue.write_buffer(self.parts.arena, self.start(buffer), bytemuck::cast_slice(values));
        Ok(())
    }

    fn clear(&mut self, buffer: BufferId, floats: usize) -> Result<()> {
        self.write(Filled::Misses, buffer, &vec![0.0; floats])
    }
}
