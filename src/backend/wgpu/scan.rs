//! The ops that carry recurrent state.

use super::dispatch::{Compiler, LANES, shader};
use crate::backend::step_layout::FEW_ROWS;
use crate::program::{BufferId, Conv, Ngrams, Scan, ScanKind, Step};

/// A chunk's keys and queries take 16 KiB of workgroup memory at most.
fn chunk_rows(state_dim: usize) -> usize {
    if state_dim <= 128 { 16 } else { 8 }
}

/// Whether a step's scans take one row at a time, as in decode.
fn goes_by_row(step: &Step) -> bool {
    step.tokens.len() <= FEW_ROWS.max(step.spans.len())
}

impl Compiler<'_> {
    pub fn conv(&mut self, op: &Conv, out: BufferId) {
        let params = self.params(out).pool(&self.pools.state(op.state)[0].buffer).view("x", self.place(op.x));
        let params = params.vector("weight", Some(&op.weight)).vector("bias", Some(&op.bias)).size("TAPS", op.taps);
        let params = params.size("ACTIVATION", op.activation as usize);
        let groups = op.x.width.div_ceil(LANES);
        self.add(&self.bind(params), "main", &[shader!(self.gpu, "conv")], move |step| [groups, step.spans.len(), 1]);
    }

    pub fn ngrams(&mut self, op: &Ngrams, out: BufferId) {
        let params = self
            .params(out)
            .pool(&self.pools.state(op.state)[0].buffer)
            .view("tokens", self.place(op.tokens))
            .vector("multipliers", Some(&op.multipliers.0))
            .vector("sizes", Some(&op.sizes.0))
            .vector("offsets", Some(&op.offsets.0))
            .int("order", op.order())
            .int("heads_per_order", op.heads_per_order())
            .int("boundary", op.boundary as usize);
        self.add(&self.bind(params), "main", &[shader!(self.gpu, "ngrams")], |step| [step.spans.len(), 1, 1]);
    }

    pub fn scan(&mut self, op: &Scan, out: BufferId) {
        let (skip, own, eps) = match &op.kind {
            ScanKind::Mamba { skip, gate } => (Some(&**skip), Some(*gate), 0.0),
            ScanKind::Mamba2 { skip } => (Some(&**skip), None, 0.0),
            ScanKind::DeltaNet { beta, eps } | ScanKind::ChannelDeltaNet { beta, eps, .. } => (None, Some(*beta), *eps),
        };
        let floor = if let ScanKind::ChannelDeltaNet { floor, .. } = op.kind { floor } else { None };
        for shard in self.pools.state(op.state) {
            let heads = shard.heads.len();
            let params = self
                .params(out)
                .pool(&shard.buffer)
                .view("x", self.place(op.x))
                .view("b", self.place(op.b))
                .view("c", self.place(op.c))
                .view("dt", self.place(op.dt))
                .view("own", self.places(own))
                .vector("dt_bias", Some(&op.dt_bias))
                .vector("a", Some(&op.a))
                .vector("skip", skip)
                .float("eps", eps)
                .float("floor", floor.unwrap_or(0.0))
                .int("first_head", shard.heads.start)
                .int("heads", heads)
                .int("head_dim", op.head_dim)
                .int("groups", op.groups)
                .int("heads_per_group", op.heads / op.groups)
                .int("tiled", usize::from(op.tiled_groups))
                .size("N", op.state_dim)
                .flag("DELTA", skip.is_none());
            let bound = self.bind(params);
            let source = shader!(self.gpu, "scan");
            let chunked = |rows: usize| format!("const CHUNK = {rows}u;\n{source}");
            if let ScanKind::Mamba { .. } = op.kind {
                self.add(&bound, "mamba", &[&chunked(1)], move |step| [heads.div_ceil(LANES), step.spans.len(), 1]);
                continue;
            }
            let groups = op.head_dim.div_ceil(LANES);
            if let ScanKind::ChannelDeltaNet { .. } = op.kind {
                self.add(&bound, "channels", &[&chunked(1)], move |step| [groups, heads, step.spans.len()]);
                continue;
            }
            for (rows, by_row) in [(1, true), (chunk_rows(op.state_dim), false)] {
                let spans = move |step: &Step| step.spans.len() * usize::from(by_row == goes_by_row(step));
                self.add(&bound, "main", &[&chunked(rows)], move |step| [groups, heads, spans(step)]);
            }
        }
    }
}
