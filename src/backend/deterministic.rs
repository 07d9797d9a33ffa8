//! `--deterministic` on a GPU. A row has the same bits in every step of up to [`FEW_ROWS`] rows, so a larger step runs
//! as several of those. A span whose rows see each other cannot be cut, and runs alone.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::results::{Summary, Synchronous};
use super::step_layout::FEW_ROWS;
use super::tuning::Tuning;
use super::{Backend, Limits, Results, Ticket};
use crate::error::{Result, ensure};
use crate::program::*;

struct Deterministic {
    inner: Box<dyn Backend>,
    program: Program,
    tickets: Synchronous,
    logits: Vec<f32>,
    /// Whether the last step ran in one piece, so that the device can rewind it.
    was_whole: bool,
}

/// Gives a GPU's backend back as it is, unless the limits ask for the same bits in every step.
pub fn wrap(inner: impl Backend + 'static, program: &Program, limits: &Limits) -> Box<dyn Backend> {
    if !limits.deterministic {
        return Box::new(inner);
    }
    Box::new(Deterministic {
        inner: Box::new(inner),
        program: program.clone(),
        tickets: Synchronous::default(),
        logits: Vec::new(),
        was_whole: false,
    })
}

/// The rows of each smaller step.
fn cut(step: &Step) -> Vec<Range<usize>> {
    let mut slices = Vec::new();
    for spans in step.spans.chunk_by(|a, b| !a.bidirectional && !b.bidirectional) {
        let rows = spans[0].rows.start..spans[spans.len() - 1].rows.end;
        let most = if spans[0].bidirectional { rows.len() } else { FEW_ROWS };
        slices.extend(rows.clone().step_by(most).map(|start| start..rows.end.min(start + most)));
    }
    slices
}

/// The rows that both have, unless there are none.
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|rows| !rows.is_empty())
}

/// The same rows, counted from `first`.
fn from(first: usize, rows: &Range<usize>) -> Range<usize> {
    rows.start - first..rows.end - first
}

/// Some of a step's rows as a step of their own.
struct Slice {
    step: Step,
    /// For each of its outputs, and each of its requests for hidden rows, the index in the whole step.
    outputs: Vec<usize>,
    hidden: Vec<usize>,
}

impl Slice {
    fn new(whole: &Step, rows: &Range<usize>, program: &Program) -> Result<Self> {
        let mut step = Step {
            tokens: whole.tokens[rows.clone()].to_vec(),
            positions: whole.positions[rows.clone()].to_vec(),
            spans: whole.spans.iter().filter_map(|span| cut_span(span, rows, &program.cache.groups)).collect(),
            ..Step::default()
        };
        let mut outputs = Vec::new();
        for (index, &row) in whole.outputs.iter().enumerate().filter(|(_, row)| rows.contains(&(**row as usize))) {
            outputs.push(index);
            step.outputs.push(row - rows.start as u32);
            step.wants.push(whole.want(index));
        }
        let mut hidden = Vec::new();
        for (index, asked) in whole.hidden.iter().enumerate() {
            let Some(own) = overlap(&asked.rows, rows) else { continue };
            hidden.push(index);
            step.hidden.push(HiddenRows { name: asked.name, rows: from(rows.start, &own) });
        }
        for input in &whole.inputs {
            let width = program.buffer(program.input(input.name)?).width;
            let given = input.first_row..input.first_row + input.rows.floats() / width;
            let Some(own) = overlap(&given, rows) else { continue };
            let within = from(given.start, &own);
            let part = PartOfRows { whole: input.rows.clone(), floats: within.start * width..within.end * width };
            step.inputs.push(InputRows { name: input.name, first_row: own.start - rows.start, rows: Arc::new(part) });
        }
        Ok(Self { step, outputs, hidden })
    }
}

/// What a span has of these rows.
fn cut_span(span: &Span, rows: &Range<usize>, groups: &[Group]) -> Option<Span> {
    let own = overlap(&span.rows, rows)?;
    let start = span.start + own.start - span.rows.start;
    let table = |(table, &group): (&PageTable, &Group)| {
        if group == Group::Recurrent {
            return PageTable::default();
        }
        let pages = group.pages_for(start..start + own.len());
        PageTable { first: pages.start, pages: table.pages[from(table.first, &pages)].to_vec() }
    };
    let go_on =
        |slots: StateSlots| if start > span.start { StateSlots { from: Some(slots.to), ..slots } } else { slots };
    Some(Span {
        rows: from(rows.start, &own),
        start,
        tables: span.tables.iter().zip(groups).map(table).collect(),
        state: span.state.map(go_on),
        bidirectional: span.bidirectional,
    })
}

impl Backend for Deterministic {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let step = &*self.tickets.begin(step, &self.logits)?;
        let rows = step.tokens.len();
        let asked = step.hidden.iter().all(|hidden| !hidden.rows.is_empty() && hidden.rows.end <= rows);
        ensure!(asked && step.outputs.iter().all(|&row| (row as usize) < rows), "a step asks for rows that it has not");

        let width = self.program.output_width();
        let slices = cut(step);
        self.was_whole = slices.len() == 1;
        self.logits.resize(step.outputs.len() * width, 0.0);
        let mut summaries = vec![Summary::default(); if step.wants_summaries() { step.outputs.len() } else { 0 }];
        let mut hidden = vec![Vec::new(); step.hidden.len()];
        for rows in &slices {
            let mut slice = Slice::new(step, rows, &self.program)?;
            if self.was_whole {
                slice.step.tentative.clone_from(&step.tentative);
            }
            let results = self.inner.compute(&slice.step)?;
            for (&output, logits) in slice.outputs.iter().zip(results.logits.chunks(width)) {
                self.logits[output * width..][..width].copy_from_slice(logits);
            }
            for (&output, summary) in slice.outputs.iter().zip(results.summaries) {
                summaries[output] = summary;
            }
            for (&index, rows) in slice.hidden.iter().zip(results.hidden) {
                hidden[index].push(rows);
            }
        }
        self.tickets.end(summaries, hidden.into_iter().map(join).collect::<Result<_>>()?)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>> {
        Ok(self.tickets.redeem(ticket, &mut self.logits))
    }

    fn rewind(&mut self, lengths: &[(usize, usize)]) -> Result<bool> {
        Ok(self.was_whole && self.inner.rewind(lengths)?)
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.inner.copy_page(group, from, to)
    }

    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        self.inner.read_pages(group, pages, out)
    }

    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        self.inner.write_pages(group, pages, data)
    }

    fn profile(&mut self, step: &Step, cuts: &[usize]) -> Result<Vec<Duration>> {
        let mut totals = vec![Duration::ZERO; cuts.len().saturating_sub(1)];
        for rows in cut(step) {
            let times = self.inner.profile(&Slice::new(step, &rows, &self.program)?.step, cuts)?;
            for (total, time) in totals.iter_mut().zip(times) {
                *total += time;
            }
        }
        Ok(totals)
    }

    fn retune(&mut self, tuning: &Tuning) -> Result<bool> {
        self.inner.retune(tuning)
    }
}

/// Rows that one slice has computed stay on the device.
fn join(parts: Vec<Arc<dyn RowBlock>>) -> Result<Arc<dyn RowBlock>> {
    if let [only] = &parts[..] {
        return Ok(only.clone());
    }
    let mut all = Vec::new();
    for part in parts {
        all.extend_from_slice(&part.to_host()?);
    }
    Ok(Arc::new(all))
}
