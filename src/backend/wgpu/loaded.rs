//! A loaded program: describes each step to the device, and records its dispatches.

use std::sync::Arc;
use std::time::Duration;

use super::dispatch::{Compiler, Dispatch, NONE, Place};
use super::gpu::Gpu;
use super::pools::Pools;
use super::{attend, matmul, rowwise, timing};
use crate::backend::{Backend, Limits, Ticket, shortlist};
use crate::error::{Result, ensure};
use crate::program::{CacheSpec, Op, OpKind, PAGE_CELLS, PageId, Plan, Program, Step};

/// A desktop resets its GPU when one submission takes seconds, so one holds about this many rows times dispatches.
const SUBMISSION_WORK: usize = 16_384;
/// At 8B sizes, a row's attention over this many cells costs about as much as its products, and counts as one more row.
const CELLS_FOR_A_ROW: usize = 16_384;
/// Kernels read whole chunks, and so a little past a buffer's end.
const ARENA_MARGIN: usize = 64;

/// All that a step's commands depend on.
#[derive(Default, PartialEq)]
struct Shape {
    grids: Vec<[usize; 3]>,
    rows: usize,
    /// The rows, weighted by their depth.
    work: usize,
    outputs: usize,
    /// How many runs of each output's logits are picked, or 0 if all are read.
    runs: usize,
}

pub struct Loaded {
    gpu: Arc<Gpu>,
    spec: CacheSpec,
    dispatches: Vec<Dispatch>,
    /// For each op, and for the end of the last, the number of dispatches before it.
    starts: Vec<usize>,
    /// The last step's shape.
    shape: Shape,
    /// Commands for another step of that shape, recorded while the device was busy with it.
    ready: Option<wgpu::CommandBuffer>,
    pools: Pools,
    step: wgpu::Buffer,
    words: Vec<u32>,
    arena: wgpu::Buffer,
    /// Where in the arena a step's inputs go, how many dispatches come before that, and the buffer that brings them.
    input: Option<(Place, usize, wgpu::Buffer)>,
    /// Where in the arena the logits are, and the runs that are picked of them.
    result_offsets: [u64; 2],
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
        let picking = rowwise::shortlist_scratch(program.output_width(), max_outputs);
        let arena_bytes = 4 * (plan.floats + program.ops.iter().map(scratch).fold(picking, usize::max) + ARENA_MARGIN);
        let most = gpu.device.limits().max_storage_buffer_binding_size;
        ensure!(
            arena_bytes as u64 <= most && max_rows <= 16_384,
            "steps of {max_rows} tokens need {} MiB in one binding, and the adapter takes {}: lower -ub",
            arena_bytes >> 20,
            most >> 20
        );
        let span_words = 7 + program.cache.groups.len() * (3 + max_cells / PAGE_CELLS);
        let step = gpu.buffer(4 * (5 + 3 * max_rows + max_outputs + max_spans * span_words));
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
        let (mut input, mut starts) = (None, vec![0]);
        for &Op { ref kind, out, .. } in &program.ops {
            match kind {
                OpKind::Embed(op) => compiler.embed(op, out)?,
                OpKind::Input(width) => {
                    input =
                        Some(([plan.offset(out), *width], compiler.dispatches.len(), gpu.buffer(4 * max_rows * width)));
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
            starts.push(compiler.dispatches.len());
        }
        let result_offsets = [plan.offset(program.output), compiler.shortlist()].map(|floats| 4 * floats as u64);
        let (dispatches, output_width) = (compiler.dispatches, program.output_width());
        let staging = gpu.staging(4 * max_outputs * output_width);
        gpu.finish()?;
        let (spec, words, logits, poison) = (program.cache.clone(), Vec::new(), Vec::new(), limits.poison);
        Ok(Self {
            gpu,
            spec,
            dispatches,
            starts,
            shape: Shape::default(),
            ready: None,
            pools,
            step,
            words,
            arena,
            input,
            result_offsets,
            output_width,
            staging,
            logits,
            poison,
        })
    }

    /// The layout is in shaders/common.wgsl.
    fn describe(&mut self, step: &Step) {
        let words = &mut self.words;
        let (outputs, rows) = (5 + 3 * step.tokens.len(), step.tokens.iter().zip(&step.positions));
        let spans = outputs + step.outputs.len();
        words.clear();
        words.extend([step.tokens.len(), step.outputs.len(), outputs, spans].map(|word| word as u32));
        words.extend(rows.flat_map(|(token, &position)| [token.0, position, 0]));
        words.push(shortlist::runs(step, self.output_width) as u32);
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

    /// The step's commands, in as many parts as should be submitted one by one.
    fn record(&self) -> Vec<wgpu::CommandBuffer> {
        let Shape { grids, rows, work, runs, .. } = &self.shape;
        let (count, each) = (grids.len(), (SUBMISSION_WORK / work).max(1));
        let part = |first: usize| {
            let (mut encoder, end) = (self.gpu.encoder(), count.min(first + each));
            let pass = |encoder: &mut wgpu::CommandEncoder, range: std::ops::Range<usize>| {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                range.for_each(|index| self.dispatches[index].record(&mut pass, grids[index]));
            };
            match &self.input {
                // Earlier ops may use the input's room in the arena, so it is copied there in its turn.
                Some((place, before, buffer)) if (first..end).contains(before) => {
                    pass(&mut encoder, first..*before);
                    encoder.copy_buffer_to_buffer(
                        buffer,
                        0,
                        &self.arena,
                        4 * place[0] as u64,
                        (4 * rows * place[1]) as u64,
                    );
                    pass(&mut encoder, *before..end);
                }
                _ => pass(&mut encoder, first..end),
            }
            if end == count {
                let from = self.result_offsets[usize::from(*runs > 0)];
                encoder.copy_buffer_to_buffer(&self.arena, from, &self.staging, 0, self.result_bytes() as u64);
            }
            encoder.finish()
        };
        (0..count).step_by(each).map(part).collect()
    }

    pub fn result_bytes(&self) -> usize {
        4 * self.shape.outputs * shortlist::row_words(self.shape.runs, self.output_width)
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
        if let Some((_, _, buffer)) = &self.input {
            self.gpu.queue.write_buffer(buffer, 0, bytemuck::cast_slice(&step.inputs));
        }
        let grids = self.dispatches.iter().map(|dispatch| (dispatch.grid)(step)).collect();
        let (rows, outputs) = (step.tokens.len(), step.outputs.len());
        let work = step.spans.iter().map(|span| span.rows.len() * (1 + span.start / CELLS_FOR_A_ROW)).sum();
        let shape = Shape { grids, rows, work, outputs, runs: shortlist::runs(step, self.output_width) };
        let ready = self.ready.take().filter(|_| shape == self.shape);
        self.shape = shape;
        for commands in ready.map_or_else(|| self.record(), |commands| vec![commands]) {
            self.gpu.submit(Some(commands));
        }
        self.gpu.check().map(|()| Ticket)
    }

    fn wait(&mut self, _: Ticket) -> Result<&mut [f32]> {
        // wgpu cannot replay commands, and recording them takes about as long as a small model's step.
        let Shape { rows, work, outputs, runs, ref grids } = self.shape;
        if rows == outputs && work * grids.len() <= SUBMISSION_WORK {
            self.ready = self.record().pop();
        }
        if runs > 0 {
            self.logits.clear();
        }
        self.logits.resize(outputs * self.output_width, f32::NEG_INFINITY);
        self.gpu.read(&self.staging, self.result_bytes(), |found| match runs {
            0 => bytemuck::cast_slice_mut(&mut self.logits).copy_from_slice(found),
            _ => shortlist::spread(bytemuck::cast_slice(found), runs, &mut self.logits, self.output_width),
        })?;
        Ok(&mut self.logits)
    }

    fn profile(&mut self, step: &Step, cuts: &[usize]) -> Result<Vec<Duration>> {
        self.describe(step);
        // The ops before the first cut run too, since they make the others' inputs.
        let cuts: Vec<usize> = [0].iter().chain(cuts).map(|&op| self.starts[op]).collect();
        let times = timing::time(&self.gpu, cuts.len() - 1, |pass, index| {
            let dispatches = &self.dispatches[cuts[index]..cuts[index + 1]];
            dispatches.iter().for_each(|dispatch| dispatch.record(pass, (dispatch.grid)(step)));
        });
        Ok(times?.split_off(1))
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
        self.gpu.submit(None);
        self.gpu.check()
    }
}
