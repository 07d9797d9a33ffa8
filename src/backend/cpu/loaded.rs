//! A loaded program: its memory, and the loop over its ops.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memmap2::MmapMut;

use super::memory::{self, Input, Output, Scratch, Shared};
use super::pools::Pools;
use super::rewind::Rewinder;
use super::shared::Weights;
use super::simd::Simd;
use super::team::{Team, Threads};
use super::{
    attend, compress, conv, elementwise, experts, matmul, ngrams, norm, rope_store, scan, select_blocks, store_blocks,
    streams, summary,
};
use crate::backend::results::Synchronous;
use crate::backend::{Backend, Limits, Results, Ticket};
use crate::error::Result;
use crate::program::{BufferId, HiddenRows, OpKind, PageId, Plan, Program, RowBlock, Step, View};

/// An op that makes one light pass over fewer floats than this is done before a second thread could help.
const LIGHT_FLOATS: usize = 16_384;

pub struct Loaded<S> {
    s: S,
    program: Program,
    plan: Plan,
    poison: bool,
    threads: Arc<Threads>,
    weights: Weights,
    /// For each state that is a convolution's, its weights as the kernel wants them.
    conv_weights: Vec<Vec<f32>>,
    pools: Pools,
    rewinder: Option<Rewinder>,
    arena: MmapMut,
    /// Where in the arena the last step's logits are.
    logits: Range<usize>,
    tickets: Synchronous,
    batch: matmul::Batch,
    choices: experts::Choices,
    angles: rope_store::Angles,
    attention: attend::Tasks,
    block_scores: Scratch,
    /// When each op began, while a step is profiled.
    starts: Option<Vec<Instant>>,
}

impl<S: Simd> Loaded<S> {
    pub fn new(s: S, program: &Program, limits: &Limits, threads: Arc<Threads>) -> Result<Self> {
        let plan = Plan::new(program, limits.max_rows, limits.max_outputs);
        let mut conv_weights = vec![Vec::new(); program.cache.states.len()];
        for op in &program.ops {
            if let OpKind::Conv(op) = &op.kind {
                conv_weights[op.state] = conv::transposed_weights(op);
            }
        }
        Ok(Self {
            s,
            pools: Pools::new(program, limits, S::LANES)?,
            rewinder: Rewinder::new(program, limits)?,
            arena: memory::reserve(plan.floats * size_of::<f32>(), "activations")?,
            weights: Weights::new(program, limits.residency, S::LANES, &threads)?,
            program: program.clone(),
            plan,
            poison: limits.poison,
            threads,
            conv_weights,
            logits: 0..0,
            tickets: Synchronous::default(),
            batch: Default::default(),
            choices: Default::default(),
            angles: Default::default(),
            attention: Default::default(),
            block_scores: Default::default(),
            starts: None,
        })
    }
}

/// Runs an op if it is a recurrence.
fn recur<S: Simd>(cx: Context<S>, op: &OpKind, conv_weights: &[Vec<f32>], pools: &mut Pools, out: Output) {
    match op {
        OpKind::Conv(op) => conv::run(cx, op, &conv_weights[op.state], pools.state(op.state), out),
        OpKind::Scan(op) => scan::run(cx, op, pools.state(op.state), out),
        OpKind::Ngrams(op) => ngrams::run(cx, op, pools.state(op.state), out),
        OpKind::Compress(op) => compress::run(cx, op, pools.state(op.state), out),
        _ => {}
    }
}

impl<S: Simd> Backend for Loaded<S> {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let Self { s, program, plan, weights, pools, batch, .. } = self;
        let arena: &mut [f32] = bytemuck::cast_slice_mut(&mut self.arena);
        let step = &*self.tickets.begin(step, &arena[self.logits.clone()])?;
        if self.poison {
            arena.fill(f32::NAN);
        }
        self.angles.expire();
        let row_at = |buffer: BufferId, row: usize| plan.offset(buffer) + row * program.buffer(buffer).width;
        for input in &step.inputs {
            let start = row_at(program.input(input.name)?, input.first_row);
            arena[start..][..input.rows.floats()].copy_from_slice(&input.rows.to_host()?);
        }
        self.logits = row_at(program.output, 0)..row_at(program.output, step.outputs.len());
        let buffers = Buffers { program, plan, step, arena: Shared::new(arena) };
        let of_outputs = program.has_attention_on_outputs().then(|| step.of_outputs());
        let asks_for_nothing = step.outputs.is_empty() && step.hidden.is_empty();
        let end = program.stores_end.filter(|_| asks_for_nothing).unwrap_or(program.ops.len());
        let mut ops = program.ops[..end].iter();
        if let Some(rewinder) = &mut self.rewinder {
            rewinder.begin(step);
        }
        let mut take_turn = |team: &Team| {
            for op in ops.by_ref() {
                for starts in self.starts.iter_mut() {
                    starts.push(Instant::now());
                }
                let rows = step.count(program.rows(op));
                let step = of_outputs.as_ref().filter(|_| program.attends_on_outputs(op)).unwrap_or(step);
                let cx = Context { s: *s, team, step, weights, buffers: &buffers, rows };
                let out = buffers.whole(op.out).0;
                let gives_logits = op.out == program.output;
                if let Some(rewinder) = &mut self.rewinder {
                    rewinder.keep(step, op.out, |view, row| cx.input(view).row(row));
                }
                match &op.kind {
                    _ if cx.rows == 0 => {}
                    OpKind::Embed(op) => matmul::embed(cx, op, out),
                    // It is in its place already.
                    OpKind::Input(_) => {}
                    OpKind::SelfAttend(_) => unreachable!("it is lowered before loading"),
                    OpKind::Norm(op) => norm::run(cx, op, out),
                    OpKind::Matmul(op) => matmul::run(cx, op, gives_logits, batch, out),
                    OpKind::HeadMatmul(op) => experts::by_head(cx, op, &mut self.choices, batch, out),
                    OpKind::RopeStore(op) => rope_store::run(cx, op, pools.layer(op.layer), &mut self.angles, out),
                    OpKind::Attend(op) => attend::run(cx, op, pools, &mut self.attention, out),
                    OpKind::Conv(_) | OpKind::Scan(_) | OpKind::Ngrams(_) | OpKind::Compress(_) => {
                        recur(cx, &op.kind, &self.conv_weights, pools, out);
                    }
                    OpKind::Streams(op) => streams::run(cx, op, out),
                    OpKind::StoreBlocks(op) => store_blocks::run(cx, op, pools.layer(op.layer), out),
                    OpKind::SelectBlocks(op) => {
                        select_blocks::run(cx, op, pools.layer(op.layer), &mut self.block_scores, out);
                    }
                    OpKind::Route(op) => experts::route(cx, op, out),
                    OpKind::Experts(op) => experts::run(cx, op, &mut self.choices, batch, out),
                    OpKind::GatherRows(x) => {
                        // Whatever is rotated from here on has the output rows' angles.
                        self.angles.expire();
                        elementwise::gather_rows(cx, *x, out);
                    }
                    OpKind::Elementwise(op) => elementwise::run(cx, op, out),
                }
                if program.gives_way && team.has_had_its_share() {
                    return None;
                }
            }
            let cx = Context { s: *s, team, step, weights, buffers: &buffers, rows: step.outputs.len() };
            Some(summary::run(cx, View { buffer: program.output, offset: 0, width: program.output_width() }))
        };
        let summaries = loop {
            if let Some(summaries) = self.threads.enter(&mut take_turn) {
                break summaries;
            }
        };
        let mut hidden: Vec<Arc<dyn RowBlock>> = Vec::new();
        for HiddenRows { name, rows } in &step.hidden {
            let buffer = program.hidden_output(name)?;
            hidden.push(Arc::new(arena[row_at(buffer, rows.start)..row_at(buffer, rows.end)].to_vec()));
        }
        if program.gives_way && step.outputs.is_empty() {
            // Such steps are rare and large, so their memory goes back to the system.
            self.arena = memory::reserve(self.arena.len(), "activations")?;
        }
        self.tickets.end(summaries, hidden)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>> {
        let arena: &mut [f32] = bytemuck::cast_slice_mut(&mut self.arena);
        Ok(self.tickets.redeem(ticket, &mut arena[self.logits.clone()]))
    }

    fn rewind(&mut self, lengths: &[(usize, usize)]) -> Result<bool> {
        let Self { s, weights, pools, conv_weights, rewinder: Some(rewinder), .. } = self else { return Ok(false) };
        let Some(step) = &rewinder.step(lengths) else { return Ok(false) };
        let program = &rewinder.recurrences.program;
        let arena = Shared::new(bytemuck::cast_slice_mut(&mut rewinder.arena));
        let buffers = Buffers { program, plan: &rewinder.plan, step, arena };
        self.threads.enter(|team| {
            let cx = Context { s: *s, team, step, weights, buffers: &buffers, rows: step.tokens.len() };
            for op in &program.ops {
                recur(cx, &op.kind, conv_weights, pools, buffers.whole(op.out).0);
            }
        });
        Ok(true)
    }

    fn run_experts(&mut self, index: usize, x: &[f32], route: &[f32], out: &mut Vec<f32>) -> Result<()> {
        let Self { s, program, plan, weights, choices, batch, .. } = self;
        let mut all = program.ops.iter().filter_map(|op| match &op.kind {
            OpKind::Experts(experts) => Some((experts, op.out)),
            _ => None,
        });
        let (op, result) = all.nth(index).expect("the program has so many experts ops");
        let rows = route.len() / op.route.width;
        let arena: &mut [f32] = bytemuck::cast_slice_mut(&mut self.arena);
        for (view, values) in [(op.x, x), (op.route, route)] {
            let to = arena[plan.offset(view.buffer) + view.offset..].chunks_mut(program.buffer(view.buffer).width);
            for (to, row) in to.zip(values.chunks_exact(view.width)) {
                to[..view.width].copy_from_slice(row);
            }
        }
        let step = &Step { tokens: vec![crate::Token(0); rows], outputs: vec![0; rows], ..Step::default() };
        let buffers = Buffers { program, plan, step, arena: Shared::new(arena) };
        self.threads.enter(|team| {
            let cx = Context { s: *s, team, step, weights, buffers: &buffers, rows };
            experts::run(cx, op, choices, batch, buffers.whole(result).0);
        });
        arena[plan.offset(result)..][..rows * op.down.weight.rows].clone_into(out);
        Ok(())
    }

    fn profile(&mut self, step: &Step, cuts: &[usize]) -> Result<Vec<Duration>> {
        self.starts = Some(Vec::with_capacity(self.program.ops.len() + 1));
        self.run(step)?;
        let mut starts = self.starts.take().unwrap_or_default();
        starts.push(Instant::now());
        Ok(cuts.windows(2).map(|cut| starts[cut[1]] - starts[cut[0]]).collect())
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.pools.copy(group, from, to);
        Ok(())
    }

    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        self.pools.read(group, pages, out);
        Ok(())
    }

    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        self.pools.write(group, pages, data);
        Ok(())
    }
}

/// The activations of a step.
pub struct Buffers<'a> {
    program: &'a Program,
    plan: &'a Plan,
    step: &'a Step,
    arena: Shared<'a, f32>,
}

impl<'a> Buffers<'a> {
    /// With its number of floats.
    fn whole(&self, id: BufferId) -> (Output<'a>, usize) {
        let buffer = self.program.buffer(id);
        let start = self.plan.offset(id);
        let len = self.step.count(buffer.rows) * buffer.width;
        (Output { values: self.arena.slice(start..start + len), width: buffer.width }, len)
    }

    /// One of the current op's inputs.
    pub fn input(&self, view: View) -> Input<'_> {
        let (buffer, len) = self.whole(view.buffer);
        // SAFETY: an op writes only its output, which the plan keeps apart from its inputs.
        let values = unsafe { buffer.values.read(view.offset, len - view.offset) };
        Input { values, stride: buffer.width, width: view.width }
    }
}

/// What an op needs to run. It stays on the leading thread.
#[derive(Clone, Copy)]
pub struct Context<'a, S> {
    pub s: S,
    pub step: &'a Step,
    pub weights: &'a Weights,
    pub buffers: &'a Buffers<'a>,
    /// The rows of the op's output.
    pub rows: usize,
    team: &'a Team<'a>,
}

impl<'a, S: Simd> Context<'a, S> {
    pub fn input(self, view: View) -> Input<'a> {
        self.buffers.input(view)
    }

    pub fn with_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    /// Runs tasks on all threads, with the instruction set enabled.
    pub fn each(self, tasks: usize, task: impl Fn(usize, &mut Scratch) + Sync) {
        self.each_light(tasks, LIGHT_FLOATS, task);
    }

    /// Like `each`, for tasks that each make a light pass over so many floats.
    pub fn each_light(self, tasks: usize, floats: usize, task: impl Fn(usize, &mut Scratch) + Sync) {
        let s = self.s;
        let task = |index, scratch: &mut Scratch| {
            s.enable(
                #[inline(always)]
                || task(index, scratch),
            )
        };
        if tasks * floats < LIGHT_FLOATS { self.team.run_alone(tasks, &task) } else { self.team.run(tasks, &task) }
    }

    /// Runs a light task on each row of `out`.
    pub fn each_row(self, out: Output, task: impl Fn(usize, &mut [f32], &mut Scratch) + Sync) {
        self.each_light(
            self.rows,
            out.width,
            #[inline(always)]
            // SAFETY: each row is in one task.
            |row, scratch| task(row, unsafe { out.part(row, 0, out.width) }, scratch),
        );
    }
}
