//! How a GPU takes recurrent states back to a row within its last step.
//!
//! A small step with tentative spans runs on a plan of its own, in which the inputs of convolutions and scans last. That
//! costs no copy. After a rejection only those ops run again, on the rows that stay.

use super::Limits;
use super::step_layout::{MOST_KEPT_ROWS, StepShape, is_kept};
use crate::Token;
use crate::program::{AXES, Op, Plan, Program, Span, Step};

/// `None` for a program without recurrent state. `latest` is as for [`Plan::with_fusions`].
pub fn plan(program: &Program, limits: &Limits, latest: impl Fn(usize) -> usize) -> Option<Plan> {
    if program.cache.states.is_empty() {
        return None;
    }
    // The outputs last too, or running one op again could overwrite the inputs of the next.
    let buffers = |op: &Op| op.kind.inputs().into_iter().map(|view| view.buffer).chain([op.out]);
    let lasting: Vec<_> = program.ops.iter().filter(|op| op.kind.is_recurrence()).flat_map(buffers).collect();
    let [rows, outputs] = [limits.max_rows, limits.max_outputs].map(|most| most.min(MOST_KEPT_ROWS));
    Some(Plan::with_lasting(program, rows, outputs, latest, &lasting))
}

/// The spans of the last step that can be rewound, by their index in it.
#[derive(Default)]
pub struct Tentative(Vec<(usize, Span)>);

/// A step for the recurrences alone.
pub struct Rerun {
    pub step: Step,
    pub shape: StepShape,
    /// Its tiles have the rows at which the last step left their inputs.
    pub words: Vec<u32>,
}

impl Tentative {
    pub fn of(step: &Step, program: &Program) -> Self {
        if !is_kept(step, program) {
            return Self::default();
        }
        let spans = step.tentative.iter().filter_map(|&index| Some((index, step.spans.get(index)?.clone())));
        // A state that is updated in place has no start to go back to.
        Self(spans.filter(|(_, span)| span.state.is_some_and(|slots| slots.from != Some(slots.to))).collect())
    }

    /// What ends each of these spans after so many of its rows, if they can all be rewound.
    pub fn rerun(self, lengths: &[(usize, usize)], program: &Program) -> Option<Rerun> {
        let mut spans = self.0;
        let mut step = Step::default();
        let mut first_rows = Vec::new();
        for &(index, length) in lengths {
            let at = spans.iter().position(|(known, span)| *known == index && (1..=span.rows.len()).contains(&length));
            let (_, span) = spans.swap_remove(at?);
            let rows = step.tokens.len()..step.tokens.len() + length;
            step.tokens.resize(rows.end, Token(0));
            step.positions.resize(rows.end, [0; AXES]);
            first_rows.push(span.rows.start);
            step.spans.push(Span { rows, ..span });
        }
        if step.spans.is_empty() {
            return None;
        }
        let shape = StepShape::of(&step, program);
        let mut words = Vec::new();
        shape.encode(&step, &program.cache.groups, &mut words);
        shape.move_spans(&step, &first_rows, &mut words);
        Some(Rerun { step, shape, words })
    }
}
