//! A loaded program: describes each step to the device, and records its dispatches.

use std::sync::Arc;
use std::time::Duration;

use super::dispatch::{Compiler, Dispatch};
use super::gpu::{Gpu, WeightRun};
use super::in_parts::{InParts, Parts};
use super::kept::KeptRows;
use super::pools::Pools;
use super::slots::SlotBuffers;
use super::{attend, matmul, rowwise, sparse, timing};
use crate::backend::expert_cache::ExpertCache;
use crate::backend::readback::{self, Download, Readback, SUMMARY_WORDS, Source};
use crate::backend::results::InFlight;
use crate::backend::rewind::{self, Tentative};
use crate::backend::shared_weights::Uploaded;
use crate::backend::step_layout::{self, StepShape, StepValidator};
use crate::backend::{Backend, Limits, Results, Ticket};
use crate::error::{Result, ensure};
use crate::program::{BufferId, HiddenRows, Op, OpKind, PageId, Plan, Program, RowBlock, Step};

/// A desktop resets its GPU when one submission takes seconds, so one holds about this many rows times dispatches.
const SUBMISSION_WORK: usize = 16_384;
/// At 8B sizes, a row's attention over this many cells costs about as much as its products, and counts as one more row.
const CELLS_FOR_A_ROW: usize = 16_384;
/// Kernels read whole chunks, and so a little past a buffer's end.
const ARENA_MARGIN: usize = 64;

/// All that a step's commands depend on.
#[derive(PartialEq)]
struct Commands {
    grids: Vec<[usize; 3]>,
    rows: usize,
    /// The rows, weighted by their depth.
    work: usize,
    readback: Readback,
    whole_rows: Vec<usize>,
    turn: usize,
    is_kept: bool,
}

struct Submitted {
    commands: Commands,
    submission: Option<wgpu::SubmissionIndex>,
    hidden: Vec<Arc<dyn RowBlock>>,
}

/// A program's dispatches on one plan of the arena.
struct Compiled {
    plan: Plan,
    dispatches: Vec<Dispatch>,
    /// For each op, and for the end of the last, the number of dispatches before it.
    starts: Vec<usize>,
    /// Where in the arena the runs that are picked of the logits are.
    picked: usize,
    _weights: Vec<Arc<Uploaded<Vec<WeightRun>>>>,
}

pub struct Loaded {
    gpu: Arc<Gpu>,
    program: Program,
    validator: StepValidator,
    usual: Compiled,
    /// On the plan of [`rewind`].
    kept: Option<Compiled>,
    tentative: Tentative,
    in_flight: InFlight<Submitted>,
    /// Commands for another step like the last, recorded while the device was busy with it.
    ready: Option<(Commands, wgpu::CommandBuffer)>,
    pools: Pools,
    step: wgpu::Buffer,
    /// The words of [`Step::of_outputs`], if the program attends on those rows.
    output_step: wgpu::Buffer,
    words: Vec<u32>,
    arena: wgpu::Buffer,
    summaries: wgpu::Buffer,
    /// One for each turn that has been taken.
    staging: Vec<wgpu::Buffer>,
    logits: Vec<f32>,
    poison: bool,
    slots: SlotBuffers,
    /// Present if some experts are in a cache.
    in_parts: Option<InParts>,
}

impl Loaded {
    pub fn new(gpu: Arc<Gpu>, program: &Program, limits: &Limits) -> Result<Self> {
        let Limits { max_rows, max_outputs, .. } = *limits;
        let plan = Plan::new(program, max_rows, max_outputs);
        let kept_plan = rewind::plan(program, limits, |index| index);
        let planned = plan.floats.max(kept_plan.as_ref().map_or(0, |plan| plan.floats));
        let scratch = |op: &Op| match &op.kind {
            OpKind::Attend(op) => attend::scratch(op, max_rows),
            OpKind::SelectBlocks(op) => sparse::score_shape(op, &program.cache, limits).iter().product(),
            OpKind::Experts(op) => matmul::experts_scratch(op, max_rows).iter().sum(),
            _ => 0,
        };
        let picking = rowwise::shortlist_scratch(program.output_width(), max_outputs);
        let arena_bytes = 4 * (planned + program.ops.iter().map(scratch).fold(picking, usize::max) + ARENA_MARGIN);
        let most = gpu.device.limits().max_storage_buffer_binding_size;
        ensure!(
            arena_bytes as u64 <= most && max_rows <= 16_384,
            "steps of {max_rows} tokens need {} MiB in one binding, and the adapter takes {}: lower -ub",
            arena_bytes >> 20,
            most >> 20
        );
        let step = gpu.buffer(4 * step_layout::max_words(limits));
        let output_step = gpu.buffer(4 * step_layout::max_output_words(program, limits));
        let arena = gpu.buffer(arena_bytes);
        let pools = Pools::new(&gpu, program, limits)?;
        gpu.check()?;

        let summaries = gpu.buffer(4 * SUMMARY_WORDS * max_outputs);
        let slots = SlotBuffers::default();
        let compile = |plan: Plan| -> Result<Compiled> {
            let unused = [gpu.buffer(0), gpu.buffer(0)];
            let uploads = Default::default();
            let dispatches = Vec::new();
            let mut compiler = Compiler {
                gpu: &gpu,
                program,
                limits,
                plan: &plan,
                pools: &pools,
                slots: &slots,
                step: &step,
                arena: &arena,
                unused,
                uploads,
                dispatches,
                rounded: None,
            };
            let mut starts = vec![0];
            for op @ &Op { ref kind, out, .. } in &program.ops {
                let is_on_outputs = program.attends_on_outputs(op);
                compiler.step = if is_on_outputs { &output_step } else { &step };
                let first = compiler.dispatches.len();
                match kind {
                    OpKind::Embed(op) => compiler.embed(op, out)?,
                    // The host writes it where it is read.
                    OpKind::Input(_) => {}
                    OpKind::SelfAttend(_) => unreachable!("it is lowered before loading"),
                    OpKind::Norm(op) => compiler.norm(op, out),
                    OpKind::Matmul(op) => compiler.matmul(op, out)?,
                    OpKind::HeadMatmul(op) => compiler.head_matmul(op, out)?,
                    OpKind::RopeStore(op) => compiler.rope_store(op, out),
                    OpKind::Attend(op) => compiler.attend(op, out),
                    OpKind::Conv(op) => compiler.conv(op, out),
                    OpKind::Scan(op) => compiler.scan(op, out),
                    OpKind::Streams(op) => compiler.streams(op, out),
                    OpKind::Ngrams(op) => compiler.ngrams(op, out),
                    OpKind::Compress(op) => compiler.compress(op, out),
                    OpKind::StoreBlocks(op) => compiler.store_blocks(op, out),
                    OpKind::SelectBlocks(op) => compiler.select_blocks(op, out),
                    OpKind::Route(op) => compiler.route(op, out),
                    OpKind::Experts(op) => compiler.experts(op, out)?,
                    OpKind::GatherRows(x) => compiler.gather_rows(*x, out),
                    OpKind::Elementwise(op) => compiler.elementwise(op, out),
                }
                for dispatch in &mut compiler.dispatches[first..] {
                    dispatch.is_on_outputs = is_on_outputs;
                }
                starts.push(compiler.dispatches.len());
            }
            compiler.step = &step;
            let picked = compiler.shortlist();
            compiler.summarise(&summaries, picked);
            let Compiler { dispatches, uploads, .. } = compiler;
            Ok(Compiled { plan, dispatches, starts, picked, _weights: uploads })
        };
        let usual = compile(plan)?;
        let kept = kept_plan.map(compile).transpose()?;
        let staging = vec![gpu.staging(4 * readback::capacity(max_outputs, program.output_width()))];
        gpu.finish()?;
        Ok(Self {
            gpu,
            program: program.clone(),
            validator: StepValidator::new(program, limits),
            usual,
            kept,
            tentative: Tentative::default(),
            in_flight: InFlight::default(),
            ready: None,
            pools,
            step,
            output_step,
            words: Vec::new(),
            arena,
            summaries,
            staging,
            logits: Vec::new(),
            poison: limits.poison,
            slots,
            in_parts: None,
        })
    }

    /// For the cache whose program it was loaded with.
    pub fn with_cache(mut self, cache: ExpertCache, limits: &Limits) -> Result<Self> {
        self.in_parts = Some(InParts::new(self.gpu.clone(), cache, std::mem::take(&mut self.slots), limits.max_rows)?);
        Ok(self)
    }

    /// Runs the dispatches that an expert cache has a part in, and takes them out of the commands.
    fn run_in_parts(&mut self, step: &Step, commands: &mut Commands) -> Result<()> {
        let Some(in_parts) = &mut self.in_parts else { return Ok(()) };
        let Compiled { plan, dispatches, starts, .. } =
            self.kept.as_ref().filter(|_| commands.is_kept).unwrap_or(&self.usual);
        let each = (SUBMISSION_WORK / commands.work).max(1);
        let done =
            in_parts.run(Parts { arena: &self.arena, plan, dispatches, grids: &commands.grids, starts, each }, step)?;
        commands.grids[..done].fill([0; 3]);
        Ok(())
    }

    fn compiled(&self, is_kept: bool) -> &Compiled {
        self.kept.as_ref().filter(|_| is_kept).unwrap_or(&self.usual)
    }

    /// Where a row of a buffer is in the arena, in bytes.
    fn row(&self, shape: &StepShape, buffer: BufferId, row: usize) -> u64 {
        4 * (self.compiled(shape.is_kept).plan.offset(buffer) + row * self.program.buffer(buffer).width) as u64
    }

    /// Checks a step and sends what its kernels read.
    fn upload(&mut self, step: &Step) -> Result<StepShape> {
        self.validator.check(step, &self.program)?;
        let shape = StepShape::of(step, &self.program);
        self.tentative = Tentative::of(step, &self.program);
        shape.encode(step, &self.program.cache.groups, &mut self.words);
        let queue = &self.gpu.queue;
        queue.write_buffer(&self.step, 0, bytemuck::cast_slice(&self.words));
        if self.program.has_attention_on_outputs() {
            shape.of_outputs().encode(&step.of_outputs(), &self.program.cache.groups, &mut self.words);
            queue.write_buffer(&self.output_step, 0, bytemuck::cast_slice(&self.words));
        }
        if self.poison {
            queue.write_buffer(&self.arena, 0, &vec![0xFF; self.arena.size() as usize]);
        }
        let mut copies = None;
        let mut copy = |from: &wgpu::Buffer, from_at: u64, to: &wgpu::Buffer, to_at: u64, bytes: usize| {
            let encoder = copies.get_or_insert_with(|| self.gpu.encoder());
            encoder.copy_buffer_to_buffer(from, from_at, to, to_at, bytes as u64);
        };
        for input in &step.inputs {
            let to = self.row(&shape, self.program.input(input.name)?, input.first_row);
            match KeptRows::on(&self.gpu, &*input.rows) {
                Some((kept, first)) => copy(&kept.buffer, 4 * first as u64, &self.arena, to, 4 * input.rows.floats()),
                None => queue.write_buffer(&self.arena, to, bytemuck::cast_slice(&input.rows.to_host()?)),
            }
        }
        for chained in &step.chained {
            let best = 4 * (SUMMARY_WORDS * chained.output) as u64;
            copy(&self.summaries, best, &self.step, 4 * (shape.tokens_at() + chained.row) as u64, 4);
        }
        if let Some(copies) = copies {
            self.gpu.submit(Some(copies.finish()));
        }
        Ok(shape)
    }

    /// One for each dispatch.
    fn grids(&self, step: &Step, shape: &StepShape) -> Vec<[usize; 3]> {
        let of_outputs = if self.program.has_attention_on_outputs() { step.of_outputs() } else { Step::default() };
        let Compiled { dispatches, starts, .. } = self.compiled(shape.is_kept);
        let mut grids: Vec<_> = dispatches.iter().map(|dispatch| dispatch.grid(step, &of_outputs)).collect();
        grids[starts[shape.ops]..starts[self.program.ops.len()]].fill([0; 3]);
        grids
    }

    /// A step's commands, in as many parts as should be submitted one by one.
    fn record(&self, commands: &Commands) -> Vec<wgpu::CommandBuffer> {
        let count = commands.grids.len();
        let each = (SUBMISSION_WORK / commands.work).max(1);
        let part = |first: usize| {
            let mut encoder = self.gpu.encoder();
            let end = count.min(first + each);
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for index in first..end {
                self.compiled(commands.is_kept).dispatches[index].record(&mut pass, commands.grids[index]);
            }
            drop(pass);
            if end == count {
                self.record_downloads(commands, &mut encoder);
            }
            encoder.finish()
        };
        (0..count).step_by(each).map(part).collect()
    }

    fn record_downloads(&self, commands: &Commands, encoder: &mut wgpu::CommandEncoder) {
        let Commands { readback, whole_rows, turn, .. } = commands;
        let compiled = self.compiled(commands.is_kept);
        let width = self.program.output_width();
        for Download { source, from, to, words } in
            readback.downloads(width).chain(readback.row_downloads(whole_rows, width))
        {
            let (buffer, first) = match source {
                Source::Logits => (&self.arena, compiled.plan.offset(self.program.output)),
                Source::Picked => (&self.arena, compiled.picked),
                Source::Summaries => (&self.summaries, 0),
            };
            let [from, to, bytes] = [first + from, to, words].map(|words| 4 * words as u64);
            encoder.copy_buffer_to_buffer(buffer, from, &self.staging[*turn], to, bytes);
        }
    }

    /// Copies the hidden rows that a step asks for out of the arena.
    fn keep(&self, step: &Step, shape: &StepShape) -> Result<Vec<Arc<dyn RowBlock>>> {
        let mut hidden: Vec<Arc<dyn RowBlock>> = Vec::new();
        if step.hidden.is_empty() {
            return Ok(hidden);
        }
        let mut encoder = self.gpu.encoder();
        for HiddenRows { name, rows } in &step.hidden {
            let buffer = self.program.hidden_output(name)?;
            let kept = KeptRows::new(&self.gpu, rows.len() * self.program.buffer(buffer).width);
            encoder.copy_buffer_to_buffer(
                &self.arena,
                self.row(shape, buffer, rows.start),
                &kept.buffer,
                0,
                4 * kept.floats() as u64,
            );
            hidden.push(Arc::new(kept));
        }
        self.gpu.submit(Some(encoder.finish()));
        Ok(hidden)
    }

    #[cfg(test)]
    pub fn grids_in(&self, step: &Step) -> Vec<[usize; 3]> {
        self.grids(step, &StepShape::of(step, &self.program)).into_iter().filter(|grid| !grid.contains(&0)).collect()
    }
}

impl Backend for Loaded {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let turn = self.in_flight.next_turn()?;
        if turn == self.staging.len() {
            self.staging.push(self.gpu.staging(self.staging[0].size() as usize));
        }
        let shape = self.upload(step)?;
        let readback = shape.readback;
        let mut commands = Commands {
            grids: self.grids(step, &shape),
            rows: step.tokens.len(),
            work: step.spans.iter().map(|span| span.rows.len() * (1 + span.start / CELLS_FOR_A_ROW)).sum(),
            readback,
            whole_rows: readback.whole_rows(step, self.program.output_width()),
            turn,
            is_kept: shape.is_kept,
        };
        self.run_in_parts(step, &mut commands)?;
        let ready = self.ready.take().filter(|(recorded, _)| *recorded == commands);
        let mut submission = None;
        for part in ready.map_or_else(|| self.record(&commands), |(_, whole)| vec![whole]) {
            submission = self.gpu.submit(Some(part));
            if self.program.gives_way {
                // The one queue runs what it is given in order, so other steps can only come between two parts.
                self.gpu.finish()?;
            }
        }
        let hidden = self.keep(step, &shape)?;
        self.gpu.check()?;
        Ok(self.in_flight.insert(turn, Submitted { commands, submission, hidden }))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>> {
        let Submitted { commands, submission, hidden } = self.in_flight.remove(&ticket);
        let Commands { rows, work, readback, ref whole_rows, ref grids, .. } = commands;
        // wgpu cannot replay commands, and recording them takes about as long as a small model's step.
        let is_likely_again = rows == readback.outputs && work * grids.len() <= SUBMISSION_WORK;
        let again = if is_likely_again { self.record(&commands).pop() } else { None };
        let width = self.program.output_width();
        if readback.all_logits {
            self.logits.resize(readback.outputs * width, 0.0);
        } else {
            readback.clear(&mut self.logits, width);
        }
        let mut summaries = Vec::new();
        self.gpu.read_after(
            submission,
            &self.staging[ticket.turn],
            4 * readback.words(whole_rows, width),
            |found| {
                let words: &[u32] = bytemuck::cast_slice(found);
                summaries = readback.summaries_in(words, width);
                if readback.all_logits {
                    self.logits.copy_from_slice(bytemuck::cast_slice(&words[..readback.outputs * width]));
                }
                readback.spread(words, whole_rows, &mut self.logits, width);
            },
        )?;
        self.ready = again.map(|recorded| (commands, recorded));
        Ok(Results { logits: &mut self.logits, summaries, hidden })
    }

    fn overlaps_steps(&self) -> bool {
        self.in_parts.is_none()
    }

    fn rewind(&mut self, lengths: &[(usize, usize)]) -> Result<bool> {
        let Some(rerun) = std::mem::take(&mut self.tentative).rerun(lengths, &self.program) else { return Ok(false) };
        self.gpu.queue.write_buffer(&self.step, 0, bytemuck::cast_slice(&rerun.words));
        let Compiled { dispatches, starts, .. } = self.compiled(true);
        let mut encoder = self.gpu.encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (index, _) in self.program.ops.iter().enumerate().filter(|(_, op)| op.kind.is_recurrence()) {
            for dispatch in &dispatches[starts[index]..starts[index + 1]] {
                dispatch.record(&mut pass, (dispatch.grid)(&rerun.step));
            }
        }
        drop(pass);
        self.gpu.submit(Some(encoder.finish()));
        self.gpu.check()?;
        Ok(true)
    }

    fn profile(&mut self, step: &Step, cuts: &[usize]) -> Result<Vec<Duration>> {
        ensure!(self.in_parts.is_none(), "ops cannot be timed while experts are in RAM");
        let shape = self.upload(step)?;
        let Compiled { dispatches, starts, .. } = self.compiled(shape.is_kept);
        // The ops before the first cut run too, since they make the others' inputs.
        let cuts: Vec<usize> = [0].iter().chain(cuts).map(|&op| starts[op]).collect();
        let grids = self.grids(step, &shape);
        let times = timing::time(&self.gpu, cuts.len() - 1, |pass, index| {
            let between = cuts[index]..cuts[index + 1];
            for (dispatch, &grid) in dispatches[between.clone()].iter().zip(&grids[between]) {
                dispatch.record(pass, grid);
            }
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
