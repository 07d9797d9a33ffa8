//! Steps in flight, and what they give back.

use std::borrow::Cow;
use std::sync::Arc;

use crate::Token;
use crate::error::{Context, Result};
use crate::program::{RowBlock, Step};

/// The most steps in flight on one loaded program.
pub const IN_FLIGHT: usize = 2;

/// A step in flight. Its pages stay in use until the ticket is redeemed.
#[must_use]
pub struct Ticket {
    /// Which of the backend's sets of result buffers the step has.
    pub(super) turn: usize,
}

pub struct Results<'a> {
    /// `[outputs][vocabulary]`
    pub logits: &'a mut [f32],
    /// One for each output if any wants a token, a draw or a score, and otherwise none.
    pub summaries: Vec<Summary>,
    /// One for each of [`Step::hidden`]. They stay on the device.
    pub hidden: Vec<Arc<dyn RowBlock>>,
}

/// A row of logits in three words, as the GPU kernels write them.
#[derive(Debug, Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Summary {
    /// The token with the largest logit, a tie going to the lower; or the one that was drawn.
    pub best: u32,
    /// The logarithm of the sum of the logits' exponentials. A logit less this is a log-probability.
    pub log_total: f32,
    /// The log-probability of the token that is scored, if one is.
    pub score: f32,
}

impl Summary {
    pub fn of_drawn(token: Token) -> Self {
        Self { best: token.0, ..Self::default() }
    }
}

/// What a backend keeps for each step in flight.
pub struct InFlight<T>([Option<T>; IN_FLIGHT]);

impl<T> Default for InFlight<T> {
    fn default() -> Self {
        Self([const { None }; IN_FLIGHT])
    }
}

impl<T> InFlight<T> {
    /// The first that is free, so steps that are run one at a time all have the same.
    pub fn next_turn(&self) -> Result<usize> {
        self.0.iter().position(Option::is_none).context(|| format!("{IN_FLIGHT} steps are in flight already"))
    }

    pub fn insert(&mut self, turn: usize, step: T) -> Ticket {
        self.0[turn] = Some(step);
        Ticket { turn }
    }

    pub fn remove(&mut self, ticket: &Ticket) -> T {
        self.0[ticket.turn].take().expect("a ticket is redeemed where it was issued")
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten()
    }
}

struct Finished {
    /// Set once a later step needs the place where they were computed.
    logits: Option<Vec<f32>>,
    summaries: Vec<Summary>,
    hidden: Vec<Arc<dyn RowBlock>>,
}

/// The tickets of a backend that has finished a step by the time that `submit` returns. In each call, `logits` are
/// those of the step that it computed last.
#[derive(Default)]
pub struct Synchronous {
    steps: InFlight<Finished>,
    last_summaries: Vec<Summary>,
    redeemed: Vec<f32>,
}

impl Synchronous {
    /// Gives the step to compute, with its chained tokens filled in.
    pub fn begin<'a>(&mut self, step: &'a Step, logits: &[f32]) -> Result<Cow<'a, Step>> {
        self.steps.next_turn()?;
        for earlier in self.steps.iter_mut() {
            earlier.logits.get_or_insert_with(|| logits.to_vec());
        }
        let mut filled = Cow::Borrowed(step);
        for chained in &step.chained {
            let summary = self.last_summaries.get(chained.output).context(|| "the step before wanted no such token")?;
            filled.to_mut().tokens[chained.row] = Token(summary.best);
        }
        Ok(filled)
    }

    pub fn end(&mut self, summaries: Vec<Summary>, hidden: Vec<Arc<dyn RowBlock>>) -> Result<Ticket> {
        self.last_summaries.clone_from(&summaries);
        Ok(self.steps.insert(self.steps.next_turn()?, Finished { logits: None, summaries, hidden }))
    }

    pub fn redeem<'a>(&'a mut self, ticket: Ticket, logits: &'a mut [f32]) -> Results<'a> {
        let Finished { logits: set_aside, summaries, hidden } = self.steps.remove(&ticket);
        let Some(set_aside) = set_aside else { return Results { logits, summaries, hidden } };
        self.redeemed = set_aside;
        Results { logits: &mut self.redeemed, summaries, hidden }
    }
}
