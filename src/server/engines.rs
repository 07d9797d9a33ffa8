//! The engines behind one port, whose slots are numbered through.

use std::sync::{Arc, Mutex, PoisonError};

use super::Settings;
use crate::Token;
use crate::cache::Namespace;
use crate::engine::{Engine, Event, Request, Status, Submission, Timings};
use crate::error::{Result, ensure};
use crate::fleet::{Claim, Policy, Router};

pub struct Engines {
    engines: Vec<Engine>,
    pub(super) router: Router,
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
    /// They run one model with as many slots each, and there is at least one.
    pub fn new(engines: Vec<Engine>, policy: Policy) -> Self {
        let tasks = Mutex::new(vec![None; engines.iter().map(Engine::slots).sum()]);
        Self { router: Router::new(policy, engines.len()), engines, tasks }
    }

    pub(super) fn all(&self) -> &[Engine] {
        &self.engines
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
        let each = self.first().slots();
        let last = self.slots() - 1;
        ensure!(slot <= last, "Invalid slot ID {slot}: id_slot must be from 0 to {last}");
        Ok((&self.engines[slot / each], slot % each))
    }

    /// In the order of their slots.
    pub(super) fn statuses(&self) -> Vec<Status> {
        self.engines.iter().map(Engine::status).collect()
    }

    /// Chooses the engine for a request by its first prompt, unless it asks for a slot.
    pub(super) fn route(
        &self,
        namespace: Namespace,
        prompts: &[Vec<Token>],
        settings: &Settings,
    ) -> Result<Arc<Claim>> {
        let pinned = settings.slot.map(|slot| self.locate(slot).map(|_| slot / self.first().slots())).transpose()?;
        Ok(self.router.route(&self.engines, namespace, &prompts[0], prompts.len() * settings.completions, pinned))
    }

    /// As [`Engine::submit`], with slots under their global numbers.
    pub(super) fn submit(
        &self,
        &Claim { replica, .. }: &Claim,
        mut request: Request,
        mut sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<Submission> {
        let first = replica * self.first().slots();
        request.slot = request.slot.map(|slot| slot - first);
        self.engines[replica].submit(request, move |mut event| {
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
}
