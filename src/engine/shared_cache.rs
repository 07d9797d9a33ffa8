//! Lets other threads read an engine's cache without waiting for a step, which may take seconds.
//!
//! The engine has no use for its cache while the device works or while it is idle, and for that time puts it here.

use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use crate::cache::{Cache, Config};

type Question = Box<dyn FnOnce(&Cache) + Send>;

pub struct SharedCache(Mutex<Loan>);

struct Loan {
    /// An empty one, unless the engine's is lent.
    cache: Cache,
    /// Present while the engine has its cache.
    waiting: Option<Vec<Question>>,
}

impl SharedCache {
    pub fn new() -> Self {
        let cache = Cache::new(Config::default(), 0);
        Self(Mutex::new(Loan { cache, waiting: Some(Vec::new()) }))
    }

    fn loan(&self) -> MutexGuard<'_, Loan> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens `cache` to questions while `work` runs.
    pub fn lend<T>(&self, cache: &mut Cache, work: impl FnOnce() -> T) -> T {
        let mut loan = self.loan();
        for question in loan.waiting.take().into_iter().flatten() {
            question(cache);
        }
        std::mem::swap(cache, &mut loan.cache);
        drop(loan);
        let result = work();
        let mut loan = self.loan();
        std::mem::swap(cache, &mut loan.cache);
        loan.waiting = Some(Vec::new());
        result
    }

    /// The engine has ended, and nobody is to wait for it.
    pub fn close(&self) {
        self.loan().waiting = None;
    }

    /// Returns the call that gives the answer, so that several engines can be asked at once.
    pub fn ask<T, Q>(&self, question: Q) -> impl FnOnce() -> T + use<T, Q>
    where
        T: Default + Send + 'static,
        Q: FnOnce(&Cache) -> T + Send + 'static,
    {
        let (reply, answer) = mpsc::channel();
        let question = move |cache: &Cache| drop(reply.send(question(cache)));
        match &mut *self.loan() {
            Loan { waiting: Some(waiting), .. } => waiting.push(Box::new(question)),
            Loan { cache, .. } => question(cache),
        }
        move || answer.recv().unwrap_or_default()
    }
}
