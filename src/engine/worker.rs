//! The engine's thread: commands, then a step, then sampling, round and round.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::generation::{Generation, Next};
use super::tiers::Tiers;
use super::{Command, Counters, SlotStatus, Status};
use crate::cache::SlotId;
use crate::error::{Error, Result};
use crate::program::Step;
use crate::sched::{Job, Outcome, RequestId, Scheduler};
use crate::text::Tokenizer;

/// How often an otherwise idle engine looks whether the disk can take more.
const DISK_POLL: Duration = Duration::from_millis(2);

pub struct Worker {
    pub sched: Scheduler,
    pub tiers: Tiers,
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    context: usize,
    requests: HashMap<RequestId, Generation>,
    /// Commands that wait for a slot to be idle.
    deferred: Vec<(SlotId, Command)>,
    counters: Counters,
    status: Arc<Mutex<Status>>,
    /// A copy of logits that several completions sample from.
    shared_logits: Vec<f32>,
    running: bool,
}

impl Worker {
    pub fn new(sched: Scheduler, tiers: Tiers, tokenizer: Arc<Tokenizer>, vocabulary: usize, context: usize) -> Self {
        let (requests, deferred, counters, status, shared_logits) = Default::default();
        let worker = Self {
            sched,
            tiers,
            tokenizer,
            vocabulary,
            context,
            requests,
            deferred,
            counters,
            status,
            shared_logits,
            running: true,
        };
        worker.show_status();
        worker
    }

    pub fn status(&self) -> Arc<Mutex<Status>> {
        self.status.clone()
    }

    pub fn run(mut self, inbox: &Receiver<Command>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.serve(inbox)));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::system("the engine has crashed"))) {
            let error = Error::system(format_args!("{error}: restart the server"));
            tracing::error!("{error}");
            self.status.lock().unwrap_or_else(PoisonError::into_inner).failure = Some(error.clone());
            self.requests.drain().for_each(|(_, request)| request.abort(Some(error.clone()), &mut self.counters));
        }
    }

    fn serve(&mut self, inbox: &Receiver<Command>) -> Result<()> {
        let mut patience = None;
        while self.running {
            let first = patience.map_or_else(|| inbox.recv().ok(), |limit| inbox.recv_timeout(limit).ok());
            for command in first.into_iter().chain(inbox.try_iter()) {
                command(self);
                self.run_deferred();
                self.tiers.perform(&mut self.sched.cache)?;
            }
            let step = self.sched.plan();
            self.tiers.perform(&mut self.sched.cache)?;
            self.note_admissions();
            self.show_status();
            if let Some(step) = &step {
                self.step(step)?;
                self.run_deferred();
            }
            let writing = self.tiers.write_behind(&mut self.sched.cache)?;
            let busy = step.is_some() || self.sched.is_transferring();
            patience = if busy { Some(Duration::ZERO) } else { writing.then_some(DISK_POLL) };
        }
        for id in self.requests.keys().copied().collect::<Vec<_>>() {
            self.abort(id, Some(super::stopping()));
        }
        while self.tiers.write_behind(&mut self.sched.cache)? {
            std::thread::sleep(DISK_POLL);
        }
        Ok(())
    }

    pub fn stop(&mut self) {
        self.running = false;
    }

    pub fn submit(&mut self, job: Job, generation: Generation) {
        self.requests.insert(job.id, generation);
        self.sched.submit(job);
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.abort(id, None);
    }

    fn abort(&mut self, id: RequestId, error: Option<Error>) {
        if let Some(request) = self.requests.remove(&id) {
            self.sched.cancel(id);
            request.abort(error, &mut self.counters);
        }
    }

    /// Runs a command once the slot is idle, ahead of any request that waits for it.
    pub fn when_idle(&mut self, slot: SlotId, command: Command) {
        self.deferred.push((slot, command));
    }

    fn run_deferred(&mut self) {
        while let Some(index) = self.deferred.iter().position(|(slot, _)| self.sched.slots()[slot.0].sequence.is_none())
        {
            self.deferred.remove(index).1(self);
        }
    }

    fn note_admissions(&mut self) {
        for (id, admission) in self.sched.take_admissions() {
            self.requests.get_mut(&id.request).expect("an admitted request is open").admit(id, admission);
        }
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        self.counters.steps += 1;
        self.counters.sequences_in_steps += step.spans.len() as u64;
        let logits = match self.tiers.backend.run(step) {
            Ok(logits) => logits,
            Err(error) => {
                // If the device still answers, only this step's requests are lost.
                self.tiers.probe().map_err(|_| error.clone())?;
                tracing::error!("{error}");
                self.sched.fail_step().into_iter().for_each(|id| self.abort(id, Some(Error::system(&error))));
                return Ok(());
            }
        };
        let outcomes = self.sched.complete();
        for (id, admission) in self.sched.take_admissions() {
            self.requests.get_mut(&id.request).expect("a forked request is open").admit(id, admission);
        }
        let (mut finished, mut failed) = (Vec::new(), Vec::new());
        for Outcome { id, cells, output } in outcomes {
            let request = self.requests.get_mut(&id.request).expect("a running request is open");
            request.advance(id.index, cells);
            let Some(output) = output else { continue };
            let mut logits = &mut logits[output * self.vocabulary..][..self.vocabulary];
            if request.has_forks() {
                logits.clone_into(&mut self.shared_logits);
                logits = &mut self.shared_logits;
            }
            match request.sample(id.index, logits, &self.tokenizer, self.context) {
                Ok(Next::Push(token)) => self.sched.push(id, token),
                Ok(Next::ShiftAndPush(removed, token)) => {
                    self.sched.shift(id, removed);
                    self.sched.push(id, token);
                }
                Ok(Next::Finish(finish)) => finished.push((id, finish)),
                Err(error) => failed.push((id.request, error)),
            }
        }
        // The first completion goes last, which makes its slot the most recently used.
        for (id, finish) in finished.into_iter().rev() {
            self.sched.finish(id);
            let open = "a finishing request is open";
            let done = self.requests.get_mut(&id.request).expect(open).finish(id.index, finish, &mut self.counters);
            // A client that has its reply finds the slot idle.
            self.show_status();
            self.requests.get_mut(&id.request).expect(open).report(done);
            self.requests.retain(|_, request| !request.is_over());
        }
        failed.into_iter().for_each(|(id, error)| self.abort(id, Some(error)));
        Ok(())
    }

    pub fn show_status(&self) {
        let mut status = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        status.slots.clear();
        status.slots.extend(self.sched.slots().iter().map(|slot| SlotStatus {
            tokens: slot.tokens.len(),
            running: slot.sequence.map(|id| (id.request.0, self.requests[&id.request].timings(id.index))),
        }));
        (status.queued, status.usage) = (self.sched.queued(), self.sched.cache.usage());
        status.counters = Counters { preemptions: self.sched.preemptions, ..self.counters };
    }
}
