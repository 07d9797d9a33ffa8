//! Fills a step with rows, and takes note of what it computed.

use super::{Life, RequestId, Scheduler, Sequence, SequenceId};
use crate::cache::Mark;
use crate::program::{Group, PAGE_CELLS, Step};

/// Tokens between the evenly spaced checkpoints.
pub const CHECKPOINT_INTERVAL: usize = 512;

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
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Outcome {
    pub id: SequenceId,
    /// The tokens computed so far.
    pub cells: usize,
    /// Which of the step's outputs holds its logits, if it has computed all its tokens.
    pub output: Option<usize>,
}

impl Sequence {
    /// The checkpoints after `from`, up to `to`, in order.
    fn checkpoints(&self, from: usize, to: usize) -> Vec<(usize, Mark)> {
        let periodic = ((from + 1).next_multiple_of(CHECKPOINT_INTERVAL)..=to).step_by(CHECKPOINT_INTERVAL);
        let mut all: Vec<_> = self.stops.range(from + 1..=to).map(|&stop| (stop, Mark::Boundary)).collect();
        all.extend(periodic.map(|position| (position, Mark::Periodic)));
        all.sort_unstable();
        all
    }

    fn pending(&self) -> usize {
        if let Life::Running(hold) = &self.life { self.tokens.len() - hold.cells() } else { 0 }
    }
}

impl Scheduler {
    /// The next step, if any sequence can run. The cache's actions come before it.
    pub fn plan(&mut self) -> Option<Step> {
        self.assign_slots();
        self.start_sequences();
        let mut step = Step::default();
        for (index, rows) in self.share_rows().into_iter().enumerate() {
            let (sequence, pending) = (&self.active[index], self.active[index].pending());
            let start = sequence.tokens.len() - pending;
            if rows == 0 || pending == 0 {
                continue;
            }
            if !self.make_room(index, start + rows) {
                continue;
            }
            let Sequence { id, tokens, life: Life::Running(hold), .. } = &mut self.active[index] else { continue };
            let (tables, state) = self.cache.extend(hold, rows);
            step.push(&tokens[start..start + rows], start, tables, state, usize::from(rows == pending));
            self.in_flight.push((*id, rows));
        }
        (!self.in_flight.is_empty()).then_some(step)
    }

    /// Each active sequence's rows. Every decoding one has its row. Half of the rest goes to the shortest prompts, so
    /// that a long one holds nobody up, and then the oldest come first.
    fn share_rows(&self) -> Vec<usize> {
        let mut rows: Vec<_> = self.active.iter().map(|sequence| usize::from(sequence.pending() == 1)).collect();
        let decoding: usize = rows.iter().sum();
        let mut spare = self.config.step_rows - decoding;
        if decoding > 0 {
            // Shorter chunks keep the others' tokens coming during a long prefill.
            spare = spare.min((self.config.step_rows / 4).max(64));
        }
        let chunk = |sequence: &Sequence| {
            let pending = sequence.pending();
            let (start, most) = (sequence.tokens.len() - pending, pending.min(self.config.step_rows));
            // A recurrent state exists only between steps.
            let stops =
                self.cache.recurrent_group().filter(|_| most > 1).map(|_| sequence.checkpoints(start, start + most));
            stops.and_then(|stops| Some(stops.first()?.0 - start)).unwrap_or(most)
        };
        let oldest_first: Vec<_> = (0..rows.len()).filter(|&index| self.active[index].pending() > 1).collect();
        let mut shortest_first = oldest_first.clone();
        shortest_first.sort_by_key(|&index| self.active[index].pending());
        for (order, kept) in [(shortest_first, spare.div_ceil(2)), (oldest_first, 0)] {
            for index in order {
                let more = (chunk(&self.active[index]) - rows[index]).min(spare - kept);
                (rows[index], spare) = (rows[index] + more, spare - more);
            }
        }
        rows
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
        let (mut outcomes, mut outputs) = (Vec::new(), 0..);
        for (id, rows) in std::mem::take(&mut self.in_flight) {
            let index = self.position(id);
            let sequence = &mut self.active[index];
            let cells = sequence.tokens.len() - sequence.pending() + rows;
            let checkpoints = sequence.checkpoints(cells - rows, cells);
            let Life::Running(hold) = &mut sequence.life else { unreachable!("a sequence in flight runs") };
            self.cache.advance(hold, &sequence.tokens[..cells], sequence.slot, &checkpoints);
            let output = if cells == sequence.tokens.len() { outputs.next() } else { None };
            outcomes.push(Outcome { id, cells, output });

            let (parents, younger) = self.active.split_at_mut(index + 1);
            let Life::Running(hold) = &parents[index].life else { continue };
            let unforked =
                |other: &&mut Sequence| other.id.request == id.request && matches!(other.life, Life::Unforked);
            for child in younger.iter_mut().filter(unforked).filter(|_| output.is_some()) {
                (child.life, child.reuse) = (Life::Running(self.cache.fork(hold)), true);
                self.cache.unpin(std::mem::take(&mut self.slots[child.slot.0].restored));
                let whole = |admission| super::Admission { matched: cells, reused: cells, ..admission };
                self.admissions.extend(child.admission.take().map(|admission| (child.id, whole(admission))));
                outcomes.push(Outcome { id: child.id, cells, output });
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
        requests.iter().for_each(|&request| self.cancel(request));
        requests
    }
}
