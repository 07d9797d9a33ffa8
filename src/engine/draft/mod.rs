//! Where drafts come from: the context itself, or a small model that follows the target in a cache of its own.
//!
//! The target samples every token as it would without drafts, and a draft counts only where it is that token. So
//! drafts change the speed and never the output.

mod ngram;
pub mod synthetic;

pub use synthetic::Synthetic;

use super::runner::{ModelRunner, run};
use crate::Token;
use crate::error::{Error, Result, ensure};
use crate::sched::{Outcome, Scheduler, SequenceId};
use crate::text::Tokenizer;

/// The most tokens in one draft.
pub const MAX_DRAFT: usize = 64;
const DEFAULT_MODEL_DRAFT: usize = 8;
const DEFAULT_NGRAM_DRAFT: usize = 32;
/// A draft model that is far behind computes about this many rows, and then the target takes a step without it.
const CATCH_UP_ROWS: usize = 1024;
/// Relatives pad their vocabularies differently.
const VOCABULARY_SLACK: usize = 128;

#[derive(Debug, Clone, Default)]
pub struct DraftOptions {
    pub ngram: bool,
    /// The longest draft.
    pub most: Option<usize>,
    /// Shorter drafts are not checked.
    pub least: usize,
    /// A draft model stops before a token to which it gives less than this.
    pub least_probability: f32,
    pub synthetic: Option<Synthetic>,
}

impl DraftOptions {
    /// The longest draft that can occur.
    pub fn longest(&self, with_model: bool) -> usize {
        let default = if self.ngram { DEFAULT_NGRAM_DRAFT } else { DEFAULT_MODEL_DRAFT };
        if self.ngram || with_model { self.most.unwrap_or(default) } else { 0 }
    }
}

/// How long a completion's next draft may be. It doubles after a draft that was all right, and otherwise falls
/// half way to what was accepted.
#[derive(Debug, Clone, Copy)]
pub struct DraftLength(pub usize);

impl Default for DraftLength {
    fn default() -> Self {
        Self(3)
    }
}

impl DraftLength {
    pub fn note(&mut self, drafted: usize, accepted: usize) {
        self.0 = if accepted == drafted { self.0.max(2 * drafted) } else { (drafted + accepted).div_ceil(2) };
    }
}

pub fn check_vocabularies(target: &Tokenizer, draft: &Tokenizer) -> Result<()> {
    let sizes = [target.vocab_size(), draft.vocab_size()];
    let remedy = "use a draft model of the same family";
    ensure!(
        sizes[0].abs_diff(sizes[1]) <= VOCABULARY_SLACK,
        "its vocabulary has {} tokens, not {}: {remedy}",
        sizes[1],
        sizes[0]
    );
    // Relatives also name their spare control tokens differently.
    let differs = |&token: &Token| {
        !target.is_control(token) && !draft.is_control(token) && target.piece(token, true) != draft.piece(token, true)
    };
    let different = (0..sizes[0].min(sizes[1]) as u32).map(Token).find(differs);
    ensure!(different.is_none(), "its vocabulary differs at token {}: {remedy}", different.map_or(0, |token| token.0));
    Ok(())
}

pub struct Drafter {
    pub options: DraftOptions,
    pub model: Option<ModelRunner>,
    /// The tokens that both models know.
    pub vocabulary: usize,
    pub context: usize,
    /// Those of [`Synthetic::chances`], or none if the target decides.
    pub chances: Vec<f64>,
    /// A step of the model has failed. It drafts again once no request is running.
    pub is_resting: bool,
}

/// A draft model's draft as it grows.
struct Growing {
    id: SequenceId,
    most: usize,
    tokens: Vec<Token>,
}

impl Drafter {
    pub fn is_on(&self) -> bool {
        self.options.ngram || self.model.is_some()
    }

    pub fn kinds(&self) -> &'static str {
        match (self.options.ngram, &self.model) {
            (false, None) => "none",
            (false, Some(_)) => "draft-simple",
            (true, None) => "ngram-simple",
            (true, Some(_)) => "ngram-simple,draft-simple",
        }
    }

    /// Has the draft model's cache take up and end the same sequences as the target's.
    pub fn follow(&mut self, target: &Scheduler) {
        for runner in self.model.iter_mut() {
            runner.sched.follow(target);
        }
        self.is_resting &= target.slots().iter().any(|slot| slot.sequence.is_some());
    }

    /// Gives the target drafts for these sequences: each with its draft_length, and the most that its request allows.
    pub fn propose(
        &mut self,
        target: &mut Scheduler,
        wanted: impl Iterator<Item = (SequenceId, DraftLength, usize)>,
    ) -> Result<()> {
        let DraftOptions { ngram, most, least, .. } = self.options;
        let mut growing = Vec::new();
        for (id, DraftLength(draft_length), room) in wanted {
            let Some(tokens) = target.draftable(id) else { continue };
            let room = room.min(self.context - 1 - tokens.len());
            let limit = |default: usize| draft_length.max(least).min(most.unwrap_or(default)).min(room);
            let repeated = if ngram { ngram::repeat(tokens, limit(DEFAULT_NGRAM_DRAFT)) } else { Vec::new() };
            if repeated.len() >= least.max(1) {
                target.propose(id, repeated);
            } else if limit(DEFAULT_MODEL_DRAFT) >= least.max(1) {
                growing.push(Growing { id, most: limit(DEFAULT_MODEL_DRAFT), tokens: Vec::new() });
            }
        }
        self.grow(target, &mut growing)?;
        for draft in growing.into_iter().filter(|draft| draft.tokens.len() >= least) {
            target.propose(draft.id, draft.tokens);
        }
        Ok(())
    }

    /// If the draft model's device still answers, a failed step costs only speed.
    fn rest(&mut self, error: Error) -> Result<()> {
        let runner = self.model.as_mut().expect("only a model can fail");
        runner.tiers.probe().map_err(|_| error.clone())?;
        tracing::warn!("the draft model rests until the server is idle: {error}");
        runner.sched.end_speculation();
        runner.sched.fail_step();
        self.is_resting = true;
        runner.perform()
    }

    /// Lets the draft model catch up, by one step at least, and continue each draft greedily.
    fn grow(&mut self, target: &Scheduler, drafts: &mut [Growing]) -> Result<()> {
        let Some(runner) = self.model.as_mut().filter(|_| !self.is_resting) else { return Ok(()) };
        let vocabulary = self.vocabulary;
        let width = runner.vocabulary;
        let least_probability = self.options.least_probability;
        let mut behind: Vec<_> = drafts.iter().map(|draft| draft.id).collect();
        // Returns the token to go on from, if the draft is to grow further.
        let mut take = |id: SequenceId, logits: &[f32]| {
            let draft = drafts.iter_mut().find(|draft| draft.id == id)?;
            let (best, top) = logits[..vocabulary].iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1))?;
            let probability = || logits.iter().map(|logit| (logit - top).exp()).sum::<f32>().recip();
            let token =
                (least_probability <= 0.0 || probability() >= least_probability).then_some(Token(best as u32))?;
            draft.tokens.push(token);
            (draft.tokens.len() < draft.most).then_some((id, token))
        };

        runner.sched.follow(target);
        let mut next = Vec::new();
        let mut rows = 0;
        loop {
            let step = runner.plan()?;
            let moved = step.is_some() || runner.sched.is_transferring();
            if let Some(step) = step {
                rows += step.tokens.len();
                let logits = match run(&mut runner.tiers, step, width) {
                    Ok(logits) => logits,
                    Err(error) => return self.rest(error),
                };
                for Outcome { id, output, .. } in runner.sched.complete() {
                    behind.retain(|&other| other != id || output.is_none());
                    next.extend(output.and_then(|output| take(id, &logits[output * width..][..width])));
                }
            }
            if !moved || behind.is_empty() || rows >= CATCH_UP_ROWS {
                break;
            }
        }
        // Catching up may have preempted some, which `speculate` leaves out.
        while let (step, ids) = runner.sched.speculate(&next)
            && !ids.is_empty()
        {
            runner.perform()?;
            let logits = match run(&mut runner.tiers, step, width) {
                Ok(logits) => logits,
                Err(error) => return self.rest(error),
            };
            next = ids.into_iter().zip(logits.chunks(width)).filter_map(|(id, logits)| take(id, logits)).collect();
        }
        runner.sched.end_speculation();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn length_follows_acceptance() {
        let mut draft_length = DraftLength::default();
        let lengths = [(3, 3), (6, 6), (12, 2), (7, 0), (4, 0), (2, 0), (1, 0)].map(|(drafted, accepted)| {
            draft_length.note(drafted, accepted);
            draft_length.0
        });
        assert_eq!(lengths, [6, 12, 7, 4, 2, 1, 1]);
    }
}
