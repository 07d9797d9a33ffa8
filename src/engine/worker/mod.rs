//! The engine's thread: commands, then drafts, then a step, then sampling, round and round.

mod ahead;
mod step;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::command::{Command, SlotCommand, Snapshots, Submitter};
use super::draft::Drafter;
use super::embedder::{Embedder, InputId};
use super::generation::Generation;
use super::images::ImageQueue;
use super::prefill::PrefillBudget;
use super::readout::{Delivery, Readout};
use super::request::{Finish, Request};
use super::runner::{ModelRole, ModelRunner};
use super::shared_cache::SharedCache;
use super::status::{Counters, SlotStatus, Status, stopping};
use crate::Token;
use crate::cache::SlotId;
use crate::error::{Error, Result};
use crate::gguf::MappedFile;
use crate::program::Step;
use crate::sample::{Params, Sampler};
use crate::sched::{RequestId, SequenceId};
use crate::text::Tokenizer;

pub struct Worker {
    target: ModelRunner,
    pub shared_cache: Arc<SharedCache>,
    drafter: Drafter,
    images: Option<ImageQueue>,
    embedder: Option<Embedder>,
    submitter: Submitter,
    /// All that the models' weights are read from.
    files: Vec<Arc<MappedFile>>,
    prefill: PrefillBudget,
    tokenizer: Arc<Tokenizer>,
    context: usize,
    requests: HashMap<RequestId, Generation>,
    /// Commands that wait for a slot to be idle.
    deferred: Vec<(SlotId, SlotCommand)>,
    counters: Counters,
    status: Arc<Mutex<Status>>,
    /// A copy of logits that several completions sample from.
    shared_logits: Vec<f32>,
    running: bool,
}

impl Worker {
    pub fn new(
        target: ModelRunner,
        drafter: Drafter,
        images: Option<ImageQueue>,
        embedder: Option<Embedder>,
        files: Vec<Arc<MappedFile>>,
        submitter: Submitter,
        context: usize,
    ) -> Self {
        let worker = Self {
            prefill: PrefillBudget::new(target.sched.prefill_rows),
            target,
            shared_cache: Arc::new(SharedCache::new()),
            drafter,
            images,
            embedder,
            files,
            tokenizer: submitter.tokenizer.clone(),
            context,
            requests: HashMap::new(),
            deferred: Vec::new(),
            counters: Counters::default(),
            status: submitter.status.clone(),
            submitter,
            shared_logits: Vec::new(),
            running: true,
        };
        worker.show_status();
        worker
    }

    /// In the order of [`ModelRole::ALL`].
    pub fn runners(&mut self) -> impl Iterator<Item = &mut ModelRunner> {
        std::iter::once(&mut self.target).chain(self.drafter.model.as_mut().map(|(runner, _)| runner))
    }

    fn runner(&mut self, role: ModelRole) -> &mut ModelRunner {
        self.runners().nth(role as usize).expect("only a loaded model is asked for")
    }

    /// Returns the runners, unless it has failed.
    pub fn run(mut self, inbox: &Receiver<Command>) -> Option<Vec<ModelRunner>> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.serve(inbox)));
        self.shared_cache.close();
        let crashed = |_| check_files(&self.files).and(Err(Error::system("the engine has crashed")));
        if let Err(error) = outcome.unwrap_or_else(crashed) {
            let error = Error::system(format_args!("{error}: restart the server"));
            tracing::error!("{error}");
            self.status.lock().unwrap_or_else(PoisonError::into_inner).failure = Some(error.clone());
            for (_, request) in self.requests.drain() {
                request.abort(Some(error.clone()), &mut self.counters);
            }
            return None;
        }
        Some(std::iter::once(self.target).chain(self.drafter.model.map(|(runner, _)| runner)).collect())
    }

    fn serve(&mut self, inbox: &Receiver<Command>) -> Result<()> {
        let mut patience = None;
        while self.running {
            let wait = || patience.map_or_else(|| inbox.recv().ok(), |limit| inbox.recv_timeout(limit).ok());
            let first = self.shared_cache.lend(&mut self.target.sched.cache, wait);
            for command in first.into_iter().chain(inbox.try_iter()) {
                self.obey(command)?;
                self.run_deferred()?;
            }
            let has_encoded = self.embed()?;
            if self.drafter.is_on() {
                let wanted: Vec<_> = self.requests.iter().flat_map(|(&id, request)| request.draft_room(id)).collect();
                self.drafter.propose(&mut self.target.sched, &wanted)?;
                check_files(&self.files)?;
            }
            self.target.sched.prefill_rows = self.prefill.rows();
            let step = self.target.plan()?;
            self.note_admissions();
            self.show_status();
            let has_supplied = self.supply_images();
            let busy = has_encoded || has_supplied || step.is_some() || self.target.sched.is_transferring();
            if let Some(step) = step {
                let command = self.run_steps(step, inbox)?;
                self.run_deferred()?;
                if let Some(command) = command {
                    self.obey(command)?;
                    self.run_deferred()?;
                }
            }
            let writing = self.write_behind()?;
            patience = if busy { Some(Duration::ZERO) } else { writing };
        }
        for id in self.requests.keys().copied().collect::<Vec<_>>() {
            self.abort(id, Some(stopping()));
        }
        self.run_deferred()?;
        self.runners().try_for_each(ModelRunner::close)
    }

    /// Returns how soon to call again, unless all is written.
    fn write_behind(&mut self) -> Result<Option<Duration>> {
        let mut soonest = None;
        for runner in self.runners() {
            soonest = runner.write_behind()?.into_iter().chain(soonest).min();
        }
        Ok(soonest)
    }

    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Submit(job, generation) => {
                self.requests.insert(job.id, *generation);
                self.target.sched.submit(job);
            }
            Command::Embed(job) => self.embedder.as_mut().expect("the model embeds").submit(job),
            Command::Cancel(id) => self.abort(id, None),
            Command::Flush(reply) => _ = reply.send(self.flush()),
            Command::Slot(slot, command) => self.deferred.push((slot, command)),
            Command::Export(pages) => {
                for (role, page, reply) in pages {
                    let runner = self.runner(role);
                    let place = runner.sched.cache.place(page.blob);
                    runner.tiers.export(page.blob, page.group, place, move |bytes| drop(reply.send(bytes)));
                }
            }
            Command::Unpin(snapshots) => {
                for (runner, snapshot) in self.runners().zip(snapshots) {
                    runner.sched.cache.unpin(snapshot.pages().map(|page| page.blob));
                }
            }
            Command::Fetched(role, blob, bytes) => {
                let runner = self.runner(role);
                if runner.sched.cache.fetched(blob, bytes.is_some()) {
                    runner.tiers.ram.extend(bytes.map(|bytes| (blob, bytes)));
                }
            }
            Command::Checked(id) => self.resume(id),
            Command::Encoded(image, result) => {
                check_files(&self.files)?;
                let images = self.images.as_mut().expect("only its queue encodes an image");
                for (id, error) in images.receive(&image, result, &self.target.sched, &self.requests) {
                    self.abort(id, Some(error));
                }
                self.supply_images();
            }
            Command::Wake(parked, counters) => {
                self.counters = counters;
                for (runner, parked) in self.runners().zip(parked) {
                    runner.wake(parked)?;
                }
            }
            Command::Limit(sizes) => {
                for (runner, bytes) in self.runners().zip(sizes) {
                    runner.limit(bytes);
                }
            }
            Command::Stop => self.running = false,
        }
        Ok(())
    }

    /// Returns whether a sequence that has waited for an image can go on.
    fn supply_images(&mut self) -> bool {
        self.images.as_mut().is_some_and(|images| images.supply(&mut self.target.sched, &self.requests))
    }

    /// The status changes first, so that whoever has the answer also sees its effect.
    fn obey_on_idle(&mut self, slot: SlotId, command: SlotCommand) {
        match command {
            SlotCommand::Erase(reply) => {
                let held: Vec<usize> = self.runners().map(|runner| runner.sched.erase(slot)).collect();
                self.show_status();
                let _ = reply.send(held[0]);
            }
            SlotCommand::Snapshot(reply) => {
                let snapshots = self.snapshots(slot);
                self.show_status();
                let _ = reply.send(snapshots);
            }
            SlotCommand::Restore(snapshots, reply) => {
                for (runner, snapshot) in self.runners().zip(snapshots) {
                    runner.tiers.ram.extend(runner.sched.restore(slot, snapshot));
                }
                self.show_status();
                let _ = reply.send(());
            }
        }
    }

    fn snapshots(&mut self, slot: SlotId) -> Snapshots {
        let tokens = self.target.sched.slots()[slot.0].tokens.clone();
        let namespace = self.target.sched.slots()[slot.0].namespace;
        if self.target.sched.cache.find(namespace, &tokens, tokens.len()).cells < tokens.len() {
            return Err((namespace, tokens));
        }
        Ok(self.runners().map(|runner| runner.sched.cache.snapshot(namespace, &tokens)).collect())
    }

    fn abort(&mut self, id: RequestId, error: Option<Error>) {
        for input in self.embedder.as_mut().map(|embedder| embedder.abort(id, error.clone())).unwrap_or_default() {
            self.abort(input, None);
        }
        if let Some(request) = self.requests.remove(&id) {
            self.target.sched.cancel(id);
            request.abort(error, &mut self.counters);
        }
    }

    /// Forgets everything in every tier, unless a request is open.
    fn flush(&mut self) -> bool {
        if !self.requests.is_empty() {
            return false;
        }
        for ModelRunner { sched, .. } in self.runners() {
            for slot in 0..sched.slots().len() {
                sched.erase(SlotId(slot));
            }
            sched.cache.retain(std::iter::empty());
        }
        true
    }

    /// Leaves no cache action undone.
    fn run_deferred(&mut self) -> Result<()> {
        self.drafter.follow(&self.target.sched)?;
        check_files(&self.files)?;
        loop {
            self.runners().try_for_each(ModelRunner::perform)?;
            let slots = self.target.sched.slots();
            let Some(index) = self.deferred.iter().position(|(slot, _)| slots[slot.0].sequence.is_none()) else {
                return Ok(());
            };
            let (slot, command) = self.deferred.remove(index);
            self.obey_on_idle(slot, command);
        }
    }

    fn note_admissions(&mut self) {
        for (id, admission) in self.target.sched.take_admissions() {
            let served = self.requests.get_mut(&id.request).expect("an admitted request is open").admit(id, admission);
            self.status.lock().unwrap_or_else(PoisonError::into_inner).note(served);
        }
    }

    /// Starts more of a decoder's inputs, or runs a step of an encoder and returns true.
    fn embed(&mut self) -> Result<bool> {
        let Some(embedder) = &mut self.embedder else { return Ok(false) };
        if let Some((step, inputs)) = embedder.plan() {
            let start = Instant::now();
            let backend = &mut self.target.tiers.backend;
            let compute = || Ok(backend.compute(&step)?.hidden[0].to_host()?.into_owned());
            let result: Result<Vec<f32>> = self.shared_cache.lend(&mut self.target.sched.cache, compute);
            check_files(&self.files)?;
            let states = match result {
                Ok(states) => states,
                Err(error) => return self.fail_encoder_step(&inputs, error).map(|()| true),
            };
            self.counters.steps += 1;
            self.counters.sequences_in_steps += inputs.len() as u64;
            self.counters.prompt_tokens += step.tokens.len() as u64;
            self.counters.prompt_time += start.elapsed();
            // A client that has its reply finds this step counted.
            self.show_status();
            let embedder = self.embedder.as_mut().expect("it planned this step");
            return embedder.complete(&step, &inputs, &states).map(|()| true);
        }
        for (batch, error) in embedder.collect()? {
            self.abort(batch, Some(error));
        }
        let slots = self.target.sched.slots().len();
        while let Some(embedder) = &mut self.embedder
            && let Some((input_id, input, adapters)) = embedder.next_for_decoder(slots)
        {
            let id = self.submitter.next_id();
            let delivery = Delivery::default();
            let readout = Some(Readout::hidden(embedder.pooling, input.tokens.len(), delivery.clone()));
            let events = embedder.follow(input_id, id, delivery);
            let sampler = Sampler::new(&Params::default(), &self.tokenizer, None, &[])?;
            let request = Request {
                max_tokens: Some(0),
                readout,
                adapters: Some(adapters),
                ..Request::new(input.tokens, sampler)
            };
            let sink = Box::new(move |event| drop(events.send(event)));
            self.obey(self.submitter.command(id, request, sink, Arc::default()))?;
        }
        Ok(false)
    }

    /// As [`Self::fail_step`]. An encoder has no pages, so the device is asked for a step of one token.
    fn fail_encoder_step(&mut self, inputs: &[InputId], error: Error) -> Result<()> {
        let mut probe = Step::default();
        probe.push(&[Token(0)], 0, Vec::new(), None, 0);
        self.target.tiers.backend.compute(&probe).map_err(|_| error.clone())?;
        tracing::error!("{error}");
        for input in inputs {
            self.abort(input.batch, Some(Error::system(&error)));
        }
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

    fn show_status(&self) {
        let sched = &self.target.sched;
        let mut status = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        status.slots.clear();
        status.slots.extend(sched.slots().iter().map(|slot| SlotStatus {
            tokens: slot.tokens.len(),
            running: slot.sequence.map(|id| (id.request.0, self.requests[&id.request].timings(id.index))),
        }));
        status.queued = sched.queued() + self.embedder.as_ref().map_or(0, Embedder::waiting);
        status.usage = sched.cache.usage();
        let encoded_images = self.images.as_ref().map_or(0, |images| images.encoded);
        status.counters = Counters { preemptions: sched.preemptions, encoded_images, ..self.counters };
    }
}

/// Nothing that a step has computed may be sent or stored before this.
pub fn check_files(files: &[Arc<MappedFile>]) -> Result<()> {
    files.iter().try_for_each(|file| file.check())
}
