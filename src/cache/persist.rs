//! What is written to the disk tier, and what is written again because it did not arrive.

use std::collections::{BTreeSet, VecDeque};

use super::{BlobId, Cache, Namespace};
use crate::Token;

/// The blobs that are due on disk.
#[derive(Default)]
pub struct Writes {
    /// Oldest first.
    queued: VecDeque<BlobId>,
    /// Those that wait for [`Cache::retry_writes`], or for a request that uses them.
    postponed: BTreeSet<BlobId>,
}

impl Writes {
    pub fn is_empty(&self) -> bool {
        self.queued.is_empty()
    }
}

impl Cache {
    /// Everything that a saved copy of this path would hold becomes due on disk.
    pub(super) fn queue_for_disk(&mut self, namespace: Namespace, tokens: &[Token]) {
        if self.config.disk_bytes == 0 {
            return;
        }
        // Even with no new page, the path has been used.
        self.store.index_is_stale = true;
        for piece in self.survey(namespace, tokens).pages() {
            let blob = self.store.get_mut(piece.blob).expect("a survey lists live blobs");
            if !blob.on_disk && (!blob.due_on_disk || self.writes.postponed.remove(&piece.blob)) {
                blob.due_on_disk = true;
                self.writes.queued.push_back(piece.blob);
            }
        }
    }

    /// Sends about `budget` bytes to the disk, and returns whether more are due.
    pub fn flush(&mut self, mut budget: u64) -> bool {
        while budget > 0
            && let Some(id) = self.writes.queued.pop_front()
        {
            budget = budget.saturating_sub(self.write_if_due(id));
        }
        !self.writes.is_empty()
    }

    /// Returns the bytes written. A blob displaces only files that rank below it.
    pub(super) fn write_if_due(&mut self, id: BlobId) -> u64 {
        let Some(blob) = self.store.get_mut(id).filter(|blob| blob.due_on_disk) else { return 0 };
        blob.due_on_disk = false;
        let own = blob.rank();
        let group = blob.group;
        let bytes = self.store.bytes(group);
        while self.store.disk_bytes + bytes > self.config.disk_bytes {
            match self.store.disk_shelf.least(self.clock) {
                Some((rank, victim)) if rank.priority(self.clock) <= own.priority(self.clock) => {
                    self.store.drop_disk(victim);
                }
                _ => return 0,
            }
        }
        self.store.persist(id);
        bytes
    }

    /// Every blob that has been sent to the disk, and is thought to be there.
    pub fn on_disk(&self) -> Vec<BlobId> {
        self.store.all().filter(|(_, blob)| blob.on_disk).map(|(id, _)| id).collect()
    }

    /// A blob's file could not be written, or is gone. If it has another copy, it is due again. Whatever else is queued
    /// would fare no better just now.
    pub fn not_on_disk(&mut self, id: BlobId) {
        if self.store.get(id).is_none_or(|blob| !blob.on_disk) {
            return;
        }
        self.store.drop_disk(id);
        if let Some(blob) = self.store.get_mut(id) {
            blob.due_on_disk = true;
            self.writes.postponed.insert(id);
        }
        self.writes.postponed.extend(self.writes.queued.drain(..));
    }

    pub fn retry_writes(&mut self) {
        let postponed = std::mem::take(&mut self.writes.postponed);
        let is_due = |id: &BlobId| self.store.get(*id).is_some_and(|blob| blob.due_on_disk);
        self.writes.queued.extend(postponed.into_iter().filter(is_due));
    }
}
