//! A program on the device. A decode step is one upload, one graph replay and one wait.

use std::collections::HashMap;
use std::sync::Arc;

use super::driver::{Context, Graph, Launch, Memory, Pinned, Stream};
use super::lower::{Layout, Lowering};
use super::pools::Pools;
use super::resources::Resources;
use super::step::{self, Shape};
use crate::backend::{Backend, Limits, Ticket};
use crate::error::{Result, ensure};
use crate::program::{OpKind, PageId, Plan, Program, Step};

/// Graphs take device memory, so when there are this many they are all dropped, and made again as they are needed.
const MAX_GRAPHS: usize = 64;

pub struct Loaded {
    /// First, so that its stream is waited for before anything is freed.
    resources: Resources,
    layout: Layout,
    graphs: HashMap<Shape, Graph>,
    /// The least number of rows that an embedding has.
    tokens: usize,
    words: Vec<u32>,
    pinned_words: Pinned,
    logits: Pinned,
    /// The number of logits that the step in flight gives.
    pending: usize,
}

impl Loaded {
    pub fn new(context: &Arc<Context>, program: &Program, limits: &Limits) -> Result<Self> {
        context.bind()?;
        let stream = Stream::new(context)?;
        let (plan, words) = (Plan::new(program, limits.max_rows, limits.max_outputs), step::max_words(limits));
        let layout = Layout {
            program: program.clone(),
            limits: limits.clone(),
            pools: Pools::new(&stream, &program.cache, limits)?,
            arena: Memory::new(context, 4 * plan.floats)?,
            plan,
            words: Memory::new(context, 4 * words)?,
        };
        let tables = program.ops.iter().filter(|op| matches!(op.kind, OpKind::Embed(_)));
        let mut loaded = Self {
            resources: Resources::new(stream),
            layout,
            graphs: HashMap::new(),
            tokens: tables.map(|op| op.kind.weights()[0].rows).min().unwrap_or(0),
            words: Vec::with_capacity(words),
            pinned_words: Pinned::new(context, words)?,
            logits: Pinned::new(context, limits.max_outputs * program.output_width())?,
            pending: 0,
        };
        loaded.lower(Shape::first_token(program.cache.groups.len()))?;
        loaded.resources.stream.wait()?;
        Ok(loaded)
    }

    fn lower(&mut self, shape: Shape) -> Result<Vec<Launch>> {
        Lowering::run(&self.layout, &mut self.resources, shape)
    }

    /// The stream, ready for use on this thread.
    fn stream(&self) -> Result<&Stream> {
        self.resources.stream.context.bind()?;
        Ok(&self.resources.stream)
    }

    /// A kernel that strays would end the context, and with it every sequence.
    fn validate(&self, step: &Step) -> Result<()> {
        let Layout { limits, pools, program, .. } = &self.layout;
        let fits = (1..=limits.max_rows).contains(&step.tokens.len())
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

    /// Lowers a step's launches, and gives back what puts them and the copy of the logits on the stream.
    fn work(&mut self, shape: Shape) -> Result<(&Stream, impl FnOnce() -> Result<()>)> {
        let launches = self.lower(shape)?;
        let (stream, logits) = (&self.resources.stream, &mut self.logits.words()[..self.pending]);
        let from = self.layout.buffer(self.layout.program.output).data;
        Ok((stream, move || {
            launches.iter().try_for_each(|launch| stream.launch(launch))?;
            stream.download(bytemuck::cast_slice_mut(logits), from)
        }))
    }
}

impl Backend for Loaded {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.stream()?;
        self.validate(step)?;
        let Layout { program, limits, arena, words, .. } = &self.layout;
        let shape = Shape::of(step, program.cache.groups.len());
        shape.encode(step, &program.cache.groups, &mut self.words);
        let pinned = &mut self.pinned_words.words()[..self.words.len()];
        pinned.copy_from_slice(&self.words);
        self.resources.stream.upload(words.address, bytemuck::cast_slice(pinned))?;
        self.pending = shape.outputs * program.output_width();
        if limits.poison {
            self.resources.stream.fill(arena, 0xFF)?;
            self.resources.poison_scratch()?;
        }

        // Prefill shapes seldom recur, and their kernels are long enough to hide the launches.
        if shape.wide.count > 0 {
            self.work(shape)?.1()?;
            return Ok(Ticket);
        }
        if !self.graphs.contains_key(&shape) {
            if self.graphs.len() == MAX_GRAPHS {
                self.graphs.clear();
            }
            let graph = self.work(shape).and_then(|(stream, work)| stream.capture(work))?;
            self.graphs.insert(shape, graph);
        }
        self.resources.stream.replay(&self.graphs[&shape])?;
        Ok(Ticket)
    }

    fn wait(&mut self, _: Ticket) -> Result<&mut [f32]> {
        self.stream()?.wait()?;
        Ok(bytemuck::cast_slice_mut(&mut self.logits.words()[..self.pending]))
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.layout.pools.copy(self.stream()?, group, from, to)
    }

    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        self.layout.pools.read(self.stream()?, group, pages, out)
    }

    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        self.layout.pools.write(self.stream()?, group, pages, data)
    }
}
