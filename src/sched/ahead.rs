//! Running ahead. While a decode step is in flight, the next one is planned on tokens that the device has yet to draw.
//! It is computed on a second hold of each sequence, which replaces the first only if the host draws the same tokens.

use super::{Life, Scheduler, Sequence};
use crate::Token;
use crate::program::{ChainedToken, Step};

impl Scheduler {
    /// Whether the step in flight gives every active sequence its next token and does nothing else, so that the step after
    /// it is known.
    pub fn only_decodes(&self) -> bool {
        let decodes = |sequence: &Sequence| sequence.is_replying && sequence.pending() == 1 && sequence.trial.is_none();
        self.in_flight.len() == self.active.len() && self.active.iter().all(decodes)
    }

    /// The step after the one in flight, if that only decodes and there are pages for it. It has the same sequences in the
    /// same order. The cache's actions come before it, and [`Self::adopt_early_step`] after the one in flight is settled.
    pub fn plan_early_step(&mut self) -> Option<Step> {
        let pages = |sequence: &Sequence| match &sequence.life {
            Life::Running(hold) => self.cache.pages_to_reach(hold, sequence.tokens.len() + 1),
            _ => 0,
        };
        if !self.only_decodes() || self.active.iter().map(pages).sum::<usize>() > self.cache.available_pages() {
            return None;
        }
        let mut step = Step::default();
        for (row, sequence) in self.active.iter_mut().enumerate() {
            let Life::Running(hold) = &mut sequence.life else { unreachable!("a sequence in flight runs") };
            let early = sequence.early.insert(self.cache.after_step(hold, sequence.tokens.len()));
            let (tables, state) = self.cache.extend(early, 1);
            step.push(&[Token(0)], early.cells(), tables, state, 1);
            step.chained.push(ChainedToken { row, output: row });
        }
        Some(step)
    }

    /// Makes the early step the one in flight, if every sequence has gone on with the token that the device has `drawn`
    /// for it. Otherwise the step is forgotten.
    pub fn adopt_early_step(&mut self, drawn: &[Token]) -> bool {
        let agrees = |(sequence, token): (&Sequence, &Token)| {
            sequence.early.is_some() && sequence.pending() == 1 && sequence.tokens.last() == Some(token)
        };
        if self.active.is_empty() || self.active.len() != drawn.len() || !self.active.iter().zip(drawn).all(agrees) {
            self.forget_early_step();
            return false;
        }
        for sequence in &mut self.active {
            let early = sequence.early.take().expect("every sequence has one");
            if let Life::Running(before) = std::mem::replace(&mut sequence.life, Life::Running(early)) {
                self.cache.release(before);
            }
            self.in_flight.push((sequence.id, 1));
        }
        true
    }

    pub fn forget_early_step(&mut self) {
        for early in self.active.iter_mut().filter_map(|sequence| sequence.early.take()) {
            self.cache.release(early);
        }
    }
}
