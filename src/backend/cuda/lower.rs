//! Turns a program into the launches for one shape of step. The simple ops are here; the others have a file each.

use super::driver::{Card, Launch, Memory, Module, module};
use super::fusion::Fusions;
use super::params::{self, Ahead, Matrix, arguments};
use super::pools::Pools;
use super::resources::{Resources, Scratch};
use super::tuning::{Knob, LaunchShapes};
use crate::backend::readback::Readback;
use crate::backend::step_layout::StepShape;
use crate::backend::{Limits, shortlist};
use crate::error::Result;
use crate::program::*;

pub const ROWS: Module = module!("rows");

/// Where a program's activations, cache and step lie on the device.
pub struct Layout {
    pub program: Program,
    pub limits: Limits,
    pub pools: Pools,
    pub plan: Plan,
    pub arena: u64,
    /// The plan of [`crate::backend::rewind`], with an arena that no other program writes to, and whether the step at
    /// hand runs on it.
    pub kept: Option<(Memory, Plan)>,
    pub is_kept: bool,
    /// The step's words, from `outputs_at` those of [`Step::of_outputs`], and from `summaries_at` its summaries, which
    /// the next step may read.
    pub words: Memory,
    pub outputs_at: usize,
    pub summaries_at: usize,
    pub fusions: Fusions,
    pub tuning: LaunchShapes,
}

impl Layout {
    pub fn buffer(&self, id: BufferId) -> params::View {
        params::View::dense(self.row(id, 0), self.program.buffer(id).width)
    }

    /// The address of one of a buffer's rows.
    pub fn row(&self, id: BufferId, row: usize) -> u64 {
        let (plan, arena) = match &self.kept {
            Some((memory, plan)) if self.is_kept => (plan, memory.address),
            _ => (&self.plan, self.arena),
        };
        arena + 4 * (plan.offset(id) + row * self.program.buffer(id).width) as u64
    }

    pub fn view(&self, view: impl Into<Option<View>>) -> params::View {
        let place =
            |view: View| params::View { width: view.width as u32, ..self.buffer(view.buffer).skip(view.offset) };
        view.into().map(place).unwrap_or_default()
    }

    /// The address of one of the step's words.
    pub fn word(&self, index: usize) -> u64 {
        self.words.address + 4 * index as u64
    }
}

/// What a step of one shape launches.
#[derive(Default)]
pub struct Lowered {
    pub launches: Vec<Launch>,
    /// For each op, and for the end of the last, the number of launches before it.
    pub starts: Vec<usize>,
    /// Where the runs that were picked of the logits are left.
    pub picked: u64,
    /// Launches since the last matrix whose final argument is an [`Ahead`].
    looking_ahead: Vec<usize>,
}

/// One op's share of a step.
pub struct Lowering<'a> {
    pub layout: &'a Layout,
    pub resources: &'a mut Resources,
    /// The step as the op sees it, and where its words start.
    pub shape: StepShape,
    first_word: usize,
    /// The rows that the op has in this step, and the most that it can have in any.
    pub rows: usize,
    pub max_rows: usize,
    pub out: params::View,
    /// The op's place in the program.
    pub index: usize,
    lowered: &'a mut Lowered,
}

/// Whole warps for `items`, up to `most` threads.
pub fn threads_for(items: usize, most: usize) -> usize {
    items.next_multiple_of(32).min(most)
}

impl<'a> Lowering<'a> {
    pub fn run(layout: &Layout, resources: &mut Resources, shape: StepShape) -> Result<Lowered> {
        Self::run_chosen(layout, resources, shape, |index, _| index < shape.ops)
    }

    /// The recurrences alone.
    pub fn run_recurrences(layout: &Layout, resources: &mut Resources, shape: StepShape) -> Result<Lowered> {
        // With no ops to follow, a scan is left to none.
        let mut shape = shape;
        shape.ops = 0;
        Self::run_chosen(layout, resources, shape, |_, op| op.kind.is_recurrence())
    }

    fn run_chosen(
        layout: &Layout,
        resources: &mut Resources,
        shape: StepShape,
        is_chosen: impl Fn(usize, &Op) -> bool,
    ) -> Result<Lowered> {
        let program = &layout.program;
        let mut lowered = Lowered::default();
        let rows = 0;
        let max_rows = 0;
        let out = params::View::default();
        let mut this =
            Lowering { layout, resources, shape, first_word: 0, rows, max_rows, out, index: 0, lowered: &mut lowered };
        for (index, op) in program.ops.iter().enumerate() {
            let kind = program.rows(op);
            this.max_rows = if kind == Rows::All { layout.limits.max_rows } else { layout.limits.max_outputs };
            (this.rows, this.out, this.index) = (shape.count(kind), layout.buffer(op.out), index);
            this.lowered.starts.push(this.lowered.launches.len());
            if program.attends_on_outputs(op) {
                this.shape = shape.of_outputs();
                this.first_word = layout.outputs_at;
            }
            if this.rows > 0 && is_chosen(index, op) && !this.is_put_off(index) {
                this.op(&op.kind)?;
            }
            this.shape = shape;
            this.first_word = 0;
        }
        // A profile counts the picking of logits with the last op.
        this.lowered.picked = this.shortlist(layout.buffer(program.output))?;
        this.draw(layout.buffer(program.output))?;
        this.lowered.starts.push(this.lowered.launches.len());
        Ok(lowered)
    }

    fn draw(&mut self, logits: params::View) -> Result<()> {
        const MODULE: Module = module!("draw");
        let Readback { outputs, runs, draws, .. } = self.shape.readback;
        if !draws {
            return Ok(());
        }
        let places = [0, self.shape.scored_at(), self.layout.summaries_at];
        let [words, sampling_at, summaries] = places.map(|at| self.layout.word(at));
        let arguments = arguments![logits, self.lowered.picked, runs as u32, words, sampling_at, summaries];
        self.launch((MODULE, "draw"), [outputs, 1, 1], 256, 0, arguments)
    }

    fn shortlist(&mut self, logits: params::View) -> Result<u64> {
        const MODULE: Module = module!("shortlist");
        let width = logits.width as usize;
        let outputs = self.layout.limits.max_outputs;
        let Readback { outputs: rows, runs: kept, summaries, draws, .. } = self.shape.readback;
        if summaries && !draws {
            let [scored, to] = [self.shape.scored_at(), self.layout.summaries_at].map(|at| self.layout.word(at));
            let threads = threads_for(width.div_ceil(4), 1024);
            self.launch((MODULE, "summarise"), [rows, 1, 1], threads, 0, arguments![logits, scored, to])?;
        }
        if kept == 0 {
            return Ok(0);
        }
        let runs = width.div_ceil(shortlist::RUN);
        let maxima = params::View::dense(self.resources.scratch(Scratch::Maxima, 4 * outputs * runs)?, runs);
        let picked = self
            .resources
            .scratch(Scratch::Picked, 4 * outputs * shortlist::most_runs(width) * shortlist::RUN_WORDS)?;
        let grid = [runs.div_ceil(8), rows, 1];
        self.launch((MODULE, "find_maxima"), grid, 256, 0, arguments![logits, maxima])?;
        self.launch((MODULE, "pick_runs"), grid, 256, 0, arguments![logits, maxima, picked, kept as u32])?;
        Ok(picked)
    }

    fn op(&mut self, op: &OpKind) -> Result<()> {
        let layout = self.layout;
        let out = self.out;
        match op {
            OpKind::Embed(op) => self.embed(op),
            // The host writes it where it is read.
            OpKind::Input(_) => Ok(()),
            OpKind::Norm(op) => self.norm(op),
            OpKind::Matmul(op) => self.matmul(op),
            OpKind::HeadMatmul(op) => self.head_matmul(op),
            OpKind::RopeStore(op) => self.rope_store(op),
            OpKind::Attend(op) => self.attend(op),
            OpKind::SelfAttend(_) => unreachable!("it is lowered before loading"),
            OpKind::Conv(op) => self.conv(op),
            OpKind::Scan(op) => self.scan_into(op, out, params::HeadNorm::default()),
            OpKind::Streams(op) => self.streams(op),
            OpKind::Ngrams(op) => self.ngrams(op),
            OpKind::Compress(op) => self.compress(op),
            OpKind::StoreBlocks(op) => self.store_blocks(op),
            OpKind::SelectBlocks(op) => self.select_blocks(op),
            OpKind::Route(op) => self.route(op),
            OpKind::Experts(op) => self.experts(op),
            &OpKind::GatherRows(x) => {
                self.fill("gather_rows", arguments![out, layout.view(x), layout.word(self.shape.outputs_at())])
            }
            &OpKind::Elementwise(Elementwise::Glu { glu, gate, up }) => {
                self.fill("gated_unit", arguments![out, layout.view(gate), layout.view(up), params::Glu::from(glu)])
            }
            &OpKind::Elementwise(Elementwise::GatedAdd { base, x, gate }) => {
                self.fill("gated_add", arguments![out, layout.view(base), layout.view(x), layout.view(gate)])
            }
            &OpKind::Elementwise(Elementwise::Concat { left, right }) => {
                self.fill("concatenate", arguments![out, layout.view(left), layout.view(right)])
            }
            &OpKind::Elementwise(Elementwise::Activate { x, activation }) => {
                self.fill("activate", arguments![out, layout.view(x), activation as u32])
            }
            &OpKind::Elementwise(Elementwise::Add { left, right }) => {
                self.fill("add_rows", arguments![out, layout.view(left), layout.view(right)])
            }
            &OpKind::Elementwise(Elementwise::Multiply { x, factors }) => {
                let run = (x.width / factors.width) as u32;
                self.fill("multiply_runs", arguments![out, layout.view(x), layout.view(factors), run])
            }
            &OpKind::Elementwise(Elementwise::Clamp { x, low, high }) => {
                self.fill("clamp_values", arguments![out, layout.view(x), low, high])
            }
            OpKind::Elementwise(Elementwise::Pick { left, right, columns }) => {
                let columns = self.resources.vector(columns)?;
                self.fill("pick_columns", arguments![out, layout.view(*left), layout.view(*right), columns])
            }
            &OpKind::Elementwise(Elementwise::SoftCap { x, cap }) => {
                self.fill("cap_softly", arguments![out, layout.view(x), cap])
            }
        }
    }

    pub fn is_put_off(&self, index: usize) -> bool {
        self.layout.fusions.is_put_off(&self.layout.program, index, &self.shape)
    }

    /// The op that would make a view, if this step has put it off.
    pub fn put_off_writer(&self, view: View) -> Option<&'a Op> {
        let index = self.layout.fusions.writer(view);
        self.is_put_off(index).then(|| &self.layout.program.ops[index])
    }

    /// What a product reads for `x`, and the norm that it applies.
    pub fn normed(&mut self, x: View, norm: Option<&Rms>) -> Result<(params::View, params::Rms)> {
        Ok(match self.put_off_writer(x).map(|op| &op.kind) {
            Some(OpKind::Norm(op)) => (self.layout.view(op.x), self.rms(Some(&op.rms))?),
            _ => (self.layout.view(x), self.rms(norm)?),
        })
    }

    /// The address of one of the words of the step that `shape` describes.
    pub fn word(&self, index: usize) -> u64 {
        self.layout.word(self.first_word + index)
    }

    pub fn card(&self) -> &Card {
        &self.resources.queue.stream.context.card
    }

    /// Adds a launch, unless its grid is empty. Even then the kernel is compiled, so that loading meets any failure.
    pub fn launch(
        &mut self,
        kernel: (Module, &'static str),
        grid: [usize; 3],
        threads: usize,
        shared: usize,
        arguments: Vec<u8>,
    ) -> Result<()> {
        let is_dependent = self.layout.tuning.is_on(Knob::DependentLaunch);
        let launch =
            self.resources.queue.stream.context.prepare(kernel, is_dependent, grid, threads, shared, arguments)?;
        self.lowered.launches.extend((!grid.contains(&0)).then_some(launch));
        Ok(())
    }

    /// Gives the last launch its final argument, which the next matrix fills in.
    pub fn look_ahead(&mut self) {
        let last = self.lowered.launches.len() - 1;
        params::push(&mut self.lowered.launches[last].arguments, Ahead::default());
        self.lowered.looking_ahead.push(last);
    }

    /// Shares the start of the matrix that is read next among the launches that look ahead. Which experts are read is
    /// not known so early.
    pub fn announce(&mut self, matrix: Option<&Matrix>) {
        let (mut first, end) = matrix.map_or((0, 0), |matrix| (matrix.slabs, matrix.headers));
        for index in self.lowered.looking_ahead.drain(..) {
            let bytes = (end - first).min((self.layout.tuning[Knob::AheadKib] as u64) << 10);
            let arguments = &mut self.lowered.launches[index].arguments;
            arguments.truncate(arguments.len() - size_of::<Ahead>());
            params::push(arguments, Ahead { first, bytes });
            first += bytes;
        }
    }

    /// Launches a kernel that has a thread for each element of the output.
    pub fn fill(&mut self, name: &'static str, arguments: Vec<u8>) -> Result<()> {
        self.fill_rows(name, self.rows, self.out.width as usize, arguments)
    }

    pub fn fill_rows(&mut self, name: &'static str, rows: usize, width: usize, arguments: Vec<u8>) -> Result<()> {
        self.launch((ROWS, name), [rows, width.div_ceil(256), 1], threads_for(width, 256), 0, arguments)
    }

    pub fn rms(&mut self, rms: Option<&Rms>) -> Result<params::Rms> {
        let weight = self.resources.vector(rms.map(|rms| &rms.weight))?;
        Ok(params::Rms { weight, eps: rms.map_or(0.0, |rms| rms.eps), unused: 0 })
    }

    fn norm(&mut self, op: &Norm) -> Result<()> {
        if let Some(Op { kind: OpKind::Scan(scan), out, .. }) = self.put_off_writer(op.x) {
            let gate = self.layout.view(op.gate.map(|gate| gate.1));
            let norm = params::HeadNorm { rms: self.rms(Some(&op.rms))?, gate, out: self.out };
            return self.scan_into(scan, self.layout.buffer(*out), norm);
        }
        let [x, gate, residual] =
            [Some(op.x), op.gate.map(|gate| gate.1), op.residual].map(|view| self.layout.view(view));
        let gate_first = u32::from(matches!(op.gate, Some((Gating::Before, _))));
        let mut arguments =
            arguments![x, self.rms(Some(&op.rms))?, gate, residual, self.out, op.group as u32, gate_first, op.scale];
        let threads = threads_for(op.group.div_ceil(4), 1024);
        let mut kernel = "norm_groups";
        if op.centred || op.bias.is_some() {
            kernel = "layer_norm_groups";
            params::push(&mut arguments, self.resources.vector(op.bias.as_ref())?);
            params::push(&mut arguments, u32::from(op.centred));
        }
        self.launch((ROWS, kernel), [self.rows, op.x.width / op.group, 1], threads, 0, arguments)
    }
}
