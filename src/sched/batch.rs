//! Fills a step with rows, and takes note of what it computed.

use std::ops::Range;

use super::draft::MOST_REPLAYED;
use super::{Life, RequestId, Scheduler, Sequence, SequenceId};
use crate::Token;
use crate::cache::{CHECKPOINT_INTERVAL, Mark, splits_image};
use crate::program::{Group, PAGE_CELLS, Step};

/// The most rows of prompts that a step scores. Each takes a row of logits.
pub const SCORED_ROWS: usize = 32;

/// The least that a pool must hold: a full pool one whole sequence, and the others every slot's at once.
pub fn min_pages(group: Group, slots: usize, step_rows: usize, max_cells: usize) -> usize {
    // One more, since a page is held together with its copy.
    let whole = max_cells.div_ceil(PAGE_CELLS) + 1;
    match group {
        Group::Full => whole,
        Group::Window(window) => {
            (slots * (window.div_ceil(PAGE_CELLS) + 3) + step_rows / PAGE_CELLS).min(slots * whole)
        }
        Group::Recurrent => 2 * slots,
    }
}

/// What a step did for one sequence.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outcome {
    pub id: SequenceId,
    /// Its span of the step, or that of the sequence that it has just forked from.
    pub span: usize,
    /// The tokens computed so far.
    pub cells: usize,
    /// Which of the step's outputs holds its logits, if it has computed all its tokens.
    pub output: Option<usize>,
    /// The drafts that were checked. The logits after each are in the outputs that follow.
    pub drafts: Vec<Token>,
}

/// What a step's rows are for, drafts aside.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Mix {
    pub decoding: usize,
    pub prefill: usize,
}

impl Sequence {
    /// Whether its next token is one short step away. A rejected draft leaves a recurrent model a few to compute again.
    fn is_decoding(&self) -> bool {
        let is_short = self.pending() == 1 || (self.is_replying && (1..=MOST_REPLAYED).contains(&self.pending()));
        is_short && self.image_rows() == 0
    }

    /// The checkpoints after `from`, up to `to`, in order.
    pub(super) fn checkpoints(&self, from: usize, to: usize) -> Vec<(usize, Mark)> {
        let periodic = ((from + 1).next_multiple_of(CHECKPOINT_INTERVAL)..=to).step_by(CHECKPOINT_INTERVAL);
        let mut all: Vec<_> = self.stops.range(from + 1..=to).map(|&stop| (stop, Mark::Boundary)).collect();
        all.extend(periodic.map(|position| (position, Mark::Periodic)));
        all.retain(|&(position, _)| !splits_image(&self.tokens, position));
        all.sort_unstable();
        all
    }

    fn uncomputed(&self) -> &[Token] {
        if let Life::Running(hold) = &self.life { &self.tokens[hold.cells()..] } else { &[] }
    }

    pub(super) fn pending(&self) -> usize {
        self.uncomputed().len()
    }

    /// The cells of the image that is to be computed next; zero if text comes first.
    fn image_rows(&self) -> usize {
        self.uncomputed().iter().take_while(|token| token.is_media()).count()
    }
}

impl Scheduler {
    /// The cell that a sequence would compute next, if it is an image's that has yet to be supplied.
    fn awaited_cell(&self, sequence: &Sequence) -> Option<usize> {
        let cell = sequence.tokens.len() - sequence.pending();
        (self.awaits_images && sequence.image_rows() > 0 && !sequence.supplied.contains(&cell)).then_some(cell)
    }

    /// The sequences that wait for an image, oldest first, each with one of its cells.
    pub fn awaiting_images(&self) -> Vec<(SequenceId, usize)> {
        self.active.iter().filter_map(|sequence| Some((sequence.id, self.awaited_cell(sequence)?))).collect()
    }

    pub fn supply_image(&mut self, id: SequenceId, cells: Range<usize>) {
        let index = self.position(id);
        self.active[index].supplied = cells;
    }

    /// The next step, if any sequence can run. The cache's actions come before it.
    pub fn plan(&mut self) -> Option<Step> {
        self.assign_slots();
        self.start_sequences();
        let mut step = Step::default();
        let mut shares = self.share_rows();
        self.limit_scored_rows(&mut shares);
        let drafting = self.active.iter().filter(|sequence| !sequence.drafts.is_empty()).count();
        let draft_rows = self.config.draft_rows.min(self.config.step_rows - shares.iter().sum::<usize>());
        for (index, rows) in shares.into_iter().enumerate() {
            let sequence = &self.active[index];
            let pending = self.active[index].pending();
            let start = sequence.tokens.len() - pending;
            if rows == 0 || pending == 0 || self.only.as_ref().is_some_and(|only| !only.contains(&sequence.id)) {
                continue;
            }
            if !self.make_room(index, start + rows) {
                continue;
            }
            let drafted = self.fit_drafts(index, rows, draft_rows / drafting.max(1));
            let Sequence { id, tokens, drafts, trial, life: Life::Running(hold), .. } = &mut self.active[index] else {
                continue;
            };
            let (tables, state) = self.cache.extend(trial.as_mut().unwrap_or(hold), rows + drafted);
            let outputs = usize::from(rows == pending) + drafted;
            step.push(&[&tokens[start..start + rows], drafts].concat(), start, tables, state, outputs);
            step.spans.last_mut().expect("it was just added").bidirectional =
                self.images_see_ahead && tokens[start].is_media();
            step.tentative.extend((drafted > 0).then_some(step.spans.len() - 1));
            self.in_flight.push((*id, rows));
        }
        (!self.in_flight.is_empty()).then_some(step)
    }

    /// Each active sequence's rows. Every decoding one has its row, and images that see ahead come next, whole or not at all. Half of
    /// the rest goes to the shortest prompts, so that a long one holds nobody up, and then the oldest come first.
    fn share_rows(&self) -> Vec<usize> {
        let mut rows: Vec<_> = self.active.iter().map(|sequence| usize::from(sequence.is_decoding())).collect();
        let decoding: usize = rows.iter().sum();
        let mut spare = self.config.step_rows - decoding;
        for (index, sequence) in self.active.iter().enumerate() {
            let image = sequence.image_rows();
            if self.images_see_ahead && self.awaited_cell(sequence).is_none() && (1..=spare).contains(&image) {
                rows[index] = image;
                spare -= image;
            }
        }
        let chunk = |sequence: &Sequence| {
            let is_image = sequence.image_rows() > 0;
            let alike = sequence
                .uncomputed()
                .iter()
                .take(self.config.step_rows)
                .take_while(|token| token.is_media() == is_image);
            let start = sequence.tokens.len() - sequence.pending();
            let mut most = alike.count();
            if self.stops_where_resent && !is_image && !sequence.is_replying && sequence.reusable() > start {
                most = most.min(sequence.reusable() - start);
            }
            if most <= 1 || self.cache.recurrent_group().is_none() {
                return most;
            }
            // A recurrent state exists only between steps.
            let checkpoint = sequence.checkpoints(start, start + most).first().map(|&(position, _)| position);
            let chunk_end = sequence.chunk_ends.range(start + 1..start + most).next().copied();
            checkpoint.into_iter().chain(chunk_end).min().map_or(most, |end| end - start)
        };
        for (index, sequence) in self.active.iter().enumerate().filter(|(_, sequence)| sequence.is_decoding()) {
            let more = chunk(sequence).saturating_sub(1).min(spare);
            rows[index] += more;
            spare -= more;
        }
        if decoding > 0 {
            // Shorter chunks keep the others' tokens coming during a long prefill.
            spare = spare.min(self.prefill_rows);
        }
        let is_divisible = |sequence: &Sequence| {
            sequence.image_rows() == 0 || (!self.images_see_ahead && self.awaited_cell(sequence).is_none())
        };
        let prefills =
            |sequence: &Sequence| sequence.pending() > 1 && !sequence.is_decoding() && is_divisible(sequence);
        let oldest_first: Vec<_> = (0..rows.len()).filter(|&index| prefills(&self.active[index])).collect();
        let mut shortest_first = oldest_first.clone();
        shortest_first.sort_by_key(|&index| self.active[index].pending());
        for (order, kept) in [(shortest_first, spare.div_ceil(2)), (oldest_first, 0)] {
            for index in order {
                let more = (chunk(&self.active[index]) - rows[index]).min(spare - kept);
                rows[index] += more;
                spare -= more;
            }
        }
        rows
    }

    fn limit_scored_rows(&self, shares: &mut [usize]) {
        let mut spare = SCORED_ROWS;
        for (sequence, rows) in self.active.iter().zip(shares).filter(|(sequence, _)| sequence.watched.scored) {
            let start = sequence.tokens.len() - sequence.pending();
            let watched = &sequence.watched.cells;
            let scored = (start + *rows).min(watched.end).saturating_sub(watched.start);
            if scored > spare {
                *rows = (watched.start + spare).saturating_sub(start);
            }
            spare -= scored.min(spare);
        }
    }

    /// Of the step in flight.
    pub fn mix(&self) -> Mix {
        let mut mix = Mix::default();
        for &(id, rows) in &self.in_flight {
            if self.active[self.position(id)].is_decoding() {
                mix.decoding += rows;
            } else {
                mix.prefill += rows;
            }
        }
        mix
    }

    /// Preempts younger sequences until this one can reach `cells`, and failing that, itself.
    fn make_room(&mut self, index: usize, cells: usize) -> bool {
        let mut youngest = self.active.len();
        while let Life::Running(hold) = &self.active[index].life {
            if self.cache.pages_to_reach(hold, cells) <= self.cache.available_pages() {
                return true;
            }
            youngest -= 1;
            if matches!(self.active[youngest].life, Life::Running(_) | Life::Loading(_)) {
                self.suspend(youngest);
                self.preemptions += 1;
                self.transferring = true;
            }
        }
        false
    }

    /// The step has run. A request whose prompt is done forks here, so several sequences may share an output.
    pub fn complete(&mut self) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        let mut outputs = 0;
        for (span, (id, rows)) in std::mem::take(&mut self.in_flight).into_iter().enumerate() {
            let index = self.position(id);
            let sequence = &mut self.active[index];
            let cells = sequence.tokens.len() - sequence.pending() + rows;
            sequence.watched.cells.start = sequence.watched.cells.start.max(cells);
            let checkpoints = sequence.checkpoints(cells - rows, cells);
            let Life::Running(hold) = &mut sequence.life else { unreachable!("a sequence in flight runs") };
            if sequence.trial.is_none() {
                self.cache.advance(hold, sequence.namespace, &sequence.tokens[..cells], sequence.slot, &checkpoints);
            }
            let output = (cells == sequence.tokens.len()).then_some(outputs);
            outputs += usize::from(output.is_some()) + sequence.drafts.len();
            outcomes.push(Outcome { id, span, cells, output, drafts: sequence.drafts.clone() });

            let (parents, younger) = self.active.split_at_mut(index + 1);
            let Life::Running(hold) = &parents[index].life else { continue };
            let unforked =
                |other: &&mut Sequence| other.id.request == id.request && matches!(other.life, Life::Unforked);
            for child in younger.iter_mut().filter(unforked).filter(|_| output.is_some()) {
                child.life = Life::Running(self.cache.fork(hold));
                child.reuse = true;
                self.cache.unpin(std::mem::take(&mut self.slots[child.slot.0].restored));
                let whole = |admission| super::Admission { matched: cells, reused: cells, ..admission };
                self.admissions.extend(child.admission.take().map(|admission| (child.id, whole(admission))));
                outcomes.push(Outcome { id: child.id, span, cells, output, drafts: Vec::new() });
            }
        }
        outcomes
    }

    /// The step has failed. Ends the requests that were in it, and returns them.
    pub fn fail_step(&mut self) -> Vec<RequestId> {
        let mut requests = Vec::new();
        for (id, _) in std::mem::take(&mut self.in_flight) {
            let index = self.position(id);
            if let Life::Running(hold) = std::mem::replace(&mut self.active[index].life, Life::Waiting) {
                self.cache.release(hold);
            }
            requests.push(id.request);
        }
        requests.dedup();
        for &request in requests.iter() {
            self.cancel(request);
        }
        requests
    }
}
