//! A loaded program: describes each step to the device, and records its dispatches.

use std::sync::Arc;

use super::dispatch::{Compiler, Dispatch, NONE};
use super::gpu::Gpu;
use super::pools::Pools;
use super::{attend, matmul};
use crate::backend::{Backend, Limits, Ticket};
use crate::error::{Result, ensure};
use crate::program::{CacheSpec, Op, OpKind, PAGE_CELLS, PageId, Plan, Program, Step};

/// A desktop resets its GPU when one submission takes seconds, so one holds about this many rows times dispatches.
const SUBMISSION_WORK: usize = 16_384;
/// Kernels read whole chunks, and so a little past a buffer's end.
const ARENA_MARGIN: usize = 64;

pub struct Loaded {
    gpu: Arc<Gpu>,
    spec: CacheSpec,
    dispatches: Vec<Dispatch>,
    pools: Pools,
    step: wgpu::Buffer,
    words: Vec<u32>,
    arena: wgpu::Buffer,
    /// Where in the arena a step's inputs go, how many dispatches come before that, and the buffer that brings them.
    input: Option<(u64, usize, wgpu::Buffer)>,
    output_offset: u64,
    output_width: usize,
    staging: wgpu::Buffer,
    logits: Vec<f32>,
    poison: bool,
}

impl Loaded {
    pub fn new(gpu: Arc<Gpu>, program: &Program, limits: &Limits) -> Result<Self> {
        let Limits { max_rows, max_spans, max_outputs, max_cells, .. } = *limits;
        let plan = Plan::new(program, max_rows, max_outputs);
        let scratch = |op: &Op| match &op.kind {
            OpKind::Attend(op) => attend::scratch(op, max_rows),
            OpKind::Experts(op) => matmul::experts_scratch(op, max_rows).iter().sum(),
            _ => 0,
        };
        let arena_bytes = 4 * (plan.floats + program.ops.iter().map(scratch).max().unwrap_or(0) + ARENA_MARGIN);
        let most = gpu.device.limits().max_storage_buffer_binding_size;
        ensure!(
            arena_bytes as u64 <= most && max_rows <= 16_384,
            "steps of {max_rows} tokens need {} MiB in one binding, and the adapter takes {}: lower -ub",
            arena_bytes >> 20,
            most >> 20
        );
        let span_words = 7 + program.cache.groups.len() * (3 + max_cells / PAGE_CELLS);
        let step = gpu.buffer(4 * (4 + 3 * max_rows + max_outputs + max_spans * span_words));
        let (arena, pools) = (gpu.buffer(arena_bytes), Pools::new(&gpu, program, limits)?);
        gpu.check()?;

        let (unused, uploads, dispatches) = ([gpu.buffer(0), gpu.buffer(0)], Default::default(), Vec::new());
        let mut compiler = Compiler {
            gpu: &gpu,
            program,
            limits,
            plan: &plan,
            pools: &pools,
            step: &step,
            arena: &arena,
            unused,
            uploads,
            dispatches,
        };
        let mut input = None;
        for &Op { ref kind, out, .. } in &program.ops {
            match kind {
                OpKind::Embed(op) => compiler.embed(op, out)?,
                OpKind::Input(width) => {
                    input = Some((
                        4 * plan.offset(out) as u64,
                        compiler.dispatches.len(),
                        gpu.buffer(4 * max_rows * width),
                    ));
                }
                OpKind::Norm(op) => compiler.norm(op, out),
                OpKind::Matmul(op) => compiler.matmul(op, out)?,
                OpKind::RopeStore(op) => compiler.rope_store(op, out),
                OpKind::Attend(op) => compiler.attend(op, out),
                OpKind::Conv(op) => compiler.conv(op, out),
                OpKind::Scan(op) => compiler.scan(op, out),
                OpKind::Route(op) => compiler.route(op, out),
                OpKind::Experts(op) => compiler.experts(op, out)?,
                OpKind::GatherRows(x) => compiler.gather_rows(*x, out),
                OpKind::Elementwise(op) => compiler.elementwise(op, out),
            }
        }
        let dispatches = compiler.dispatches;
        let (output_offset, output_width) = (4 * plan.offset(program.output) as u64, program.output_width());
        let staging = gpu.staging(4 * max_outputs * output_width);
        gpu.finish()?;
        let (spec, words, logits, poison) = (program.cache.clone(), Vec::new(), Vec::new(), limits.poison);
        Ok(Self {
            gpu,
            spec,
            dispatches,
            pools,
            step,
            words,
            arena,
            input,
            output_offset,
            output_width,
            staging,
            logits,
            poison,
        })
    }

    /// The layout is in shaders/common.wgsl.
    fn describe(&mut self, step: &Step) {
        let words = &mut self.words;
        let (outputs, rows) = (4 + 3 * step.tokens.len(), step.tokens.iter().zip(&step.positions));
        let spans = outputs + step.outputs.len();
        words.clear();
        words.extend([step.tokens.len(), step.outputs.len(), outputs, spans].map(|word| word as u32));
        words.extend(rows.flat_map(|(token, &position)| [token.0, position, 0]));
        words.extend(&step.outputs);
        words.resize(spans + step.spans.len(), 0);
        for (index, span) in step.spans.iter().enumerate() {
            let start = words.len() as u32;
            words[spans + index] = start;
            span.rows.clone().for_each(|row| words[6 + 3 * row] = start);
            words.extend(
                [span.rows.start, span.rows.len(), span.start, span.bidirectional.into()].map(|word| word as u32),
            );
            words.extend(
                [span.state.and_then(|slots| slots.from), span.state.map(|slots| slots.to)]
                    .map(|slot| slot.map_or(NONE, |page| page.0)),
            );
            let mut pages = words.len() + 2 * span.tables.len();
            for (table, &group) in span.tables.iter().zip(&self.spec.groups) {
                words.extend([pages.wrapping_sub(table.first) as u32, attend::splits(step, span, group) as u32]);
                pages += table.pages.len();
            }
            words.extend(span.tables.iter().flat_map(|table| &table.pages).map(|page| page.0));
        }
        self.gpu.queue.write_buffer(&self.step, 0, bytemuck::cast_slice(words));
    }

    /// Records dispatches, submitting what is in `encoder` whenever that grows long.
    fn record(&self, encoder: &mut wgpu::CommandEncoder, dispatches: &[Dispatch], step: &Step) {
        for (index, batch) in dispatches.chunks((SUBMISSION_WORK / step.tokens.len()).max(1)).enumerate() {
            if index > 0 {
                self.gpu.queue.submit([std::mem::replace(encoder, self.gpu.encoder()).finish()]);
            }
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (dispatch, [x, y, z]) in batch.iter().map(|dispatch| (dispatch, (dispatch.grid)(step))) {
                if x * y * z > 0 {
                    pass.set_pipeline(&dispatch.pipeline);
                    pass.set_bind_group(0, &dispatch.bindings, &[]);
                    pass.dispatch_workgroups(x as u32, y as u32, z as u32);
                }
            }
        }
    }

    #[cfg(test)]
    pub fn dispatches_in(&self, step: &Step) -> usize {
        self.dispatches.iter().filter(|dispatch| !(dispatch.grid)(step).contains(&0)).count()
    }
}

impl Backend for Loaded {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.describe(step);
        if self.poison {
            self.gpu.queue.write_buffer(&self.arena, 0, &vec![0xFF; self.arena.size() as usize]);
        }
        let mut encoder = self.gpu.encoder();
        let mut rest = &self.dispatches[..];
        // Earlier ops may use the input's room in the arena, so it is copied there in its turn.
        if let Some((offset, before, buffer)) = &self.input {
            self.gpu.queue.write_buffer(buffer, 0, bytemuck::cast_slice(&step.inputs));
            self.record(&mut encoder, &rest[..*before], step);
            encoder.copy_buffer_to_buffer(buffer, 0, &self.arena, *offset, 4 * step.inputs.len() as u64);
            rest = &rest[*before..];
        }
        self.record(&mut encoder, rest, step);
        self.logits.resize(step.outputs.len() * self.output_width, 0.0);
        encoder.copy_buffer_to_buffer(&self.arena, self.output_offset, &self.staging, 0, 4 * self.logits.len() as u64);
        self.gpu.queue.submit([encoder.finish()]);
        self.gpu.check().map(|()| Ticket)
    }

    fn wait(&mut self, _: Ticket) -> Result<&mut [f32]> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.logits);
        self.gpu.read(&self.staging, bytes.len(), |found| bytes.copy_from_slice(found))?;
        Ok(&mut self.logits)
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.pools.copy(&self.gpu, group, from, to)
    }

    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        let size = out.len() / pages.len().max(1);
        pages
            .iter()
            .zip(out.chunks_mut(size.max(1)))
            .try_for_each(|(&page, out)| self.pools.read(&self.gpu, group, page, out))
    }

    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        let size = data.len() / pages.len().max(1);
        pages
            .iter()
            .zip(data.chunks(size.max(1)))
            .for_each(|(&page, data)| self.pools.write(&self.gpu, group, page, data));
        self.gpu.queue.submit([]);
        self.gpu.check()
    }
}
