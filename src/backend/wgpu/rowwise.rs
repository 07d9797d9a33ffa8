//! The ops that need neither weights nor cache.

use super::dispatch::{Compiler, shader};
use crate::backend::shortlist::{self, RUN, RUN_WORDS};
use crate::program::{BufferId, Elementwise, Gating, Glu, Norm, Route, Step, View};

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
            .float("eps", op.rms.eps)
            .float("scale", op.scale);
        let (groups, rows) = (op.x.width / op.group, self.program.buffer(out).rows);
        self.add(&self.bind(params), "main", &[shader!(self.gpu, "norm")], move |step| [groups, step.count(rows), 1]);
    }

    pub fn route(&mut self, op: &Route, out: BufferId) {
        let params = self.params(out).view("logits", self.place(op.logits)).int("experts", op.logits.width);
        let params = params.int("top_k", op.top_k).vector("expert_scale", op.expert_scale.as_deref());
        let rows = self.program.buffer(out).rows;
        self.add(&self.bind(params), "main", &[shader!(self.gpu, "route")], move |step| [step.count(rows), 1, 1]);
    }

    /// Returns where in the arena the picked runs are left.
    pub fn shortlist(&mut self) -> usize {
        let width = self.program.output_width();
        let (runs, maxima) = (width.div_ceil(RUN), self.scratch());
        let picked = maxima + self.limits.max_outputs * runs;
        let bound = self.bind(self.params(self.program.output).view("maxima", [maxima, runs]).int("picked", picked));
        for entry in ["find_maxima", "pick_runs"].into_iter().filter(|_| shortlist::most_runs(width) > 0) {
            let grid = move |step: &Step| [runs, step.outputs.len(), shortlist::runs(step, width).min(1)];
            self.add(&bound, entry, &[shader!(self.gpu, "shortlist")], grid);
        }
        picked
    }

    pub fn gather_rows(&mut self, x: View, out: BufferId) {
        self.by_value(0, &[x], None, 0.0, out);
    }

    pub fn elementwise(&mut self, op: &Elementwise, out: BufferId) {
        match *op {
            Elementwise::Glu { glu, gate, up } => self.by_value(1, &[gate, up], Some(glu), 0.0, out),
            Elementwise::GatedAdd { base, x, gate } => self.by_value(2, &[base, x, gate], None, 0.0, out),
            Elementwise::Concat { left, right } => self.by_value(3, &[left, right], None, 0.0, out),
            Elementwise::SoftCap { x, cap } => self.by_value(4, &[x], None, cap, out),
        }
    }

    /// `kind` is a case of shaders/elementwise.wgsl.
    fn by_value(&mut self, kind: usize, inputs: &[View], glu: Option<Glu>, cap: f32, out: BufferId) {
        let mut params = self.params(out).int("kind", kind).int("a_width", inputs[0].width).glu(glu).float("cap", cap);
        for (index, name) in ["a", "b", "c"].into_iter().enumerate() {
            params = params.view(name, self.places(inputs.get(index).copied()));
        }
        self.add_by_value(params, shader!(self.gpu, "elementwise"), out);
    }
}
