//! A program on the device. A decode step is one upload, one graph replay and one wait.

use std::collections::HashMap;
use std::sync::Arc;

use super::driver::{Graph, Memory, Pinned, Stream};
use super::lower::{Layout, Lowering};
use super::pools::Pools;
use super::resources::{Queue, Resources, Scratch};
use super::step::{self, Shape};
use crate::backend::{Backend, Limits, Ticket};
use crate::error::{Result, ensure};
use crate::program::{OpKind, PageId, Plan, Program, Step};

/// Graphs take device memory, so when there are this many they are all dropped, and made again as they are needed.
const MAX_GRAPHS: usize = 64;

pub struct Loaded {
    resources: Resources,
    layout: Layout,
    graphs: HashMap<Shape, Graph>,
    /// The least number of rows that any embedding has.
    tokens: usize,
    words: Vec<u32>,
    pinned_words: Pinned,
    logits: Pinned,
    /// The number of logits that the step in flight gives.
    pending: usize,
}

impl Loaded {
    pub fn new(queue: &Arc<Queue>, program: &Program, limits: &Limits) -> Result<Self> {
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
        };
        Lowering::run(&layout, &mut resources, Shape::first_token(program.cache.groups.len()))?;
        queue.stream.wait()?;
        let tables = program.ops.iter().filter(|op| matches!(op.kind, OpKind::Embed(_)));
        Ok(Self {
            resources,
            layout,
            graphs: HashMap::new(),
            tokens: tables.map(|op| op.kind.weights()[0].rows).min().unwrap_or(usize::MAX),
            words: Vec::with_capacity(words),
            pinned_words: Pinned::new(context, words)?,
            logits: Pinned::new(context, limits.max_outputs * program.output_width())?,
            pending: 0,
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
        let shape = Shape::of(step, program.cache.groups.len());
        shape.encode(step, &program.cache.groups, &mut self.words);
        let pinned = &mut self.pinned_words.words()[..self.words.len()];
        pinned.copy_from_slice(&self.words);
        stream.upload(words.address, bytemuck::cast_slice(pinned))?;
        if let Some((_, address)) = input {
            stream.upload(*address, bytemuck::cast_slice(&step.inputs))?;
        }
        self.pending = shape.outputs * program.output_width();
        Ok(shape)
    }

    /// Lowers a step, and gives back what puts its launches and the copy of the logits on the stream.
    fn work(&mut self, shape: Shape) -> Result<impl FnOnce() -> Result<()>> {
        let launches = Lowering::run(&self.layout, &mut self.resources, shape)?;
        let (stream, logits) = (&self.resources.queue.stream, &mut self.logits.words()[..self.pending]);
        let from = self.layout.buffer(self.layout.program.output).data;
        Ok(move || {
            launches.iter().try_for_each(|launch| stream.launch(launch))?;
            stream.download(bytemuck::cast_slice_mut(logits), from)
        })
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
        if !self.graphs.contains_key(&shape) {
            if self.graphs.len() == MAX_GRAPHS {
                self.graphs.clear();
            }
            let graph = queue.stream.capture(self.work(shape)?)?;
            self.graphs.insert(shape, graph);
        }
        queue.stream.replay(&self.graphs[&shape])?;
        Ok(Ticket)
    }

    fn wait(&mut self, _: Ticket) -> Result<&mut [f32]> {
        self.resources.queue.with(Stream::wait)?;
        Ok(bytemuck::cast_slice_mut(&mut self.logits.words()[..self.pending]))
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
