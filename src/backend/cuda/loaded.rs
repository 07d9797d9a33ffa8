//! A program on the device. A decode step is one upload, one graph replay and one wait.

use std::sync::Arc;
use std::time::Duration;

use super::attend;
use super::driver::{Memory, Pinned, Stream};
use super::graphs::Graphs;
use super::lower::{Layout, Lowering};
use super::pools::Pools;
use super::resources::{Queue, Resources, Scratch};
use super::step::{self, Shape};
use super::tuning::LaunchShapes;
use crate::backend::tuning::Tuning;
use crate::backend::{Backend, Limits, Ticket, shortlist};
use crate::error::{Result, ensure};
use crate::program::{OpKind, PageId, Plan, Program, Step};

pub struct Loaded {
    resources: Resources,
    layout: Layout,
    graphs: Graphs,
    /// The least number of rows that any embedding has.
    tokens: usize,
    words: Vec<u32>,
    pinned_words: Pinned,
    /// What a step sends back: its logits, or the runs that were picked of them.
    result: Pinned,
    /// Picked runs in their places.
    sparse: Vec<f32>,
    /// The step in flight.
    pending: Shape,
}

impl Loaded {
    pub fn new(queue: &Arc<Queue>, program: &Program, limits: &Limits, tuning: LaunchShapes) -> Result<Self> {
        let (_turn, context) = (queue.take_turn()?, &queue.stream.context);
        let mut resources = Resources::new(queue.clone());
        let (plan, words) = (Plan::new(program, limits.max_rows, limits.max_outputs), step::max_words(limits));
        let input = program.ops.iter().find(|op| matches!(op.kind, OpKind::Input(_)));
        let input_address = resources.scratch(Scratch::Input, 4 * limits.max_rows * program.input_width())?;
        let layout = Layout {
            program: program.clone(),
            limits: limits.clone(),
            pools: Pools::new(&queue.stream, &program.cache, limits)?,
            arena: resources.scratch(Scratch::Arena, 4 * plan.floats)?,
            input: input.map(|op| (op.out, input_address)),
            plan,
            words: Memory::new(context, 4 * words)?,
            fusable: attend::fusable(program),
            tuning,
        };
        // Between them, these two shapes ask for every module and all the memory that any step needs.
        let mut shapes = [1, 2].map(|rows| Shape::short(program.cache.groups.len(), 1, rows));
        (shapes[1].outputs, shapes[1].runs) = (2, shortlist::most_runs(program.output_width()));
        shapes.into_iter().try_for_each(|shape| Lowering::run(&layout, &mut resources, shape).map(drop))?;
        queue.stream.wait()?;
        let tables = program.ops.iter().filter(|op| matches!(op.kind, OpKind::Embed(_)));
        Ok(Self {
            resources,
            layout,
            graphs: Graphs::default(),
            tokens: tables.map(|op| op.kind.weights()[0].rows).min().unwrap_or(usize::MAX),
            words: Vec::with_capacity(words),
            pinned_words: Pinned::new(context, words)?,
            result: Pinned::new(context, limits.max_outputs * program.output_width())?,
            sparse: Vec::new(),
            pending: shapes[0],
        })
    }

    /// A kernel that strays would end the context, and with it every sequence.
    fn validate(&self, step: &Step) -> Result<()> {
        let Layout { limits, pools, program, .. } = &self.layout;
        let fits = (1..=limits.max_rows).contains(&step.tokens.len())
            && step.inputs.len() == step.tokens.len() * program.input_width()
            && step.outputs.len() <= limits.max_outputs
            && step.spans.len() <= limits.max_spans
            && step.spans.iter().all(|span| span.start + span.rows.len() <= limits.max_cells);
        ensure!(fits, "a step of {} rows is outside the limits that the model was loaded with", step.tokens.len());
        for token in &step.tokens {
            ensure!((token.0 as usize) < self.tokens, "token {} is outside the vocabulary of {}", token.0, self.tokens);
        }
        for span in &step.spans {
            let tables = span.tables.iter().enumerate();
            let highest = tables.filter_map(|(group, table)| Some((group, *table.pages.iter().max()?)));
            let state = program
                .cache
                .recurrent_group()
                .zip(span.state.map(|slots| slots.to.max(slots.from.unwrap_or(slots.to))));
            highest.chain(state).try_for_each(|(group, page)| pools.address(group, page).map(drop))?;
        }
        Ok(())
    }

    /// Checks a step and sends what its kernels read.
    fn upload(&mut self, step: &Step) -> Result<Shape> {
        self.validate(step)?;
        let (Layout { program, limits, words, input, .. }, stream) = (&self.layout, &self.resources.queue.stream);
        if limits.poison {
            self.resources.poison_scratch()?;
        }
        let mut shape = Shape::of(step, program.cache.groups.len());
        shape.runs = shortlist::runs(step, program.output_width());
        if shape.only_decodes() && attend::ignores_depth(&program.cache) {
            shape.narrow.pages = 1;
        }
        shape.encode(step, &program.cache.groups, &mut self.words);
        if let Some((_, address)) = input {
            stream.upload(*address, bytemuck::cast_slice(&step.inputs))?;
        }
        self.pinned_words.words()[..self.words.len()].copy_from_slice(&self.words);
        // SAFETY: only the next step writes these words, after this one is waited for, and `drop` waits too.
        unsafe { stream.upload_later(words.address, &self.pinned_words, self.words.len()) }?;
        self.pending = shape;
        Ok(shape)
    }

    /// Lowers a step, and gives back what puts its launches and the copy of the logits on the stream.
    fn work(&mut self, shape: Shape) -> Result<impl FnOnce() -> Result<()>> {
        let lowered = Lowering::run(&self.layout, &mut self.resources, shape)?;
        let words = self.result_words(shape);
        let (stream, result) = (&self.resources.queue.stream, &self.result);
        Ok(move || {
            lowered.launches.iter().try_for_each(|launch| stream.launch(launch))?;
            // SAFETY: `result` lives as long as the graphs, `drop` waits, and `wait` reads it after the stream is done.
            unsafe { stream.download_later(result, words, lowered.result) }
        })
    }

    fn result_words(&self, shape: Shape) -> usize {
        shape.outputs * shortlist::row_words(shape.runs, self.layout.program.output_width())
    }

    fn capture(&mut self, shape: Shape) -> Result<()> {
        if self.graphs.get(shape).is_none() {
            let queue = self.resources.queue.clone();
            let graph = queue.stream.capture(self.work(shape)?)?;
            self.graphs.insert(shape, graph);
        }
        Ok(())
    }

    /// The host's work for the next step and for this one's logits, done while the device is busy. Each sequence that
    /// gets logits now is likely to decode next.
    fn prepare(&mut self) -> Result<()> {
        let (Shape { outputs, runs, .. }, Layout { program, limits, .. }) = (self.pending, &self.layout);
        if runs > 0 {
            self.sparse.clear();
            self.sparse.resize(outputs * program.output_width(), f32::NEG_INFINITY);
        }
        let mut next = Shape::short(program.cache.groups.len(), outputs, 1);
        next.runs = runs;
        let likely = (1..=limits.max_spans).contains(&outputs) && attend::ignores_depth(&program.cache);
        if likely { self.capture(next) } else { Ok(()) }
    }
}

impl Backend for Loaded {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let queue = self.resources.queue.clone();
        let _turn = queue.take_turn()?;
        let shape = self.upload(step)?;
        // Prefill shapes seldom recur, and their kernels are long enough to hide the launches.
        if shape.wide.count > 0 {
            self.work(shape)?()?;
            return Ok(Ticket);
        }
        self.capture(shape)?;
        queue.stream.replay(self.graphs.get(shape).expect("the shape was just captured"))?;
        Ok(Ticket)
    }

    fn wait(&mut self, _: Ticket) -> Result<&mut [f32]> {
        self.resources.queue.clone().with(|stream| self.prepare().and(stream.wait()))?;
        let words = self.result_words(self.pending);
        let result = &mut self.result.words()[..words];
        if self.pending.runs == 0 {
            return Ok(bytemuck::cast_slice_mut(result));
        }
        shortlist::spread(result, self.pending.runs, &mut self.sparse, self.layout.program.output_width());
        Ok(&mut self.sparse)
    }

    fn profile(&mut self, step: &Step, cuts: &[usize]) -> Result<Vec<Duration>> {
        let queue = self.resources.queue.clone();
        let _turn = queue.take_turn()?;
        let shape = self.upload(step)?;
        let lowered = Lowering::run(&self.layout, &mut self.resources, shape)?;
        queue.stream.time(&lowered.launches, &cuts.iter().map(|&op| lowered.starts[op]).collect::<Vec<_>>())
    }

    fn retune(&mut self, tuning: &Tuning) -> Result<bool> {
        self.layout.tuning = LaunchShapes::new(tuning)?;
        self.graphs = Graphs::default();
        Ok(true)
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.resources.queue.with(|stream| self.layout.pools.copy(stream, group, from, to))
    }

    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        self.resources.queue.with(|stream| self.layout.pools.read(stream, group, pages, out))
    }

    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        self.resources.queue.with(|stream| self.layout.pools.write(stream, group, pages, data))
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // Nothing may be freed under a step in flight. After a failure none is.
        let _ = self.resources.queue.with(Stream::wait);
    }
}
