//! A model or head that follows the target in a cache of its own.

use super::steering::{Growing, ModelCosts};
use crate::Token;
use crate::backend::Results;
use crate::engine::runner::ModelRunner;
use crate::error::Result;
use crate::program::{RowBlock, Want};
use crate::sched::{Scheduler, SequenceId};

/// One that is far behind computes about this many rows, and then the target takes a step without it.
pub const CATCH_UP_ROWS: usize = 1024;

/// What a guess needs of an output: its best token, with that token's logit and the total.
pub const GUESS: Want = Want::Score { token: Token(0), shortlist: 1 };

/// Rows that the target has computed for good.
#[derive(Clone)]
pub struct Computed {
    pub id: SequenceId,
    pub cells: std::ops::Range<usize>,
    /// One for each of [`Follower::taps`], starting at the first cell. They may go on beyond the last.
    pub taps: Vec<std::sync::Arc<dyn RowBlock>>,
    /// The token that was sampled last.
    pub sampled: Token,
}

/// What a round of a follower has run.
#[derive(Default)]
pub struct Effort {
    pub steps: usize,
    pub rows: usize,
}

/// An error is that of a step, and leaves it in flight.
pub trait Follower: Send {
    /// As `--spec-type` names it.
    fn name(&self) -> &'static str;

    fn costs(&self) -> ModelCosts;

    /// The most guesses that it can make at once.
    fn longest(&self) -> usize {
        usize::MAX
    }

    /// The outputs that it needs of the target's steps.
    fn taps(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Takes the rows of the target's last step.
    fn absorb(&mut self, _runner: &mut ModelRunner, _target: &Scheduler, _rows: Vec<Computed>) {}

    /// Takes up and ends the same sequences as the target. With `may_run`, it first computes what it owes those that end.
    fn follow(&mut self, runner: &mut ModelRunner, target: &Scheduler, may_run: bool) -> Result<()>;

    /// Catches up as far as is due, and grows these drafts.
    fn grow(&mut self, runner: &mut ModelRunner, target: &Scheduler, drafts: &mut [Growing]) -> Result<Effort>;
}

/// The likeliest column of an output that wanted [`GUESS`], and its probability.
pub fn best(results: &Results, output: usize, width: usize) -> (usize, f32) {
    let summary = results.summaries[output];
    let column = summary.best as usize;
    (column, (results.logits[output * width + column] - summary.log_total).exp())
}
