//! From the queue to a slot, and from a slot to pages on the device.
//!
//! At both steps a request that has to wait for older ones lets younger ones pass. Once only those that passed are in
//! its way, no more take a slot, and those that hold pages give them up.

use std::collections::BTreeSet;

use super::{Admission, Job, Life, Scheduler, Sequence, SequenceId, Watched};
use crate::cache::{Hold, Progress, Resume, common_prefix};

/// A request waits for a prefix that another is computing only if that saves this many tokens, or if the other
/// stops there anyway.
const WORTH_WAITING: usize = 16;
/// Each step looks at what the cache has for this many sequences that lack room. Behind them, a sequence starts only
/// if it would fit without any of it.
const LOOKAHEAD: usize = 8;
/// What follows a prompt's last boundary is the header of the reply, unless it has more tokens than this.
const LONGEST_HEADER: usize = 64;

impl Sequence {
    /// The most cells that may come from the cache. The last token is computed for its logits.
    pub(super) fn reusable(&self) -> usize {
        if self.watched.cells.is_empty() { self.tokens.len() - 1 } else { self.watched.cells.start }
    }

    fn hold(&self) -> Option<&Hold> {
        match &self.life {
            Life::Running(hold) => Some(hold),
            Life::Loading(load) => Some(load.hold()),
            Life::Waiting | Life::Unforked => None,
        }
    }
}

impl Scheduler {
    /// In order of arrival, as far as there are slots.
    pub(super) fn assign_slots(&mut self) {
        let mut index = 0;
        while let Some(job) = self.queue.get(index).filter(|_| self.active.len() < self.slots.len()) {
            let Some(slots) = self.choose_slots(job) else {
                if job.completions > 1 && !self.older_hold_slots_of(job) {
                    return;
                }
                index += 1;
                continue;
            };
            let Job { id: request, namespace, prompt, boundaries, chunk_ends, reuse, watched, .. } =
                self.queue.remove(index).expect("it is queued");
            let before_header = boundaries.iter().copied().max().filter(|last| last + LONGEST_HEADER >= prompt.len());
            let history = before_header.unwrap_or(prompt.len() - 1);
            // A resend computes the last token again for its logits.
            let mut stops: BTreeSet<_> = boundaries.into_iter().chain([prompt.len() - 1]).collect();
            // A later prompt may have another image in the same place.
            stops.extend((1..prompt.len()).filter(|&at| prompt[at].is_media() && !prompt[at - 1].is_media()));
            for (index, (slot, reason)) in slots.into_iter().enumerate() {
                let id = SequenceId { request, index };
                self.occupy(slot, id);
                let admission = Some(Admission { slot, reason, matched: 0, reused: 0, tier: None });
                let life = if index == 0 { Life::Waiting } else { Life::Unforked };
                let sequence = Sequence::new(id, slot, prompt.clone(), stops.clone());
                self.active.push(Sequence {
                    namespace,
                    watched: if index == 0 { watched.clone() } else { Watched::default() },
                    chunk_ends: chunk_ends.clone(),
                    history,
                    reuse,
                    admission,
                    life,
                    ..sequence
                });
            }
        }
    }

    /// Whether a job would lack its slots even if every younger request ended.
    fn older_hold_slots_of(&self, job: &Job) -> bool {
        let older = || self.active.iter().filter(|sequence| sequence.id.request < job.id);
        older().count() + job.completions > self.slots.len() || older().any(|other| Some(other.slot) == job.slot)
    }

    /// The pages that sequences with pages still need for the tokens that they have.
    pub(super) fn promised_pages(&self) -> usize {
        self.promised_to(&self.active)
    }

    fn promised_to(&self, sequences: &[Sequence]) -> usize {
        let promised = |sequence: &Sequence| match &sequence.life {
            Life::Running(hold) => self.cache.pages_to_reach(hold, sequence.tokens.len()),
            Life::Loading(load) => self.cache.pages_to_load(load, sequence.tokens.len()),
            Life::Waiting | Life::Unforked => 0,
        };
        sequences.iter().map(promised).sum()
    }

    /// Starts the waiting sequences whose prompts fit, oldest first, and carries loads on.
    pub(super) fn start_sequences(&mut self) {
        let mut budget = self.config.transfer_bytes;
        let mut lacking_room = Vec::new();
        self.transferring = false;
        for index in 0..self.active.len() {
            if matches!(self.active[index].life, Life::Waiting) {
                let is_passed_over = lacking_room.len() >= LOOKAHEAD && !self.fits(index, &Resume::default());
                if is_passed_over || !self.start(index, &lacking_room) {
                    lacking_room.push(index);
                }
            }
            self.carry_load(index, &mut budget);
        }
    }

    /// Begins to load a waiting sequence, unless it is to wait for its prefix. Returns false if it lacks room.
    fn start(&mut self, index: usize, lacking_room: &[usize]) -> bool {
        loop {
            let Sequence { tokens, reuse, .. } = &self.active[index];
            let resume = if *reuse {
                self.cache.find(self.active[index].namespace, tokens, self.active[index].reusable())
            } else {
                Resume::default()
            };
            if *reuse && self.await_prefix(index, resume.cells, lacking_room) {
                return true;
            }
            if self.fits(index, &resume) {
                self.begin_load(index, resume);
                return true;
            }
            let Some(younger) = self.younger_in_the_way(index, &resume) else { return false };
            self.suspend(younger);
            self.preemptions += 1;
        }
    }

    fn fits(&self, index: usize, resume: &Resume) -> bool {
        let needed = self.cache.pages_to_resume(resume, self.active[index].tokens.len());
        self.promised_pages() + needed <= self.cache.available_pages()
    }

    /// The youngest sequence with pages, if this one would fit without those that are younger than it.
    fn younger_in_the_way(&self, index: usize, resume: &Resume) -> Option<usize> {
        let youngest = (index + 1..self.active.len()).rfind(|&other| self.active[other].hold().is_some())?;
        let (older, younger) = self.active.split_at(index);
        let needed = self.cache.pages_to_resume(resume, younger[0].tokens.len());
        let freed = self.cache.pages_held_only_by(younger.iter().filter_map(Sequence::hold), resume);
        (self.promised_to(older) + needed <= self.cache.available_pages() + freed).then_some(youngest)
    }

    /// If an older sequence is about to compute much more of this one's tokens than are cached, has it take a
    /// checkpoint there.
    fn await_prefix(&mut self, index: usize, cached: usize, lacking_room: &[usize]) -> bool {
        let (older, rest) = self.active.split_at_mut(index);
        let wanted = &rest[0].tokens[..rest[0].reusable()];
        let mut waits = false;
        for (position, leader) in older.iter_mut().enumerate().filter(|(_, other)| other.namespace == rest[0].namespace)
        {
            let computed = match &leader.life {
                Life::Running(hold) => hold.cells(),
                Life::Loading(load) => load.cells(),
                Life::Waiting if lacking_room.contains(&position) => continue,
                Life::Waiting => 0,
                Life::Unforked => continue,
            };
            let shared = common_prefix(&leader.tokens, wanted);
            let gain = if leader.stops.contains(&shared) { 1 } else { WORTH_WAITING };
            if shared >= cached + gain && computed < shared {
                leader.stops.insert(shared);
                waits = true;
            }
        }
        waits
    }

    fn begin_load(&mut self, index: usize, resume: Resume) {
        let sequence = &mut self.active[index];
        if let Some(admission) = &mut sequence.admission {
            admission.matched = resume.matched;
            admission.reused = resume.cells;
            admission.tier = self.cache.tier(&resume);
        }
        // One prompt has branched here, so more may.
        sequence.stops.extend((resume.matched < sequence.tokens.len()).then_some(resume.matched));
        sequence.life = Life::Loading(self.cache.begin_load(resume));
    }

    fn carry_load(&mut self, index: usize, budget: &mut u64) {
        let sequence = &mut self.active[index];
        sequence.life = match std::mem::replace(&mut sequence.life, Life::Waiting) {
            Life::Loading(load) => match self.cache.load(load, budget) {
                Progress::Arrived(hold) => {
                    self.admissions.extend(sequence.admission.take().map(|admission| (sequence.id, admission)));
                    self.cache.unpin(std::mem::take(&mut self.slots[sequence.slot.0].restored));
                    // After a preemption it takes back its own cells, even if it would not take others'.
                    sequence.reuse = true;
                    Life::Running(hold)
                }
                Progress::Pending { load, busy } => {
                    self.transferring |= busy;
                    Life::Loading(load)
                }
                Progress::Lost => {
                    self.transferring = true;
                    Life::Waiting
                }
            },
            other => other,
        };
    }
}
