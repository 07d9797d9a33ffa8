//! The ops that need neither weights nor cache.

use super::dispatch::{Compiler, LANES, Params, shader};
use crate::backend::readback::Readback;
use crate::backend::shortlist::{self, RUN, RUN_WORDS};
use crate::program::{Activation, BufferId, Elementwise, Gating, Glu, Norm, Route, Router, Step, Streams, View};

/// The floats that picking runs of logits needs.
pub fn shortlist_scratch(width: usize, outputs: usize) -> usize {
    outputs * (width.div_ceil(RUN) + shortlist::most_runs(width) * RUN_WORDS)
}

impl Compiler<'_> {
    pub fn norm(&mut self, op: &Norm, out: BufferId) {
        let (when, gate) = op.gate.unzip();
        let params = self
            .params(out)
            .view("x", self.place(op.x))
            .view("gate", self.places(gate))
            .view("residual", self.places(op.residual))
            .int("gate_before", usize::from(when == Some(Gating::Before)))
            .int("group", op.group)
            .vector("weight", Some(&op.rms.weight))
            .vector("bias", op.bias.as_deref())
            .flag("CENTRED", op.centred)
            .float("eps", op.rms.eps)
            .float("scale", op.scale);
        let groups = op.x.width / op.group;
        let rows = self.program.buffer(out).rows;
        self.add(&self.bind(params), "main", &[shader!(self.gpu, "norm")], move |step| [groups, step.count(rows), 1]);
    }

    pub fn route(&mut self, op: &Route, out: BufferId) {
        let params = self.params(out).view("logits", self.place(op.logits)).int("experts", op.logits.width);
        let params = params.int("top_k", op.top_k).vector("expert_scale", op.expert_scale.as_deref());
        let (sigmoid, normalised) = match &op.router {
            Router::Softmax => (None, true),
            Router::WholeSoftmax => (None, false),
            Router::Sigmoid(router) => (Some(router), router.normalised),
            Router::RootSoftplus { .. } => (None, true),
        };
        let roots = if let Router::RootSoftplus { bias, given } = &op.router { Some((bias, *given)) } else { None };
        let params = params
            .vector("bias", sigmoid.map(|router| &*router.bias).or(roots.map(|(bias, _)| &**bias)))
            .view("given", self.places(roots.and_then(|(_, given)| given)))
            .flag("ROOTS", roots.is_some())
            .int("groups", sigmoid.map_or(1, |router| router.groups))
            .int("kept_groups", sigmoid.map_or(1, |router| router.kept_groups))
            .flag("SIGMOID", sigmoid.is_some())
            .flag("NORMALISED", normalised);
        let rows = self.program.buffer(out).rows;
        self.add(&self.bind(params), "main", &[shader!(self.gpu, "route")], move |step| [step.count(rows), 1, 1]);
    }

    pub fn streams(&mut self, op: &Streams, out: BufferId) {
        let by_value = op.width().div_ceil(LANES);
        let (entry, groups, views, count) = match *op {
            Streams::Read { x, gates, count, .. } => ("read_streams", by_value, [Some(x), None, gates, None], count),
            Streams::Write { x, y, gates, mixing } => {
                ("write_streams", by_value, [Some(x), Some(y), Some(gates), mixing], gates.width)
            }
            Streams::Balance { logits, count, .. } => ("balance", 1, [Some(logits), None, None, None], count),
            Streams::Offer { keys, queries, value } => {
                let count = keys.width / value.width;
                ("offer", count, [Some(keys), Some(value), Some(queries), None], count)
            }
        };
        let [all, _, gates, _] = views.map(|view| view.map_or(1, |view| view.width));
        let [floor, scale] = if let Streams::Read { floor, scale, .. } = *op { [floor, scale] } else { [0.0; 2] };
        let (rounds, eps) = if let Streams::Balance { rounds, eps, .. } = *op { (rounds, eps) } else { (0, 0.0) };
        let mut params = self
            .params(out)
            .int("count", count)
            .int("width", all / count)
            .int("run", all / gates)
            .float("floor", floor)
            .float("scale", scale)
            .int("rounds", rounds)
            .float("eps", eps);
        for (name, view) in ["x", "y", "gates", "mixing"].into_iter().zip(views) {
            params = params.view(name, self.places(view));
        }
        let rows = self.program.buffer(out).rows;
        self.add(&self.bind(params), entry, &[shader!(self.gpu, "streams")], move |step| [groups, step.count(rows), 1]);
    }

    /// Returns where in the arena the picked runs are left.
    pub fn shortlist(&mut self) -> usize {
        let width = self.program.output_width();
        let runs = width.div_ceil(RUN);
        let maxima = self.scratch();
        let picked = maxima + self.limits.max_outputs * runs;
        let bound = self.bind(self.params(self.program.output).view("maxima", [maxima, runs]).int("picked", picked));
        for entry in ["find_maxima", "pick_runs"].into_iter().filter(|_| shortlist::most_runs(width) > 0) {
            let grid = move |step: &Step| [runs, step.outputs.len(), Readback::of(step, width).runs.min(1)];
            self.add(&bound, entry, &[shader!(self.gpu, "shortlist")], grid);
        }
        picked
    }

    pub fn summarise(&mut self, summaries: &wgpu::Buffer, picked: usize) {
        let bound = self.bind(self.params(self.program.output).int("picked", picked).pool(summaries));
        let grid =
            |step: &Step| [step.outputs.len(), usize::from(step.wants_summaries() && step.samplings.is_empty()), 1];
        self.add(&bound, "main", &[shader!(self.gpu, "summary")], grid);
        self.add(&bound, "main", &[shader!(self.gpu, "draw")], |step| [step.samplings.len(), 1, 1]);
    }

    pub fn gather_rows(&mut self, x: View, out: BufferId) {
        self.add_by_value(self.by_value(0, &[x], Settings::NONE, out), shader!(self.gpu, "elementwise"), out);
    }

    /// Replaces the rows of media tokens.
    pub fn take_media(&mut self, media: View, out: BufferId) {
        let bound = self.bind(self.by_value(8, &[media], Settings::NONE, out));
        let grid = move |step: &Step| {
            let has_media = step.tokens.iter().any(|token| token.is_media());
            [media.width.div_ceil(LANES), step.tokens.len(), usize::from(has_media)]
        };
        self.add(&bound, "main", &[shader!(self.gpu, "elementwise")], grid);
    }

    pub fn elementwise(&mut self, op: &Elementwise, out: BufferId) {
        let none = Settings::NONE;
        let params = match *op {
            Elementwise::Glu { glu, gate, up } => {
                self.by_value(1, &[gate, up], Settings { glu: Some(glu), ..none }, out)
            }
            Elementwise::GatedAdd { base, x, gate } => self.by_value(2, &[base, x, gate], none, out),
            Elementwise::Concat { left, right } => self.by_value(3, &[left, right], none, out),
            Elementwise::SoftCap { x, cap } => self.by_value(4, &[x], Settings { cap, ..none }, out),
            Elementwise::Activate { x, activation } => self.by_value(5, &[x], Settings { activation, ..none }, out),
            Elementwise::Add { left, right } => self.by_value(6, &[left, right], none, out),
            Elementwise::Clamp { x, low, high } => self.by_value(9, &[x], Settings { low, cap: high, ..none }, out),
            Elementwise::Pick { left, right, ref columns } => {
                self.by_value(10, &[left, right], Settings { columns: Some(columns), ..none }, out)
            }
            Elementwise::Multiply { x, factors } => self.by_value(7, &[x, factors], none, out),
        };
        self.add_by_value(params, shader!(self.gpu, "elementwise"), out);
    }

    /// `kind` is a case of shaders/elementwise.wgsl.
    fn by_value(&self, kind: usize, inputs: &[View], settings: Settings, out: BufferId) -> Params {
        let mut params = self
            .params(out)
            .int("kind", kind)
            .int("a_width", inputs[0].width)
            .int("b_width", inputs.get(1).map_or(1, |view| view.width))
            .glu(settings.glu)
            .float("low", settings.low)
            .float("cap", settings.cap)
            .vector("columns", settings.columns)
            .int("activation", settings.activation as usize);
        for (index, name) in ["a", "b", "c"].into_iter().enumerate() {
            params = params.view(name, self.places(inputs.get(index).copied()));
        }
        params
    }
}

/// What one kind or another of shaders/elementwise.wgsl needs beside its views.
#[derive(Clone, Copy)]
struct Settings<'a> {
    glu: Option<Glu>,
    columns: Option<&'a [f32]>,
    low: f32,
    cap: f32,
    activation: Activation,
}

impl Settings<'_> {
    const NONE: Self = Self { glu: None, columns: None, low: 0.0, cap: 0.0, activation: Activation::Identity };
}
