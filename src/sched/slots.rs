//! Slots: which one a request gets, and saving, restoring and erasing them.

use super::{Job, Scheduler, SequenceId};
use crate::Token;
use crate::cache::{BlobId, Namespace, SlotId, Snapshot, common_prefix};

#[derive(Debug, Default)]
pub struct Slot {
    /// What its last sequence computed.
    pub tokens: Vec<Token>,
    pub namespace: Namespace,
    pub sequence: Option<SequenceId>,
    used: u64,
    /// A restored file stays pinned in RAM, whatever the budget, until the slot is next used.
    pub(super) restored: Vec<BlobId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SlotReason {
    Requested,
    LongestPrefix,
    LeastRecentlyUsed,
}

impl Scheduler {
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// A slot for each of the job's completions, or none.
    pub(super) fn choose_slots(&self, job: &Job) -> Option<Vec<(SlotId, SlotReason)>> {
        let mut idle: Vec<_> =
            (0..self.slots.len()).map(SlotId).filter(|id| self.slots[id.0].sequence.is_none()).collect();
        if idle.len() < job.completions || job.slot.is_some_and(|slot| !idle.contains(&slot)) {
            return None;
        }
        idle.sort_by_key(|id| self.slots[id.0].used);
        let first = match job.slot {
            Some(slot) => (slot, SlotReason::Requested),
            None => self.most_similar(&idle, job).unwrap_or((idle[0], SlotReason::LeastRecentlyUsed)),
        };
        let others = idle.into_iter().filter(|&slot| slot != first.0).map(|slot| (slot, SlotReason::LeastRecentlyUsed));
        Some([first].into_iter().chain(others).take(job.completions).collect())
    }

    fn most_similar(&self, idle: &[SlotId], job: &Job) -> Option<(SlotId, SlotReason)> {
        let prompt = &job.prompt;
        let alike = idle.iter().filter(|id| self.slots[id.0].namespace == job.namespace);
        let (shared, slot) =
            alike.map(|&id| (common_prefix(&self.slots[id.0].tokens, prompt), id)).max_by_key(|best| best.0)?;
        let similar = self.config.similarity > 0.0 && shared as f32 > self.config.similarity * prompt.len() as f32;
        // Where only slots keep anything, taking this one would destroy the conversation that the prompt branches from.
        let held = self.slots[slot.0].tokens.len();
        let spare_it =
            self.config.slots_only && shared < held.min(prompt.len()) && self.slots[idle[0].0].tokens.is_empty();
        (similar && !spare_it).then_some((slot, SlotReason::LongestPrefix))
    }

    pub(super) fn occupy(&mut self, slot: SlotId, id: SequenceId) {
        self.slots[slot.0].sequence = Some(id);
        self.cache.favour(slot, Namespace::BASE, &[]);
    }

    /// A slot's contents have changed, and no sequence runs in it.
    pub(super) fn vacate(&mut self, slot: SlotId) {
        self.clock += 1;
        self.slots[slot.0].sequence = None;
        self.slots[slot.0].used = self.clock;
        self.cache.favour(slot, self.slots[slot.0].namespace, &self.slots[slot.0].tokens);
        if self.config.slots_only {
            let held = self.slots.iter().map(|slot| (slot.namespace, &slot.tokens[..]));
            let wanted = self.active.iter().map(|sequence| (sequence.namespace, &sequence.tokens[..]));
            self.cache.retain(held.chain(wanted));
        }
    }

    /// An idle slot's contents, pinned until they are given to `Cache::unpin`.
    pub(super) fn save(&mut self, slot: SlotId) -> Snapshot<BlobId> {
        self.cache.snapshot(self.slots[slot.0].namespace, &self.slots[slot.0].tokens)
    }

    /// Replaces an idle slot's contents. The caller puts the pages that come back in RAM.
    pub fn restore<B>(&mut self, slot: SlotId, snapshot: Snapshot<B>) -> Vec<(BlobId, B)> {
        self.slots[slot.0].tokens = snapshot.tokens.clone();
        self.slots[slot.0].namespace = snapshot.namespace;
        let taken = self.cache.restore(snapshot, slot);
        let before = std::mem::take(&mut self.slots[slot.0].restored);
        // The slot may have held the same file, whose blobs then serve the new contents.
        let pinned = self.save(slot).pages().map(|piece| piece.blob).collect();
        self.slots[slot.0].restored = pinned;
        self.cache.unpin(before.into_iter().chain(taken.iter().map(|(blob, _)| *blob)));
        self.vacate(slot);
        taken
    }

    /// Takes an idle scheduler's cache off the device.
    pub fn park(&mut self) {
        for slot in &mut self.slots {
            self.cache.unpin(std::mem::take(&mut slot.restored));
        }
        self.cache.leave_device();
    }

    /// Goes on where `parked` stopped, which had as many slots. This one has run nothing yet.
    pub fn wake(&mut self, parked: Self) {
        let config = self.cache.config().clone();
        self.cache = parked.cache;
        self.cache.return_to_device(config);
        self.slots = parked.slots;
        self.clock = parked.clock;
        self.preemptions = parked.preemptions;
    }

    /// Empties an idle slot and returns how many tokens it held.
    pub fn erase(&mut self, slot: SlotId) -> usize {
        let Slot { tokens, restored, .. } = std::mem::take(&mut self.slots[slot.0]);
        self.cache.erase(slot);
        self.cache.unpin(restored);
        tokens.len()
    }
}
