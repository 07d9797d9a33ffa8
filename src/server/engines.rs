//! The engines behind one port, whose slots are numbered through.

use std::sync::{Arc, Mutex, PoisonError};

use super::Settings;
use crate::engine::{Engine, Event, Request, Status, Submission, Timings};
use crate::error::{Result, bail};

pub struct Engines {
    engines: Vec<Engine>,
    tasks: Mutex<Vec<Option<Task>>>,
}

/// The request that a slot serves or last served.
#[derive(Clone)]
pub(super) struct Task {
    pub id: u64,
    pub settings: Arc<Settings>,
    pub timings: Timings,
    pub has_new_line: bool,
}

impl Engines {
    /// They run one model, and there is at least one.
    pub fn new(engines: Vec<Engine>) -> Self {
        Self { tasks: Mutex::new(vec![None; engines.iter().map(Engine::slots).sum()]), engines }
    }

    /// For what is the same on all of them.
    pub(super) fn first(&self) -> &Engine {
        &self.engines[0]
    }

    /// The most tokens in a sequence on any of them.
    pub(super) fn context(&self) -> usize {
        self.engines.iter().map(Engine::context).min().unwrap_or_default()
    }

    pub(super) fn slots(&self) -> usize {
        self.engines.iter().map(Engine::slots).sum()
    }

    /// The engine that has a slot, and the slot's number there.
    pub(super) fn locate(&self, slot: usize) -> Result<(&Engine, usize)> {
        let mut local = slot;
        for engine in &self.engines {
            match local.checked_sub(engine.slots()) {
                Some(beyond) => local = beyond,
                None => return Ok((engine, local)),
            }
        }
        bail!("Invalid slot ID {slot}: id_slot must be from 0 to {}", self.slots() - 1)
    }

    /// In the order of their slots.
    pub(super) fn statuses(&self) -> Vec<Status> {
        self.engines.iter().map(Engine::status).collect()
    }

    /// The number of the first slot of the engine that is to serve a request.
    fn route(&self, request: &Request) -> Result<usize> {
        if let Some(slot) = request.slot {
            return Ok(slot - self.locate(slot)?.1);
        }
        let statuses = self.statuses();
        let load = |status: &Status| status.queued + status.slots.iter().filter(|slot| slot.running.is_some()).count();
        let best = statuses.iter().enumerate().min_by_key(|(_, status)| (status.failure.is_some(), load(status)));
        Ok(self.engines[..best.map_or(0, |(index, _)| index)].iter().map(Engine::slots).sum())
    }

    /// As [`Engine::submit`], with slots under their global numbers.
    pub(super) fn submit(
        &self,
        mut request: Request,
        mut sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<Submission> {
        let first = self.route(&request)?;
        request.slot = request.slot.map(|slot| slot - first);
        self.locate(first)?.0.submit(request, move |mut event| {
            if let Event::Progress { timings, .. } | Event::Token { timings, .. } | Event::Done { timings, .. } =
                &mut event
            {
                timings.slot += first;
            }
            sink(event);
        })
    }

    pub(super) fn task(&self, slot: usize) -> Option<Task> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)[slot].clone()
    }

    pub(super) fn note(&self, task: Task) {
        let slot = task.timings.slot;
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)[slot] = Some(task);
    }

    /// Ends every request and writes the disk tiers.
    pub(super) fn stop(&self) {
        std::thread::scope(|scope| self.engines.iter().for_each(|engine| drop(scope.spawn(|| engine.stop()))));
    }
}
