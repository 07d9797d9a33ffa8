//! From the queue to a slot, and from a slot to pages on the device.

use std::collections::BTreeSet;

use super::{Admission, Job, Life, Scheduler, Sequence, SequenceId};
use crate::cache::{Progress, Resume, common_prefix};

/// A request waits for a prefix that another is computing only if that saves this many tokens, or if the other
/// stops there anyway.
const WORTH_WAITING: usize = 16;

impl Scheduler {
    /// In order of arrival. A request for a busy slot lets others pass; a group that waits for enough slots does not,
    /// or it might wait for ever.
    pub(super) fn assign_slots(&mut self) {
        let mut index = 0;
        while let Some(job) = self.queue.get(index).filter(|_| self.active.len() < self.slots.len()) {
            let Some(slots) = self.choose_slots(job) else {
                if job.completions > 1 {
                    return;
                }
                index += 1;
                continue;
            };
            let Job { id: request, prompt, boundaries, reuse, .. } = self.queue.remove(index).expect("it is queued");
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
                self.active.push(Sequence { reuse, admission, life, ..sequence });
            }
        }
    }

    /// The pages that sequences with pages still need for the tokens that they have.
    pub(super) fn promised_pages(&self) -> usize {
        let promised = |sequence: &Sequence| match &sequence.life {
            Life::Running(hold) => self.cache.pages_to_reach(hold, sequence.tokens.len()),
            Life::Loading(load) => self.cache.pages_to_load(load, sequence.tokens.len()),
            Life::Waiting | Life::Unforked => 0,
        };
        self.active.iter().map(promised).sum()
    }

    /// Starts waiting sequences while their prompts fit, oldest first, and carries loads on.
    pub(super) fn start_sequences(&mut self) {
        let mut budget = self.config.transfer_bytes;
        let mut full = false;
        self.transferring = false;
        for index in 0..self.active.len() {
            if matches!(self.active[index].life, Life::Waiting) && !full {
                let Sequence { tokens, reuse, .. } = &self.active[index];
                let resume = if *reuse { self.cache.find(tokens, tokens.len() - 1) } else { Resume::default() };
                let needed = self.cache.pages_to_resume(&resume, tokens.len());
                if *reuse && self.await_prefix(index, resume.cells) {
                    continue;
                }
                full = self.promised_pages() + needed > self.cache.available_pages();
                if !full {
                    self.begin_load(index, resume);
                }
            }
            self.carry_load(index, &mut budget);
        }
    }

    /// If an older sequence is about to compute much more of this one's tokens than are cached, has it take a
    /// checkpoint there.
    fn await_prefix(&mut self, index: usize, cached: usize) -> bool {
        let (older, rest) = self.active.split_at_mut(index);
        let wanted = &rest[0].tokens[..rest[0].tokens.len() - 1];
        let mut waits = false;
        for leader in older {
            let computed = match &leader.life {
                Life::Running(hold) => hold.cells(),
                Life::Loading(load) => load.cells(),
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
