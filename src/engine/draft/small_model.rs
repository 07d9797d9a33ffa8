//! Drafts from a whole small model with the target's vocabulary.

use super::follower::{CATCH_UP_ROWS, Effort, Follower, GUESS, best};
use super::options::SIMPLE;
use super::steering::{Growing, ModelCosts};
use super::vocabulary::logit_blocks;
use crate::Token;
use crate::engine::runner::ModelRunner;
use crate::error::{Result, ensure};
use crate::program::Step;
use crate::sched::{Scheduler, SequenceId};
use crate::text::Tokenizer;

/// Relatives pad their vocabularies differently.
const VOCABULARY_SLACK: usize = 128;

pub fn check_vocabularies(target: &Tokenizer, draft: &Tokenizer) -> Result<()> {
    let sizes = [target.vocab_size(), draft.vocab_size()];
    let remedy = "use one that was made for this model's family";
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

pub struct SmallModel {
    /// The tokens that both models know.
    pub vocabulary: usize,
}

impl SmallModel {
    /// Runs a step, and gives each output's guess.
    fn run(
        &self,
        runner: &mut ModelRunner,
        mut step: Step,
        drafts: &[Growing],
        effort: &mut Effort,
    ) -> Result<Vec<(usize, f32)>> {
        let width = runner.vocabulary;
        // An image's token, or one that only a larger relative has, is the first to it.
        for token in step.tokens.iter_mut().filter(|token| token.0 as usize >= width) {
            *token = Token(0);
        }
        step.want_of_all(GUESS);
        step.logit_blocks = logit_blocks(runner, drafts);
        effort.steps += 1;
        effort.rows += step.tokens.len();
        let results = runner.tiers.backend.compute(&step)?;
        Ok((0..step.outputs.len()).map(|output| best(&results, output, width)).collect())
    }

    /// Returns the token to go on from, if the draft is to grow further.
    fn take(&self, drafts: &mut [Growing], id: SequenceId, guess: (usize, f32)) -> Option<(SequenceId, Token)> {
        let (column, probability) = guess;
        let token = Token(column as u32);
        let draft = drafts.iter_mut().find(|draft| draft.id == id)?;
        (column < self.vocabulary && draft.take(token, probability)).then_some((id, token))
    }
}

impl Follower for SmallModel {
    fn name(&self) -> &'static str {
        SIMPLE
    }

    fn costs(&self) -> ModelCosts {
        ModelCosts { is_block: false, falls_behind: true }
    }

    fn follow(&mut self, runner: &mut ModelRunner, target: &Scheduler, _: bool) -> Result<()> {
        runner.sched.follow(target, |_, tokens| tokens);
        Ok(())
    }

    /// It keeps pace with the target's prompts, but with its replies only while it drafts.
    fn grow(&mut self, runner: &mut ModelRunner, target: &Scheduler, drafts: &mut [Growing]) -> Result<Effort> {
        let mut effort = Effort::default();
        self.follow(runner, target, true)?;
        if drafts.is_empty() && !target.is_prefilling() {
            return Ok(effort);
        }
        let mut behind: Vec<_> = drafts.iter().map(|draft| draft.id).collect();
        let mut next = Vec::new();
        loop {
            let step = runner.plan()?;
            let has_moved = step.is_some() || runner.sched.is_transferring();
            if let Some(step) = step {
                let guesses = self.run(runner, step, drafts, &mut effort)?;
                for outcome in runner.sched.complete() {
                    let Some(output) = outcome.output else { continue };
                    behind.retain(|&other| other != outcome.id);
                    next.extend(self.take(drafts, outcome.id, guesses[output]));
                }
            }
            if !has_moved || behind.is_empty() || effort.rows >= CATCH_UP_ROWS {
                break;
            }
        }
        // Catching up may have preempted some, which `speculate` leaves out.
        while let (step, ids) = runner.sched.speculate(&next)
            && !ids.is_empty()
        {
            runner.perform()?;
            let guesses = self.run(runner, step, drafts, &mut effort)?;
            next = ids.into_iter().zip(guesses).filter_map(|(id, guess)| self.take(drafts, id, guess)).collect();
        }
        runner.sched.end_speculation();
        Ok(effort)
    }
}
