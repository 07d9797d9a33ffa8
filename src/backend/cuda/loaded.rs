//! A program on the device. A decode step is one upload, one graph replay and one wait.

use std::sync::Arc;
use std::time::Duration;

use super::attend;
use super::driver::{Event, Memory, Pinned, Stream};
use super::fusion::Fusions;
use super::graphs::{self, Graphs};
use super::in_parts::InParts;
use super::kept::KeptRows;
use super::lower::{Layout, Lowering};
use super::pools::Pools;
use super::resources::{Queue, Resources, Scratch};
use super::tuning::LaunchShapes;
use crate::backend::expert_cache::ExpertCache;
use crate::backend::readback::{self, Download, Readback, SUMMARY_WORDS, Source};
use crate::backend::results::InFlight;
use crate::backend::rewind::{self, Tentative};
use crate::backend::step_layout::{self, FEW_ROWS, StepShape, StepValidator};
use crate::backend::tuning::Tuning;
use crate::backend::{Backend, Limits, Results, Ticket, shortlist};
use crate::error::{Result, ensure};
use crate::program::{HiddenRows, PageId, Plan, Program, RowBlock, Step};

pub struct Loaded {
    /// Present if some experts are in a cache. Its transfers end before the slots are freed.
    in_parts: Option<InParts>,
    resources: Resources,
    layout: Layout,
    graphs: Graphs,
    validator: StepValidator,
    words: Vec<u32>,
    /// One for each turn that has been taken.
    transfers: Vec<Transfers>,
    /// Picked runs and whole rows in their places.
    sparse: Vec<f32>,
    in_flight: InFlight<Submitted>,
    tentative: Tentative,
}

/// The host memory that one step in flight is read from and written to.
struct Transfers {
    words: Pinned,
    result: Pinned,
}

impl Transfers {
    fn new(stream: &Stream, program: &Program, limits: &Limits) -> Result<Self> {
        let words = step_layout::max_words(limits) + step_layout::max_output_words(program, limits);
        let words = Pinned::new(&stream.context, words)?;
        let result = Pinned::new(&stream.context, readback::capacity(limits.max_outputs, program.output_width()))?;
        Ok(Self { words, result })
    }
}

struct Submitted {
    shape: StepShape,
    whole_rows: Vec<usize>,
    hidden: Vec<Arc<dyn RowBlock>>,
    /// Marked only once another step follows it on the stream.
    end: Option<Event>,
}

impl Loaded {
    pub fn new(queue: &Arc<Queue>, program: &Program, limits: &Limits, tuning: LaunchShapes) -> Result<Self> {
        let _turn = queue.take_turn()?;
        let context = &queue.stream.context;
        let mut resources = Resources::new(queue.clone());
        let fusions = Fusions::of(program);
        let plan = Plan::with_fusions(program, limits.max_rows, limits.max_outputs, fusions.latest());
        let kept = match rewind::plan(program, limits, fusions.latest()) {
            Some(plan) => Some((Memory::new(context, 4 * plan.floats)?, plan)),
            None => None,
        };
        let outputs_at = step_layout::max_words(limits);
        let words = outputs_at + step_layout::max_output_words(program, limits);
        let layout = Layout {
            program: program.clone(),
            limits: limits.clone(),
            pools: Pools::new(&queue.stream, &program.cache, limits)?,
            arena: resources.scratch(Scratch::Arena, 4 * plan.floats)?,
            plan,
            kept,
            is_kept: false,
            words: Memory::new(context, 4 * (words + SUMMARY_WORDS * limits.max_outputs))?,
            outputs_at,
            summaries_at: words,
            fusions,
            tuning,
        };
        // Between them, these two shapes ask for every module and all the memory that any step needs.
        let one = Readback { outputs: 1, all_logits: true, ..Readback::default() };
        let runs = shortlist::most_runs(program.output_width());
        let many = Readback { outputs: 2 * FEW_ROWS, all_logits: false, runs, summaries: true, draws: true };
        let mut shapes = [StepShape::short(program, 1, 1, one), StepShape::short(program, 2, FEW_ROWS, many)];
        shapes[1].has_media = true;
        for shape in shapes {
            Lowering::run(&layout, &mut resources, shape)?;
        }
        queue.stream.wait()?;
        Ok(Self {
            in_parts: None,
            resources,
            layout,
            graphs: Graphs::default(),
            validator: StepValidator::new(program, limits),
            words: Vec::with_capacity(words),
            transfers: vec![Transfers::new(&queue.stream, program, limits)?],
            sparse: Vec::new(),
            in_flight: InFlight::default(),
            tentative: Tentative::default(),
        })
    }

    /// For the cache whose program it was loaded with.
    pub fn with_cache(mut self, cache: ExpertCache) -> Result<Self> {
        self.resources.queue.clone().with(|_| {
            self.in_parts = Some(InParts::new(cache, &self.layout, &mut self.resources)?);
            Ok(())
        })?;
        Ok(self)
    }

    /// Sends what a step's kernels read.
    fn upload(&mut self, step: &Step, turn: usize) -> Result<StepShape> {
        let mut shape = StepShape::of(step, &self.layout.program);
        self.layout.is_kept = shape.is_kept;
        self.tentative = Tentative::of(step, &self.layout.program);
        let layout = &self.layout;
        let Layout { program, limits, .. } = layout;
        let queue = &self.resources.queue;
        if turn == self.transfers.len() {
            self.transfers.push(Transfers::new(&queue.stream, program, limits)?);
        }
        if limits.poison {
            self.resources.poison_scratch()?;
        }
        for input in &step.inputs {
            let to = layout.row(program.input(input.name)?, input.first_row);
            match KeptRows::on(queue, &*input.rows) {
                Some((kept, first)) => {
                    queue.stream.copy(to, kept.memory.address + 4 * first as u64, 4 * input.rows.floats())?
                }
                None => {
                    let values = input.rows.to_host()?;
                    // Reading another card's rows makes its context current.
                    queue.stream.context.bind()?;
                    queue.stream.upload(to, bytemuck::cast_slice(&values))?;
                }
            }
        }
        if attend::ignores_depth(&shape, &program.cache) {
            shape.forget_depth();
        }
        shape.encode(step, &program.cache.groups, &mut self.words);
        let pinned = &mut self.transfers[turn].words;
        pinned.words()[..self.words.len()].copy_from_slice(&self.words);
        let mut length = self.words.len();
        if program.has_attention_on_outputs() {
            shape.of_outputs().encode(&step.of_outputs(), &program.cache.groups, &mut self.words);
            length = layout.outputs_at + self.words.len();
            pinned.words()[layout.outputs_at..length].copy_from_slice(&self.words);
        }
        // SAFETY: only a later step with this turn writes these words, after this one is waited for. `drop` waits too.
        unsafe { queue.stream.upload_later(layout.word(0), pinned, length) }?;
        for chained in &step.chained {
            let best = layout.word(layout.summaries_at + SUMMARY_WORDS * chained.output);
            queue.stream.copy(layout.word(shape.tokens_at() + chained.row), best, 4)?;
        }
        Ok(shape)
    }

    fn download(&self, download: Download, picked: u64, turn: usize) -> Result<()> {
        let Download { source, from, to, words } = download;
        let first = match source {
            Source::Logits => self.layout.row(self.layout.program.output, 0),
            Source::Picked => picked,
            Source::Summaries => self.layout.word(self.layout.summaries_at),
        };
        let stream = &self.resources.queue.stream;
        // SAFETY: the buffer lives as long as the graphs, `drop` waits, and `wait` reads it after the step is done.
        unsafe { stream.download_later(&self.transfers[turn].result, to..to + words, first + 4 * from as u64) }
    }

    /// Lowers a step, and gives back what puts its launches and its usual downloads on the stream.
    fn work(&mut self, (shape, turn): graphs::Key) -> Result<impl FnOnce() -> Result<()>> {
        self.layout.is_kept = shape.is_kept;
        let lowered = Lowering::run(&self.layout, &mut self.resources, shape)?;
        let this = &*self;
        Ok(move || {
            this.resources.queue.stream.launch_all(&lowered.launches)?;
            let mut downloads = shape.readback.downloads(this.layout.program.output_width());
            downloads.try_for_each(|download| this.download(download, lowered.picked, turn))
        })
    }

    fn capture(&mut self, key: graphs::Key) -> Result<()> {
        if self.graphs.get(key).is_none() {
            let queue = self.resources.queue.clone();
            let graph = queue.stream.capture(self.work(key)?)?;
            self.graphs.insert(key, graph);
        }
        Ok(())
    }

    /// The host's work for the next step and for this one's logits, done while the device is busy. Each sequence that
    /// gets logits now is likely to decode next.
    fn prepare(&mut self, readback: Readback, turn: usize) -> Result<()> {
        let Layout { program, limits, .. } = &self.layout;
        if !readback.all_logits {
            readback.clear(&mut self.sparse, program.output_width());
        }
        let next = StepShape::short(program, readback.outputs, 1, readback);
        let likely = (1..=limits.max_spans).contains(&readback.outputs) && attend::ignores_depth(&next, &program.cache);
        if likely && self.in_parts.is_none() { self.capture((next, turn)) } else { Ok(()) }
    }
}

impl Backend for Loaded {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let turn = self.in_flight.next_turn()?;
        self.validator.check(step, &self.layout.program)?;
        let queue = self.resources.queue.clone();
        let mut kept = Vec::new();
        for HiddenRows { name, rows } in &step.hidden {
            let buffer = self.layout.program.hidden_output(name)?;
            let floats = rows.len() * self.layout.program.buffer(buffer).width;
            kept.push((KeptRows::new(&queue, floats)?, buffer, rows.start));
        }

        let _turn = queue.take_turn()?;
        for earlier in self.in_flight.iter_mut().filter(|earlier| earlier.end.is_none()) {
            earlier.end = Some(queue.stream.mark()?);
        }
        let shape = self.upload(step, turn)?;
        if let Some(in_parts) = &mut self.in_parts {
            let picked = in_parts.run(&self.layout, &mut self.resources, step, shape)?;
            for download in shape.readback.downloads(self.layout.program.output_width()) {
                self.download(download, picked, turn)?;
            }
        } else if shape.wide.count > 0 {
            // Prefill shapes seldom recur, and their kernels are long enough to hide the launches.
            self.work((shape, turn))?()?;
        } else {
            self.capture((shape, turn))?;
            queue.stream.replay(self.graphs.get((shape, turn)).expect("the shape was just captured"))?;
        }
        let width = self.layout.program.output_width();
        let whole_rows = shape.readback.whole_rows(step, width);
        for download in shape.readback.row_downloads(&whole_rows, width) {
            self.download(download, 0, turn)?;
        }
        for (rows, buffer, first) in &kept {
            queue.stream.copy(rows.memory.address, self.layout.row(*buffer, *first), rows.memory.bytes)?;
        }
        let hidden = kept.into_iter().map(|(rows, ..)| Arc::new(rows) as Arc<dyn RowBlock>).collect();
        Ok(self.in_flight.insert(turn, Submitted { shape, whole_rows, hidden, end: None }))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>> {
        let Submitted { shape, whole_rows, hidden, end } = self.in_flight.remove(&ticket);
        let readback = shape.readback;
        self.resources.queue.clone().with(|stream| {
            let prepared = self.prepare(readback, ticket.turn);
            prepared.and(end.map_or_else(|| stream.wait(), |end| end.wait()))
        })?;
        let width = self.layout.program.output_width();
        let words = self.transfers[ticket.turn].result.words();
        let summaries = readback.summaries_in(words, width);
        if readback.all_logits {
            let logits = bytemuck::cast_slice_mut(&mut words[..readback.outputs * width]);
            return Ok(Results { logits, summaries, hidden });
        }
        readback.spread(words, &whole_rows, &mut self.sparse, width);
        Ok(Results { logits: &mut self.sparse, summaries, hidden })
    }

    fn overlaps_steps(&self) -> bool {
        self.in_parts.is_none()
    }

    fn rewind(&mut self, lengths: &[(usize, usize)]) -> Result<bool> {
        let Some(rerun) = std::mem::take(&mut self.tentative).rerun(lengths, &self.layout.program) else {
            return Ok(false);
        };
        let queue = self.resources.queue.clone();
        let _turn = queue.take_turn()?;
        queue.stream.upload(self.layout.word(0), bytemuck::cast_slice(&rerun.words))?;
        self.layout.is_kept = true;
        let lowered = Lowering::run_recurrences(&self.layout, &mut self.resources, rerun.shape)?;
        queue.stream.launch_all(&lowered.launches)?;
        Ok(true)
    }

    fn profile(&mut self, step: &Step, cuts: &[usize]) -> Result<Vec<Duration>> {
        ensure!(self.in_parts.is_none(), "ops cannot be timed while experts are in RAM");
        let queue = self.resources.queue.clone();
        let _turn = queue.take_turn()?;
        self.validator.check(step, &self.layout.program)?;
        let shape = self.upload(step, self.in_flight.next_turn()?)?;
        let lowered = Lowering::run(&self.layout, &mut self.resources, shape)?;
        queue.stream.time(&lowered.launches, &cuts.iter().map(|&op| lowered.starts[op]).collect::<Vec<_>>())
    }

    fn retune(&mut self, tuning: &Tuning) -> Result<bool> {
        self.layout.tuning = LaunchShapes::new(tuning)?;
        self.graphs = Graphs::default();
        if let Some(in_parts) = &mut self.in_parts {
            in_parts.forget_launches();
        }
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
