//! Where drafts come from: the context itself, or a small model that follows the target in a cache of its own.
//!
//! The target samples every token as it would without drafts, and a draft counts only where it is that token. So
//! drafts change the speed and never the output.

use super::lane::Lane;
use super::synthetic::Synthetic;
use crate::Token;
use crate::error::{Error, Result, ensure};
use crate::sched::{Outcome, Scheduler, SequenceId};
use crate::text::Tokenizer;

/// The most tokens in one draft.
pub const MAX_DRAFT: usize = 64;
const DEFAULT_MODEL_DRAFT: usize = 8;
const DEFAULT_NGRAM_DRAFT: usize = 32;
/// The context must end with this many tokens that it has had before; shorter repeats are mostly chance.
const LEAST_MATCH: usize = 4;
/// A repeat of this length is as sure as one can be, which also bounds the search.
const SURE_MATCH: usize = 32;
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
    pub(super) fn longest(&self, with_model: bool) -> usize {
        let default = if self.ngram { DEFAULT_NGRAM_DRAFT } else { DEFAULT_MODEL_DRAFT };
        if self.ngram || with_model { self.most.unwrap_or(default) } else { 0 }
    }
}

/// How long a completion's next draft may be. It doubles after a draft that was all right, and otherwise falls
/// half way to what was accepted.
#[derive(Debug, Clone, Copy)]
pub struct Pace(pub usize);

impl Default for Pace {
    fn default() -> Self {
        Self(3)
    }
}

impl Pace {
    pub fn note(&mut self, drafted: usize, accepted: usize) {
        self.0 = if accepted == drafted { self.0.max(2 * drafted) } else { (drafted + accepted).div_ceil(2) };
    }
}

pub fn check_vocabularies(target: &Tokenizer, draft: &Tokenizer) -> Result<()> {
    let (sizes, remedy) = ([target.vocab_size(), draft.vocab_size()], "use a draft model of the same family");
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

/// What followed the longest, and then the latest, earlier occurrence of the end of `tokens`. A short repeat earns
/// only a short draft.
fn repeat(tokens: &[Token], most: usize) -> Vec<Token> {
    let (mut length, mut next) = (LEAST_MATCH - 1, None);
    for end in (1..tokens.len()).rev().filter(|&end| tokens[end - 1] == tokens[tokens.len() - 1]) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(SURE_MATCH);
        let matched = pairs.take_while(|(a, b)| a == b).count();
        if matched > length {
            (length, next) = (matched, Some(end));
        }
        if length == SURE_MATCH {
            break;
        }
    }
    let most = if length < SURE_MATCH { most.min(length - 2) } else { most };
    let following = next.map_or(&[][..], |next| &tokens[next..]);
    following.iter().cycle().take(most).take_while(|token| !token.is_media()).copied().collect()
}

pub struct Drafter {
    pub options: DraftOptions,
    pub model: Option<Lane>,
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
        self.model.iter_mut().for_each(|lane| lane.sched.follow(target));
        self.is_resting &= target.slots().iter().any(|slot| slot.sequence.is_some());
    }

    /// Gives the target drafts for these sequences: each with its pace, and the most that its request allows.
    pub fn propose(
        &mut self,
        target: &mut Scheduler,
        wanted: impl Iterator<Item = (SequenceId, Pace, usize)>,
    ) -> Result<()> {
        let DraftOptions { ngram, most, least, .. } = self.options;
        let mut growing = Vec::new();
        for (id, Pace(pace), room) in wanted {
            let Some(tokens) = target.draftable(id) else { continue };
            let room = room.min(self.context - 1 - tokens.len());
            let limit = |default: usize| pace.max(least).min(most.unwrap_or(default)).min(room);
            let repeated = if ngram { repeat(tokens, limit(DEFAULT_NGRAM_DRAFT)) } else { Vec::new() };
            if repeated.len() >= least.max(1) {
                target.propose(id, repeated);
            } else if limit(DEFAULT_MODEL_DRAFT) >= least.max(1) {
                growing.push(Growing { id, most: limit(DEFAULT_MODEL_DRAFT), tokens: Vec::new() });
            }
        }
        self.grow(target, &mut growing)?;
        growing
            .into_iter()
            .filter(|draft| draft.tokens.len() >= least)
            .for_each(|draft| target.propose(draft.id, draft.tokens));
        Ok(())
    }

    /// If the draft model's device still answers, a failed step costs only speed.
    fn rest(&mut self, error: Error) -> Result<()> {
        let lane = self.model.as_mut().expect("only a model can fail");
        lane.tiers.probe().map_err(|_| error.clone())?;
        tracing::warn!("the draft model rests until the server is idle: {error}");
        lane.sched.end_speculation();
        lane.sched.fail_step();
        self.is_resting = true;
        lane.perform()
    }

    /// Lets the draft model catch up, by one step at least, and continue each draft greedily.
    fn grow(&mut self, target: &Scheduler, drafts: &mut [Growing]) -> Result<()> {
        let Some(lane) = self.model.as_mut().filter(|_| !self.is_resting) else { return Ok(()) };
        let (vocabulary, width, least_probability) = (self.vocabulary, lane.vocabulary, self.options.least_probability);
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

        lane.sched.follow(target);
        let (mut next, mut rows) = (Vec::new(), 0);
        loop {
            let step = lane.plan()?;
            let moved = step.is_some() || lane.sched.is_transferring();
            if let Some(step) = step {
                rows += step.tokens.len();
                let logits = match lane.tiers.run(step, width) {
                    Ok(logits) => logits,
                    Err(error) => return self.rest(error),
                };
                for Outcome { id, output, .. } in lane.sched.complete() {
                    behind.retain(|&other| other != id || output.is_none());
                    next.extend(output.and_then(|output| take(id, &logits[output * width..][..width])));
                }
            }
            if !moved || behind.is_empty() || rows >= CATCH_UP_ROWS {
                break;
            }
        }
        // Catching up may have preempted some, which `speculate` leaves out.
        while let (step, ids) = lane.sched.speculate(&next)
            && !ids.is_empty()
        {
            lane.perform()?;
            let logits = match lane.tiers.run(step, width) {
                Ok(logits) => logits,
                Err(error) => return self.rest(error),
            };
            next = ids.into_iter().zip(logits.chunks(width)).filter_map(|(id, logits)| take(id, logits)).collect();
        }
        lane.sched.end_speculation();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repeat(text: &str, most: usize) -> String {
        let tokens: Vec<_> = text.bytes().map(|byte| Token(byte.into())).collect();
        super::repeat(&tokens, most).iter().map(|token| char::from(token.0 as u8)).collect()
    }

    #[test]
    fn longest_repeat_gives_the_draft() {
        assert_eq!(repeat("the cat sat; a cat ran; the cat ", 3), "sat");
        assert_eq!(repeat("one cat sat; two cat ran; my cat ", 9), "ran");
        assert_eq!(repeat("abc1 xbc2 abc", 9), "");
        assert_eq!(repeat(&"ab".repeat(30), 5), "ababa");
    }

    #[test]
    fn pace_follows_acceptance() {
        let mut pace = Pace::default();
        let lengths = [(3, 3), (6, 6), (12, 2), (7, 0), (4, 0), (2, 0), (1, 0)].map(|(drafted, accepted)| {
            pace.note(drafted, accepted);
            pace.0
        });
        assert_eq!(lengths, [6, 12, 7, 4, 2, 1, 1]);
    }
}
