//! The engine's thread: commands, then drafts, then a step, then sampling, round and round.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::draft::Drafter;
use super::generation::{Generation, Next};
use super::images::Encoder;
use super::lane::{Lane, Role};
use super::lookout::Lookout;
use super::{Command, Counters, Finish, SlotStatus, Status};
use crate::cache::SlotId;
use crate::error::{Error, Result};
use crate::program::Step;
use crate::sched::{Job, Outcome, RequestId, SequenceId};
use crate::text::Tokenizer;

/// How often an otherwise idle engine looks whether the disk can take more.
const DISK_POLL: Duration = Duration::from_millis(2);

pub struct Worker {
    pub target: Lane,
    pub lookout: Arc<Lookout>,
    drafter: Drafter,
    encoder: Option<Encoder>,
    tokenizer: Arc<Tokenizer>,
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
    pub fn new(
        target: Lane,
        drafter: Drafter,
        encoder: Option<Encoder>,
        tokenizer: Arc<Tokenizer>,
        context: usize,
    ) -> Self {
        let (requests, deferred, counters, status, shared_logits) = Default::default();
        let worker = Self {
            target,
            lookout: Arc::new(Lookout::new()),
            drafter,
            encoder,
            tokenizer,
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

    /// In the order of [`Role::ALL`].
    pub fn lanes(&mut self) -> impl Iterator<Item = &mut Lane> {
        std::iter::once(&mut self.target).chain(&mut self.drafter.model)
    }

    pub fn lane(&mut self, role: Role) -> &mut Lane {
        self.lanes().nth(role as usize).expect("only a loaded model is asked for")
    }

    pub fn run(mut self, inbox: &Receiver<Command>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.serve(inbox)));
        self.lookout.close();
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
            let wait = || patience.map_or_else(|| inbox.recv().ok(), |limit| inbox.recv_timeout(limit).ok());
            let first = self.lookout.lend(&mut self.target.sched.cache, wait);
            for command in first.into_iter().chain(inbox.try_iter()) {
                command(self);
                self.run_deferred()?;
            }
            if self.drafter.is_on() {
                let wanted = self.requests.iter().flat_map(|(&id, request)| request.draft_room(id));
                self.drafter.propose(&mut self.target.sched, wanted)?;
            }
            let step = self.target.plan()?;
            self.note_admissions();
            self.show_status();
            let busy = step.is_some() || self.target.sched.is_transferring();
            if let Some(step) = step {
                self.step(step)?;
                self.run_deferred()?;
            }
            let writing = self.write_behind()?;
            patience = if busy { Some(Duration::ZERO) } else { writing.then_some(DISK_POLL) };
        }
        for id in self.requests.keys().copied().collect::<Vec<_>>() {
            self.abort(id, Some(super::stopping()));
        }
        self.run_deferred()?;
        while self.write_behind()? {
            std::thread::sleep(DISK_POLL);
        }
        Ok(())
    }

    fn write_behind(&mut self) -> Result<bool> {
        self.lanes().try_fold(false, |more, lane| Ok(lane.write_behind()? || more))
    }

    pub fn stop(&mut self) {
        self.running = false;
    }

    pub fn submit(&mut self, job: Job, generation: Generation) {
        self.requests.insert(job.id, generation);
        self.target.sched.submit(job);
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.abort(id, None);
    }

    fn abort(&mut self, id: RequestId, error: Option<Error>) {
        if let Some(request) = self.requests.remove(&id) {
            self.target.sched.cancel(id);
            request.abort(error, &mut self.counters);
        }
    }

    /// Forgets everything in every tier, unless a request is open.
    pub fn flush(&mut self) -> bool {
        if !self.requests.is_empty() {
            return false;
        }
        for Lane { sched, .. } in self.lanes() {
            (0..sched.slots().len()).for_each(|slot| _ = sched.erase(SlotId(slot)));
            sched.cache.retain(std::iter::empty());
        }
        true
    }

    /// Runs a command once the slot is idle, ahead of any request that waits for it.
    pub fn when_idle(&mut self, slot: SlotId, command: Command) {
        self.deferred.push((slot, command));
    }

    /// Leaves no cache action undone.
    fn run_deferred(&mut self) -> Result<()> {
        self.drafter.follow(&self.target.sched);
        loop {
            self.lanes().try_for_each(Lane::perform)?;
            let slots = self.target.sched.slots();
            let Some(index) = self.deferred.iter().position(|(slot, _)| slots[slot.0].sequence.is_none()) else {
                return Ok(());
            };
            self.deferred.remove(index).1(self);
        }
    }

    fn note_admissions(&mut self) {
        for (id, admission) in self.target.sched.take_admissions() {
            let served = self.requests.get_mut(&id.request).expect("an admitted request is open").admit(id, admission);
            self.status.lock().unwrap_or_else(PoisonError::into_inner).note(served);
        }
    }

    fn step(&mut self, mut step: Step) -> Result<()> {
        self.counters.steps += 1;
        self.counters.sequences_in_steps += step.spans.len() as u64;
        step.top_k = self.logits_needed(step.outputs.len().saturating_sub(1)).unwrap_or(0);
        let Lane { sched, tiers, vocabulary } = &mut self.target;
        let image =
            |media: &[_]| self.requests.values().flat_map(Generation::images).find(|image| image.media() == media);
        let run = || {
            let filled = self.encoder.as_mut().map_or(Ok(()), |encoder| encoder.fill(&mut step, image));
            filled.and_then(|()| tiers.run(step, *vocabulary))
        };
        let logits = match self.lookout.lend(&mut sched.cache, run) {
            Ok(logits) => logits,
            Err(error) => return self.fail_step(error),
        };
        let outcomes = sched.complete();
        for (id, admission) in sched.take_admissions() {
            self.requests.get_mut(&id.request).expect("a forked request is open").admit(id, admission);
        }
        let (mut finished, mut failed) = (Vec::new(), Vec::new());
        for Outcome { id, cells, output, drafts } in outcomes {
            let request = self.requests.get_mut(&id.request).expect("a running request is open");
            request.advance(id.index, cells);
            let Some(output) = output else { continue };
            let mut logits = &mut logits[output * *vocabulary..][..(1 + drafts.len()) * *vocabulary];
            if request.has_forks() {
                logits.clone_into(&mut self.shared_logits);
                logits = &mut self.shared_logits;
            }
            let (accepted, next) =
                request.read(id.index, logits, &drafts, &self.drafter.chances, &self.tokenizer, self.context);
            self.counters.drafts += u64::from(!drafts.is_empty());
            let computed = sched.verify(id, accepted);
            match next {
                Ok(Next::Push(token)) => sched.push(id, token),
                Ok(Next::ShiftAndPush(removed, token)) => {
                    sched.shift(id, removed);
                    sched.push(id, token);
                }
                Ok(Next::Finish(finish)) if computed => finished.push((id, finish)),
                Ok(Next::Finish(finish)) => request.finish_after_next_step(id.index, finish),
                Err(error) => failed.push((id.request, error)),
            }
        }
        // The first completion goes last, which makes its slot the most recently used.
        finished.into_iter().rev().for_each(|(id, finish)| self.finish(id, finish));
        failed.into_iter().for_each(|(id, error)| self.abort(id, Some(error)));
        Ok(())
    }

    /// How many of each output's largest logits the running requests need, with up to `drafts` drafts each.
    fn logits_needed(&self, drafts: usize) -> Option<usize> {
        let mut running =
            self.target.sched.slots().iter().filter_map(|slot| self.requests.get(&slot.sequence?.request));
        let most = running.try_fold(0, |most, request| Some(request.logits_needed(drafts)?.max(most)))?;
        // Logits beyond the tokenizer's last token are never sampled, yet may be the largest.
        Some(most + self.target.vocabulary.saturating_sub(self.tokenizer.vocab_size()))
    }

    /// If the device still answers, only this step's requests are lost.
    fn fail_step(&mut self, error: Error) -> Result<()> {
        self.target.tiers.probe().map_err(|_| error.clone())?;
        tracing::error!("{error}");
        self.target.sched.fail_step().into_iter().for_each(|id| self.abort(id, Some(Error::system(&error))));
        Ok(())
    }

    fn finish(&mut self, id: SequenceId, finish: Finish) {
        self.target.sched.finish(id);
        let open = "a finishing request is open";
        let done = self.requests.get_mut(&id.request).expect(open).finish(id.index, finish, &mut self.counters);
        // A client that has its reply finds the slot idle.
        self.show_status();
        self.requests.get_mut(&id.request).expect(open).report(done);
        self.requests.retain(|_, request| !request.is_over());
    }

    pub fn show_status(&self) {
        let (sched, mut status) = (&self.target.sched, self.status.lock().unwrap_or_else(PoisonError::into_inner));
        status.slots.clear();
        status.slots.extend(sched.slots().iter().map(|slot| SlotStatus {
            tokens: slot.tokens.len(),
            running: slot.sequence.map(|id| (id.request.0, self.requests[&id.request].timings(id.index))),
        }));
        (status.queued, status.usage) = (sched.queued(), sched.cache.usage());
        let encoded_images = self.encoder.as_ref().map_or(0, |encoder| encoder.encoded);
        status.counters = Counters { preemptions: sched.preemptions, encoded_images, ..self.counters };
    }
}
