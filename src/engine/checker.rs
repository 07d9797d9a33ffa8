//! Follows a completion's grammar on a thread of its own, so that a slow one holds up no other request.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::sample::{Proposal, Sampled, Sampler};
use crate::sched::SequenceId;

/// Wakes the engine for a sequence that may be waiting for a verdict.
pub type OnChecked = Arc<dyn Fn(SequenceId) + Send + Sync>;

/// The lexer recurses along a pattern. Only touched pages are committed.
const STACK_BYTES: usize = 64 << 20;

/// A sampler, and what its [`Sampler::check`] gave.
pub type Verdict = (Box<Sampler>, Result<Option<Sampled>>);

/// Dropping it ends the thread, once that has finished its token.
pub struct Checker {
    proposals: Sender<(Box<Sampler>, Proposal)>,
    verdicts: Receiver<Verdict>,
}

impl Checker {
    pub fn start(id: SequenceId, on_checked: OnChecked) -> Result<Self> {
        let (proposals, inbox) = mpsc::channel::<(Box<Sampler>, Proposal)>();
        let (outbox, verdicts) = mpsc::channel();
        let work = move || {
            for (mut sampler, proposal) in inbox {
                let check = std::panic::AssertUnwindSafe(|| sampler.check(proposal));
                let outcome = std::panic::catch_unwind(check).unwrap_or_else(|_| Err(crashed()));
                let _ = outbox.send((sampler, outcome));
                on_checked(id);
            }
        };
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        thread
            .spawn(work)
            .map_err(|error| Error::system(format_args!("cannot start a thread for the grammar: {error}")))?;
        Ok(Self { proposals, verdicts })
    }

    pub fn submit(&self, sampler: Box<Sampler>, proposal: Proposal) -> Result<()> {
        self.proposals.send((sampler, proposal)).map_err(|_| crashed())
    }

    /// The verdict, if it comes within this time. In any case [`OnChecked`] is called after it.
    pub fn wait(&self, patience: Duration) -> Result<Option<Verdict>> {
        match self.verdicts.recv_timeout(patience) {
            Ok(verdict) => Ok(Some(verdict)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(crashed()),
        }
    }
}

fn crashed() -> Error {
    Error::system("the grammar's thread has crashed")
}
