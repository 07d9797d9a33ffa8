//! Keeping a GPU busy in decode: it draws each token itself, and gets the next step before the host has read this one.
//!
//! The host still samples from the shortlist, and its token is the one that counts. Where the two differ, or a sequence
//! ends, the early step is thrown away. So running ahead changes the speed and never the output.

use std::sync::mpsc::Receiver;

use super::Worker;
use super::step::Submitted;
use crate::engine::command::Command;
use crate::error::Result;
use crate::program::{Sampling, Step};

impl Worker {
    /// Runs a step, and more for as long as each can be submitted early. Returns the command that has ended that, if one has.
    pub(super) fn run_steps(&mut self, step: Step, inbox: &Receiver<Command>) -> Result<Option<Command>> {
        let mut current = match self.submit(step) {
            Ok(submitted) => submitted,
            Err(error) => return self.fail_step(error).map(|()| None),
        };
        let mut expects_drafts = false;
        loop {
            let command = inbox.try_recv().ok();
            let early = if command.is_none() && !expects_drafts { self.submit_early(&current)? } else { None };
            let drawn = self.finish_step(current)?;
            let Some(early) = early else { return Ok(command) };
            if !self.target.sched.adopt_early_step(&drawn.tokens) {
                self.counters.wasted_steps += 1;
                // A device that has failed fails the next step too.
                let _ = self.target.tiers.backend.wait(early.ticket);
                return Ok(None);
            }
            self.counters.early_steps += 1;
            current = Submitted { start: drawn.at, ..early };
            self.show_status();
            self.write_behind()?;
            expects_drafts = self.drafter.would_propose(&self.target.sched);
        }
    }

    fn submit_early(&mut self, current: &Submitted) -> Result<Option<Submitted>> {
        if current.step.samplings.is_empty() {
            return Ok(None);
        }
        let Some(step) = self.target.sched.plan_early_step() else { return Ok(None) };
        self.target.perform()?;
        match self.submit(step) {
            Ok(submitted) => Ok(Some(submitted)),
            // It is tried again in its turn, where a failure is reported.
            Err(_) => {
                self.target.sched.forget_early_step();
                Ok(None)
            }
        }
    }

    /// How the device is to draw each token of a step, if the next one can then be submitted early. The samplers have
    /// `unread` tokens to take first.
    pub(super) fn samplings(&self, step: &Step, unread: usize) -> Option<Vec<Sampling>> {
        let sched = &self.target.sched;
        let is_eligible = self.target.tiers.backend.overlaps_steps()
            && self.drafter.model.is_none()
            && self.embedder.as_ref().is_none_or(|embedder| embedder.waiting() == 0)
            && sched.only_decodes()
            && step.outputs.len() == step.spans.len()
            && step.spans.iter().all(|span| span.start + 2 < self.context);
        if !is_eligible {
            return None;
        }
        sched.in_flight().map(|id| self.requests[&id.request].sampling(id.index, unread)).collect()
    }
}
