//! Where drafts come from: the context itself, and a head or small model that follows the target.
//!
//! The target samples every token as it would without drafts, and a draft counts only where it is that token. So
//! drafts change the speed and never the output.

mod backlog;
mod costs;
mod follower;
mod head;
mod ngram;
mod odds;
pub mod options;
mod small_model;
mod steering;
pub mod synthetic;
mod vocabulary;

use std::time::{Duration, Instant};

pub use follower::{Computed, Follower};
pub use head::HeadFollower;
pub use options::{DraftOptions, MAX_DRAFT};
pub use small_model::{SmallModel, check_vocabularies};
pub use synthetic::Synthetic;

use self::steering::{Growing, ModelCosts, Steering};
use super::runner::ModelRunner;
use crate::error::{Error, Result};
use crate::sched::{Scheduler, SequenceId};

/// A round with more rows than this for each draft has been catching up, and its time is not the usual one.
const USUAL_ROWS: usize = 40;

pub struct Drafter {
    pub model: Option<(ModelRunner, Box<dyn Follower>)>,
    /// Those of [`Synthetic::chances`], or none if the target decides.
    pub chances: Vec<f64>,
    steering: Steering,
    longest_from_context: usize,
    longest_from_model: usize,
    least: usize,
    context: usize,
    /// A step of the model has failed. It drafts again once no request is running.
    is_resting: bool,
}

impl Drafter {
    pub fn new(
        options: &DraftOptions,
        model: Option<(ModelRunner, Box<dyn Follower>)>,
        chances: Vec<f64>,
        context: usize,
        is_on_host: bool,
    ) -> Self {
        let follower = model.as_ref().map(|(_, follower)| follower);
        Self {
            steering: Steering::new(options, follower.map_or_else(ModelCosts::default, |follower| follower.costs())),
            longest_from_context: options.longest_from_context(is_on_host),
            longest_from_model: follower
                .map_or(0, |follower| follower.longest().min(options.longest_from_model(is_on_host))),
            least: options.least.min(follower.map_or(usize::MAX, |follower| follower.longest())),
            model,
            chances,
            context,
            is_resting: false,
        }
    }

    pub fn is_on(&self) -> bool {
        self.longest_from_context > 0 || self.model.is_some()
    }

    /// As `--spec-type` names them.
    pub fn kinds(&self) -> String {
        let context = (self.longest_from_context > 0).then_some(options::NGRAM);
        let kinds: Vec<_> =
            context.into_iter().chain(self.model.as_ref().map(|(_, follower)| follower.name())).collect();
        if kinds.is_empty() { "none".into() } else { kinds.join(",") }
    }

    /// The outputs that it needs of the target's steps.
    pub fn taps(&self) -> Vec<&'static str> {
        self.model.as_ref().filter(|_| !self.is_resting).map_or_else(Vec::new, |(_, follower)| follower.taps())
    }

    /// Takes the rows of the target's last step, before any of their sequences is ended.
    pub fn absorb(&mut self, target: &Scheduler, rows: Vec<Computed>) {
        if let Some((runner, follower)) = &mut self.model {
            follower.absorb(runner, target, rows);
        }
    }

    /// The target has taken this long for a step without prompts.
    pub fn note_step(&mut self, rows: usize, time: Duration) {
        self.steering.target.note(rows, time.as_secs_f64());
    }

    /// Has the model's cache take up and end the same sequences as the target's.
    pub fn follow(&mut self, target: &Scheduler) -> Result<()> {
        while let Some((runner, follower)) = &mut self.model
            && let Err(error) = follower.follow(runner, target, !self.is_resting)
        {
            self.rest(error)?;
        }
        self.is_resting &= target.slots().iter().any(|slot| slot.sequence.is_some());
        Ok(())
    }

    /// Gives the target drafts for these sequences, each with the most that its request allows.
    pub fn propose(&mut self, target: &mut Scheduler, wanted: &[(SequenceId, usize)]) -> Result<()> {
        let ids: Vec<_> = wanted.iter().map(|&(id, _)| id).collect();
        let may_draft = self.steering.begin(&ids);
        let mut growing = Vec::new();
        for &(id, room) in wanted.iter().filter(|_| may_draft) {
            let Some(tokens) = target.draftable(id) else { continue };
            let room = room.min(self.context - 1 - tokens.len()).min((target.draft_rows() / ids.len()).max(self.least));
            self.steering.review(id, tokens);
            let repeated = ngram::repeat(tokens, room.min(self.longest_from_context));
            let choice =
                self.steering.choose_from_context(id, if repeated.len() >= self.least { &repeated } else { &[] });
            let most = if self.is_resting { 0 } else { room.min(self.longest_from_model) };
            match self.steering.plan_model(id, most, choice) {
                Some(draft) => growing.push(draft),
                None => target.propose(id, repeated[..choice.length].iter().map(|guess| guess.token).collect()),
            }
        }
        let step_seconds = self.grow(target, &mut growing)?;
        for draft in growing {
            let id = draft.id;
            let tokens = self.steering.trim(draft);
            if tokens.len() >= self.least {
                target.propose(id, tokens);
            }
        }
        if let Some(seconds) = step_seconds {
            self.steering.note_model(seconds);
        }
        Ok(())
    }

    /// Whether the context has a draft that would pay for one of the sequences in flight. It learns as [`Self::propose`] does.
    pub fn would_propose(&mut self, target: &Scheduler) -> bool {
        let ids: Vec<_> = target.in_flight().collect();
        if !self.is_on() || !self.steering.begin(&ids) {
            return false;
        }
        let mut would = false;
        for id in ids {
            let tokens = target.tokens(id);
            self.steering.review(id, tokens);
            let repeated = ngram::repeat(tokens, self.longest_from_context);
            would |= repeated.len() >= self.least && self.steering.choose_from_context(id, &repeated).length > 0;
        }
        would
    }

    /// Returns the time of one of the model's steps, if this round shows it.
    fn grow(&mut self, target: &Scheduler, drafts: &mut [Growing]) -> Result<Option<f64>> {
        let Some((runner, follower)) = self.model.as_mut().filter(|_| !self.is_resting) else { return Ok(None) };
        let start = Instant::now();
        match follower.grow(runner, target, drafts) {
            Ok(effort) if (1..=USUAL_ROWS * drafts.len()).contains(&effort.rows) => {
                Ok(Some(start.elapsed().as_secs_f64() / effort.steps as f64))
            }
            Ok(_) => Ok(None),
            Err(error) => self.rest(error).map(|()| None),
        }
    }

    /// If the model's device still answers, a failed step costs only speed.
    fn rest(&mut self, error: Error) -> Result<()> {
        let (runner, _) = self.model.as_mut().expect("only a model can fail");
        runner.tiers.probe().map_err(|_| error.clone())?;
        tracing::warn!("the draft model rests until the server is idle: {error}");
        runner.sched.end_speculation();
        runner.sched.fail_step();
        self.is_resting = true;
        runner.perform()
    }
}
