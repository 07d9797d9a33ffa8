//! Takes recurrent states back to a row within the last step, by running its convolutions and scans again.

use memmap2::MmapMut;

use super::memory;
use crate::backend::Limits;
use crate::error::Result;
use crate::program::{BufferId, Plan, Program, Recurrences, Span, Step, View};

pub struct Rewinder {
    pub recurrences: Recurrences,
    pub plan: Plan,
    /// It becomes resident only as far as rows are kept.
    pub arena: MmapMut,
    most_rows: usize,
    /// The last step's tentative spans, by their index in it, with the rows at which they are kept.
    spans: Vec<(usize, Span)>,
}

impl Rewinder {
    pub fn new(program: &Program, limits: &Limits) -> Result<Option<Self>> {
        let Some(recurrences) = program.recurrences() else { return Ok(None) };
        let most_rows = limits.max_outputs;
        let plan = Plan::new(&recurrences.program, most_rows, 0);
        let arena = memory::reserve(plan.floats * size_of::<f32>(), "the inputs of scans")?;
        Ok(Some(Self { recurrences, plan, arena, most_rows, spans: Vec::new() }))
    }

    /// Makes room for a step's tentative spans, as many as fit.
    pub fn begin(&mut self, step: &Step) {
        self.spans.clear();
        let mut first = 0;
        for &index in &step.tentative {
            let span = &step.spans[index];
            let rows = first..first + span.rows.len();
            if rows.end <= self.most_rows {
                first = rows.end;
                self.spans.push((index, Span { rows, ..span.clone() }));
            }
        }
    }

    /// Keeps what the op that fills `out` reads, if it is a recurrence. `row` gives a row of a view.
    pub fn keep<'a>(&mut self, step: &Step, out: BufferId, row: impl Fn(View, usize) -> &'a [f32]) {
        let arena: &mut [f32] = bytemuck::cast_slice_mut(&mut self.arena);
        for (index, kept) in &self.spans {
            for &(view, input) in self.recurrences.kept.get(&out).into_iter().flatten() {
                for (from, to) in step.spans[*index].rows.clone().zip(kept.rows.clone()) {
                    arena[self.plan.offset(input) + to * view.width..][..view.width].copy_from_slice(row(view, from));
                }
            }
        }
    }

    /// A step of the recurrences that ends each of these spans after so many rows, if they were all kept.
    pub fn step(&mut self, lengths: &[(usize, usize)]) -> Option<Step> {
        let kept = std::mem::take(&mut self.spans);
        let mut step = Step::default();
        step.tokens.resize(kept.last()?.1.rows.end, crate::Token(0));
        for &(index, length) in lengths {
            let (_, span) = kept.iter().find(|(known, _)| *known == index)?;
            step.spans.push(Span { rows: span.rows.start..span.rows.start + length, ..span.clone() });
        }
        Some(step)
    }
}
