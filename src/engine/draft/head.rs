//! Drafts from a head, which reads the target's hidden states. See [`crate::models::heads`].

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::backlog::{Backlog, zeros};
use super::follower::{CATCH_UP_ROWS, Computed, Effort, Follower, GUESS, best};
use super::steering::{Growing, ModelCosts};
use super::vocabulary::logit_blocks;
use crate::Token;
use crate::backend::Results;
use crate::engine::runner::ModelRunner;
use crate::error::Result;
use crate::models::heads::{Drafting, Head, ROLES, STATE, Selector, TOKEN_AXIS, Traits};
use crate::program::*;
use crate::sched::{Scheduler, SequenceId};

/// While nothing is drafted, rows wait until there are so many, since a step costs as much for one.
const WORTH_A_STEP: usize = 32;

pub struct HeadFollower {
    traits: Traits,
    inputs: Vec<Input>,
    /// Those of its program. One for states that last a step comes last.
    groups: Vec<Group>,
    vocabulary: usize,
    backlogs: HashMap<SequenceId, Backlog>,
}

/// A draft that is to grow by the row after this guess.
struct Link {
    id: SequenceId,
    token: Token,
    state: Arc<dyn RowBlock>,
}

fn find(drafts: &mut [Growing], id: SequenceId) -> &mut Growing {
    drafts.iter_mut().find(|draft| draft.id == id).expect("only a draft that is wanted grows")
}

impl HeadFollower {
    pub fn new(head: &Head) -> Self {
        Self {
            traits: head.traits.clone(),
            inputs: head.program.inputs().map(|(input, _)| input).collect(),
            groups: head.program.cache.groups.clone(),
            vocabulary: head.model.vocabulary,
            backlogs: HashMap::new(),
        }
    }

    fn token(&self, column: usize) -> Token {
        self.traits.tokens.as_ref().map_or(Token(column as u32), |tokens| tokens[column])
    }

    /// Gives a span's first `known` rows what the target has computed for their cells. The others are guessed: they get
    /// `state` if there is one, and otherwise zeros.
    fn feed(&self, step: &mut Step, span: usize, id: SequenceId, known: usize, state: Option<&Arc<dyn RowBlock>>) {
        let Span { ref rows, start, .. } = step.spans[span];
        for &Input { name, width } in &self.inputs {
            let tap = self.traits.taps.iter().position(|tap| tap.name == name);
            let mut parts = match (tap, state) {
                (_, Some(state)) if name == STATE => {
                    step.inputs.push(InputRows { name, first_row: rows.start, rows: state.clone() });
                    continue;
                }
                _ if name == ROLES => {
                    let roles = [[1.0, 0.0].repeat(known), [0.0, 1.0].repeat(rows.len() - known)].concat();
                    step.inputs.push(InputRows { name, first_row: rows.start, rows: Arc::new(roles) });
                    continue;
                }
                (Some(tap), _) => self.backlogs[&id].parts(tap, width, start..start + known),
                (None, _) => Vec::new(),
            };
            let given = if tap.is_some() { known } else { 0 };
            if given < rows.len() {
                parts.push((start + given, zeros((rows.len() - given) * width)));
            }
            for (cell, part) in parts {
                step.inputs.push(InputRows { name, first_row: rows.start + cell - start, rows: part });
            }
        }
    }

    /// Runs a step whose inputs are given. Each of `outputs` is a run of rows that are to be guessed from.
    fn run<'a>(
        &self,
        runner: &'a mut ModelRunner,
        step: &mut Step,
        outputs: &[Range<usize>],
        drafts: &[Growing],
        effort: &mut Effort,
    ) -> Result<Results<'a>> {
        for token in step.tokens.iter_mut().filter(|token| token.0 as usize >= self.vocabulary) {
            *token = Token(0);
        }
        for position in &mut step.positions {
            position[TOKEN_AXIS] = position[0] + 1;
        }
        for (index, span) in step.spans.iter_mut().enumerate() {
            span.bidirectional = matches!(self.traits.drafting, Drafting::Block { is_causal: false, .. });
            if self.groups.last() == Some(&Group::Recurrent) {
                span.tables.push(PageTable::default());
                span.state = Some(StateSlots { from: None, to: PageId(index as u32) });
            }
        }
        step.outputs = outputs.iter().cloned().flatten().map(|row| row as u32).collect();
        step.want_of_all(match &self.traits.drafting {
            Drafting::Block { selector: Some(selector), .. } => Want::Shortlist(selector.candidates),
            _ => GUESS,
        });
        // A head with a vocabulary of its own has only common tokens already.
        if self.traits.tokens.is_none() {
            step.logit_blocks = logit_blocks(runner, drafts);
        }
        if !matches!(self.traits.drafting, Drafting::Block { selector: None, .. }) {
            step.hidden = outputs.iter().map(|rows| HiddenRows { name: STATE, rows: rows.clone() }).collect();
        }
        effort.steps += 1;
        effort.rows += step.tokens.len();
        runner.tiers.backend.compute(step)
    }

    /// Runs a step in which each of `ids` guesses one token, from the row of its own in `rows`.
    fn guess(
        &self,
        runner: &mut ModelRunner,
        step: &mut Step,
        ids: &[SequenceId],
        rows: &[Range<usize>],
        drafts: &mut [Growing],
        effort: &mut Effort,
    ) -> Result<Vec<Link>> {
        let width = runner.vocabulary;
        let results = self.run(runner, step, rows, drafts, effort)?;
        let mut links = Vec::new();
        for (output, &id) in ids.iter().enumerate() {
            let (column, probability) = best(&results, output, width);
            let token = self.token(column);
            if column < self.vocabulary && find(drafts, id).take(token, probability) {
                links.push(Link { id, token, state: results.hidden[output].clone() });
            }
        }
        Ok(links)
    }

    /// Goes on from each link, a step at a time. `row` adds a sequence's next row to a step, if there is room for it.
    fn continue_drafts(
        &self,
        runner: &mut ModelRunner,
        mut links: Vec<Link>,
        drafts: &mut [Growing],
        effort: &mut Effort,
        plan: impl Fn(&mut Scheduler, &[(SequenceId, Token)]) -> (Step, Vec<SequenceId>),
    ) -> Result<()> {
        loop {
            let next: Vec<_> = links.iter().map(|link| (link.id, link.token)).collect();
            let (mut step, ids) = plan(&mut runner.sched, &next);
            if ids.is_empty() {
                return Ok(());
            }
            let known = usize::from(matches!(self.traits.drafting, Drafting::InPlace));
            for (span, &id) in ids.iter().enumerate() {
                let state = links.iter().find(|link| link.id == id).map(|link| &link.state);
                self.feed(&mut step, span, id, known, state);
            }
            runner.perform()?;
            let rows: Vec<_> = step.spans.iter().map(|span| span.rows.clone()).collect();
            links = self.guess(runner, &mut step, &ids, &rows, drafts, effort)?;
        }
    }

    /// A step that computes each of these sequences' last cell in `step` again, on another token.
    fn repeat_last_cells(
        &self,
        step: &Step,
        ids: &[SequenceId],
        next: &[(SequenceId, Token)],
    ) -> (Step, Vec<SequenceId>) {
        let mut again = Step::default();
        for &(id, token) in next {
            let span = &step.spans[ids.iter().position(|&known| known == id).expect("it was in the step")];
            let cell = span.start + span.rows.len() - 1;
            let table = |(table, group): (&PageTable, &Group)| {
                let first = group.pages_for(cell..cell + 1).start;
                PageTable { first, pages: table.pages[first - table.first..].to_vec() }
            };
            again.push(&[token], cell, span.tables.iter().zip(&self.groups).map(table).collect(), None, 1);
        }
        (again, next.iter().map(|&(id, _)| id).collect())
    }

    /// Fills in the blocks of a step.
    fn guess_blocks(
        &self,
        runner: &mut ModelRunner,
        step: &mut Step,
        ids: &[SequenceId],
        rows: &[Range<usize>],
        drafts: &mut [Growing],
        effort: &mut Effort,
    ) -> Result<()> {
        let width = runner.vocabulary;
        let results = self.run(runner, step, rows, drafts, effort)?;
        let mut first = 0;
        for (index, (&id, rows)) in ids.iter().zip(rows).enumerate() {
            let draft = find(drafts, id);
            let gates = results.hidden.get(index).map(|gates| gates.to_host()).transpose()?;
            let mut token = self.backlogs[&id].next;
            for place in 0..rows.len() {
                let output = first + place;
                let probability;
                (token, probability) = match (&self.traits.drafting, &gates) {
                    (Drafting::Block { selector: Some(selector), .. }, Some(gates)) => {
                        let gate = gates.chunks(gates.len() / rows.len()).nth(place).expect("each row has a gate");
                        self.select(selector, token, gate, &results.logits[output * width..][..width])
                    }
                    _ => {
                        let (column, probability) = best(&results, output, width);
                        (self.token(column), probability)
                    }
                };
                if !draft.take(token, probability) {
                    break;
                }
            }
            first += rows.len();
        }
        Ok(())
    }

    /// The selector's token for a row, and its probability among the candidates.
    fn select(&self, selector: &Selector, previous: Token, gate: &[f32], logits: &[f32]) -> (Token, f32) {
        let mut candidates: Vec<_> =
            logits.iter().enumerate().map(|(column, &logit)| (self.token(column), logit)).collect();
        let count = selector.candidates.min(candidates.len());
        candidates.select_nth_unstable_by(count - 1, |a, b| b.1.total_cmp(&a.1));
        candidates.truncate(count);
        selector.score(previous, gate, &mut candidates);
        let (token, top) = *candidates.iter().max_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a candidate");
        (token, candidates.iter().map(|(_, score)| (score - top).exp()).sum::<f32>().recip())
    }

    /// Runs a step that the scheduler has planned. Drafts grow for the sequences whose last cell is in it.
    fn run_planned(
        &mut self,
        runner: &mut ModelRunner,
        mut step: Step,
        drafts: &mut [Growing],
        effort: &mut Effort,
    ) -> Result<()> {
        let ids: Vec<_> = runner.sched.in_flight().collect();
        let is_block = matches!(self.traits.drafting, Drafting::Block { .. });
        let mut guessing = Vec::new();
        let mut outputs = Vec::new();
        for (index, &id) in ids.iter().enumerate() {
            let Span { rows, start, .. } = step.spans[index].clone();
            let backlog = &self.backlogs[&id];
            let known = rows.len().min(backlog.end - start);
            self.feed(&mut step, index, id, known, None);
            if is_block {
                // The block's first row is a token that is known.
                outputs.extend((rows.len() > known + 1).then_some(rows.start + known + 1..rows.end));
            } else {
                let tokens = runner.sched.tokens(id);
                for (row, cell) in step.spans[index].cells() {
                    step.tokens[row] = tokens.get(cell + 1).copied().unwrap_or(backlog.next);
                }
                let is_wanted = start + known == backlog.end && drafts.iter().any(|draft| draft.id == id);
                outputs.extend(is_wanted.then_some(rows.end - 1..rows.end));
            }
            guessing.resize(outputs.len(), id);
        }

        let mut links = Vec::new();
        if is_block {
            self.guess_blocks(runner, &mut step, &guessing, &outputs, drafts, effort)?;
        } else {
            links = self.guess(runner, &mut step, &guessing, &outputs, drafts, effort)?;
        }
        if let Drafting::InPlace = self.traits.drafting {
            // Before the step is complete, its window's first page is still held.
            let plan = |_: &mut Scheduler, next: &[_]| self.repeat_last_cells(&step, &ids, next);
            self.continue_drafts(runner, std::mem::take(&mut links), drafts, effort, plan)?;
        }
        for outcome in runner.sched.complete() {
            runner.sched.verify(outcome.id, 0, false);
            self.backlogs.get_mut(&outcome.id).expect("it was just fed").forget(outcome.cells);
        }
        self.continue_drafts(runner, links, drafts, effort, Scheduler::speculate)?;
        runner.sched.end_speculation();
        Ok(())
    }

    /// Computes every sequence's backlog, as far as one round allows.
    fn catch_up(&mut self, runner: &mut ModelRunner, drafts: &mut [Growing]) -> Result<Effort> {
        let mut effort = Effort::default();
        while effort.rows < CATCH_UP_ROWS {
            if let Drafting::Block { mask, .. } = self.traits.drafting {
                for draft in drafts.iter() {
                    if !runner.sched.is_behind(draft.id) {
                        continue;
                    }
                    let block =
                        [self.backlogs[&draft.id].next].into_iter().chain(std::iter::repeat_n(mask, draft.most()));
                    runner.sched.propose(draft.id, block.collect());
                }
            }
            match runner.plan()? {
                Some(step) => self.run_planned(runner, step, drafts, &mut effort)?,
                None if runner.sched.is_transferring() => {}
                None => break,
            }
        }
        runner.sched.withdraw_drafts();
        Ok(effort)
    }

    fn take_up(&mut self, runner: &mut ModelRunner, target: &Scheduler) {
        for id in runner.sched.left_behind(target) {
            self.backlogs.remove(&id);
        }
        runner.sched.follow(target, |id, _| self.backlogs.get(&id).map_or(0, |backlog| backlog.end));
        self.backlogs.retain(|&id, _| !runner.sched.tokens(id).is_empty());
    }
}

impl Follower for HeadFollower {
    fn name(&self) -> &'static str {
        self.traits.name
    }

    fn costs(&self) -> ModelCosts {
        ModelCosts { is_block: matches!(self.traits.drafting, Drafting::Block { .. }), falls_behind: false }
    }

    fn longest(&self) -> usize {
        self.traits.longest
    }

    fn taps(&self) -> Vec<&'static str> {
        self.traits.taps.iter().map(|tap| tap.name).collect()
    }

    fn absorb(&mut self, runner: &mut ModelRunner, target: &Scheduler, rows: Vec<Computed>) {
        for rows in rows {
            let next = target.tokens(rows.id).get(rows.cells.end).copied().unwrap_or(rows.sampled);
            self.backlogs.entry(rows.id).or_default().push(rows, next);
        }
        self.take_up(runner, target);
    }

    fn follow(&mut self, runner: &mut ModelRunner, target: &Scheduler, may_run: bool) -> Result<()> {
        let ended = runner.sched.left_behind(target);
        if may_run && ended.iter().any(|&id| runner.sched.is_behind(id)) {
            // The others' last rows must wait, since their next drafts grow from them.
            runner.sched.only = Some(ended);
            let outcome = self.catch_up(runner, &mut []);
            runner.sched.only = None;
            outcome?;
        }
        self.take_up(runner, target);
        Ok(())
    }

    fn grow(&mut self, runner: &mut ModelRunner, target: &Scheduler, drafts: &mut [Growing]) -> Result<Effort> {
        for (&id, backlog) in &mut self.backlogs {
            // A token that had to wait for its grammar may have turned out another.
            backlog.next = target.tokens(id).get(backlog.end).copied().unwrap_or(backlog.next);
        }
        if drafts.is_empty() && self.backlogs.values().all(|backlog| backlog.rows() < WORTH_A_STEP) {
            return Ok(Effort::default());
        }
        self.catch_up(runner, drafts)
    }
}
