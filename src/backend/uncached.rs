//! [`SelfAttend`] on a device's paged kernels. Keys and values pass through a few pages that every layer overwrites,
//! and that the program's owner never sees.

use std::time::Duration;

use super::tuning::Tuning;
use super::{Backend, Limits, Results, Ticket};
use crate::error::{Result, bail, ensure};
use crate::program::*;

struct Uncached {
    inner: Box<dyn Backend>,
    groups: usize,
    /// For each of the program's ops, and for its end, the index among the lowered ops.
    starts: Vec<usize>,
}

/// Calls `load` with a program that has no [`SelfAttend`].
pub fn load(
    program: &Program,
    limits: &Limits,
    load: impl FnOnce(&Program, &Limits) -> Result<Box<dyn Backend>>,
) -> Result<Box<dyn Backend>> {
    if !program.ops.iter().any(|op| matches!(op.kind, OpKind::SelfAttend(_))) {
        return load(program, limits);
    }
    ensure!(program.cache.groups.is_empty(), "a model cannot both attend without a cache and keep one");
    let mut lowered = Program { ops: Vec::new(), ..program.clone() };
    let mut starts = vec![0];
    for op in &program.ops {
        match &op.kind {
            OpKind::SelfAttend(attend) => lower(attend, op, &mut lowered),
            _ => lowered.ops.push(op.clone()),
        }
        starts.push(lowered.ops.len());
    }
    let groups = lowered.cache.groups.len();
    // Each span starts a page.
    let pages = vec![limits.max_rows / PAGE_CELLS + limits.max_spans; groups];
    let limits = Limits { pages, max_cells: limits.max_rows, cache_type: CacheType::F16, ..limits.clone() };
    Ok(Box::new(Uncached { inner: load(&lowered, &limits)?, groups, starts }))
}

fn index_of<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

fn lower(attend: &SelfAttend, op: &Op, program: &mut Program) {
    let SelfAttend { q, head_dim, scale, reach, .. } = *attend;
    let heads = attend.heads();
    let group = index_of(&mut program.cache.groups, reach.map_or(Group::Full, |reach| Group::Window(reach + 1)));
    let layer = index_of(&mut program.cache.layers, KvLayer { group, ..KvLayer::new(attend.kv_heads(), head_dim) });

    let rotated = View { buffer: BufferId(program.buffers.len()), offset: 0, width: q.width };
    program.buffers.push(Buffer { rows: Rows::All, width: q.width });
    let rope_store = RopeStore {
        q,
        q_stride: head_dim,
        heads,
        q_norm: attend.q_norm.clone(),
        rope: attend.rope.clone(),
        temperature: None,
        layer,
        store: Some(attend.keys.clone()),
    };
    program.ops.push(Op { kind: OpKind::RopeStore(rope_store), out: rotated.buffer, layer: op.layer });
    let paged = Attend { reach, ..Attend::new(rotated, heads, layer, scale) };
    program.ops.push(Op { kind: OpKind::Attend(paged), out: op.out, layer: op.layer });
}

impl Uncached {
    fn with_pages(&self, step: &Step) -> Step {
        let mut step = step.clone();
        let mut unused = (0..).map(PageId);
        for span in &mut step.spans {
            let pages = unused.by_ref().take(span.rows.len().div_ceil(PAGE_CELLS)).collect();
            span.tables = vec![PageTable { first: 0, pages }; self.groups];
            span.start = 0;
            span.bidirectional = true;
        }
        step
    }
}

const NO_PAGES: &str = "an encoder keeps no pages";

impl Backend for Uncached {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.inner.submit(&self.with_pages(step))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>> {
        self.inner.wait(ticket)
    }

    fn copy_page(&mut self, _: usize, _: PageId, _: PageId) -> Result<()> {
        bail!("{NO_PAGES}")
    }

    fn read_pages(&mut self, _: usize, _: &[PageId], _: &mut [u8]) -> Result<()> {
        bail!("{NO_PAGES}")
    }

    fn write_pages(&mut self, _: usize, _: &[PageId], _: &[u8]) -> Result<()> {
        bail!("{NO_PAGES}")
    }

    fn profile(&mut self, step: &Step, cuts: &[usize]) -> Result<Vec<Duration>> {
        let cuts: Vec<usize> = cuts.iter().map(|&op| self.starts[op]).collect();
        self.inner.profile(&self.with_pages(step), &cuts)
    }

    fn retune(&mut self, tuning: &Tuning) -> Result<bool> {
        self.inner.retune(tuning)
    }
}
