//! What leaves a tier when it is full, and what is written to disk.
//!
//! A checkpoint is worth the tokens that it saves over the one before it, divided by its age. The evenly spaced ones
//! count for far less, so they are thinned first. A page is worth as much as the best checkpoint that needs it. In a
//! model that needs no checkpoints this comes down to least recent use, the deepest page first. What an idle slot
//! needs to continue goes after everything else.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::store::{Blob, BlobId};
use super::tree::{NodeId, ROOT};
use super::{Cache, Mark, SlotId};
use crate::Token;
use crate::program::{Group, PageId};

const PERIODIC_WEIGHT: f32 = 1.0 / 1024.0;
/// More than any checkpoint's worth, at any age.
const SLOT_WORTH: f32 = 1e30;

/// The least goes first: worth, then last use, then the deepest. The bits of a positive float sort as it does.
type Rank = (u32, u64, Reverse<usize>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Loan {
    Device(usize),
    Ram,
    Disk,
}

/// Ranking walks the whole tree, so one ranking serves several evictions.
#[derive(Default)]
pub struct Victims {
    ranks: HashMap<BlobId, Rank>,
    /// The next to go is last.
    queues: HashMap<Loan, Vec<BlobId>>,
    nodes_after_pruning: usize,
}

impl Cache {
    /// Starts a new moment: what is used from now on is younger than everything else.
    pub(super) fn tick(&mut self) {
        self.clock += 1;
        self.victims.queues.clear();
        self.prune();
    }

    /// Tells what a slot holds now that it is idle, or with no tokens, that it is not.
    pub fn favour(&mut self, slot: SlotId, tokens: &[Token]) {
        tokens.clone_into(self.idle.entry(slot).or_default());
        self.victims.queues.clear();
    }

    /// A page with one holder. The pool has one that no sequence holds.
    pub(super) fn allocate(&mut self, group: usize) -> PageId {
        loop {
            if let Some(page) = self.store.take_free(group) {
                return page;
            }
            let id = self.victim(Loan::Device(group)).expect("a page that is neither held nor free has a blob");
            if self.store.get(id).is_some_and(|blob| blob.pins > 0) || self.config.ram_bytes >= self.store.bytes(group)
            {
                self.store.spill(id);
            } else {
                self.write_if_due(id);
            }
            self.store.drop_page(id);
            self.trim_ram();
        }
    }

    pub(super) fn trim_ram(&mut self) {
        while self.store.ram_bytes > self.config.ram_bytes
            && let Some(id) = self.victim(Loan::Ram)
        {
            self.write_if_due(id);
            self.store.drop_ram(id);
        }
    }

    pub(super) fn trim_disk(&mut self) {
        while self.store.disk_bytes > self.config.disk_bytes
            && let Some(id) = self.victim(Loan::Disk)
        {
            self.store.drop_disk(id);
        }
    }

    /// Everything that a saved copy of this path would hold becomes due on disk.
    pub(super) fn queue_for_disk(&mut self, tokens: &[Token]) {
        if self.config.disk_bytes == 0 {
            return;
        }
        for piece in self.survey(tokens).pages() {
            let blob = self.store.get_mut(piece.blob).expect("a survey lists live blobs");
            if !blob.on_disk && !std::mem::replace(&mut blob.due_on_disk, true) {
                self.unwritten.push_back(piece.blob);
            }
        }
    }

    /// Sends about `budget` bytes to the disk, and returns whether more are due.
    pub fn flush(&mut self, mut budget: u64) -> bool {
        while budget > 0
            && let Some(id) = self.unwritten.pop_front()
        {
            budget = budget.saturating_sub(self.write_if_due(id));
        }
        !self.unwritten.is_empty()
    }

    /// Returns the bytes written. A blob displaces only files that rank below it.
    fn write_if_due(&mut self, id: BlobId) -> u64 {
        let Some(blob) = self.store.get_mut(id).filter(|blob| blob.due_on_disk) else { return 0 };
        blob.due_on_disk = false;
        let group = blob.group;
        let bytes = self.store.bytes(group);
        while self.store.disk_bytes + bytes > self.config.disk_bytes {
            let Some(victim) = self.victim(Loan::Disk) else { return 0 };
            if self.victims.ranks.get(&id).is_some_and(|own| self.victims.ranks.get(&victim) > Some(own)) {
                self.victims.queues.entry(Loan::Disk).or_default().push(victim);
                return 0;
            }
            self.store.drop_disk(victim);
        }
        self.store.persist(id);
        bytes
    }

    fn can_leave(&self, shelf: Loan, blob: &Blob) -> bool {
        match shelf {
            Loan::Device(group) => {
                blob.group == group && blob.page.is_some_and(|page| !self.store.is_held(group, page))
            }
            Loan::Ram => blob.in_ram && blob.pins == 0,
            Loan::Disk => blob.on_disk && blob.pins == 0,
        }
    }

    fn victim(&mut self, shelf: Loan) -> Option<BlobId> {
        while let Some(id) = self.victims.queues.get_mut(&shelf).and_then(Vec::pop) {
            if self.store.get(id).is_some_and(|blob| self.can_leave(shelf, blob)) {
                return Some(id);
            }
        }
        let mut queue: Vec<_> =
            self.store.all().filter(|(_, blob)| self.can_leave(shelf, blob)).map(|(id, _)| id).collect();
        if !queue.is_empty() {
            self.victims.ranks = self.rank();
        }
        queue.sort_by_cached_key(|id| self.victims.ranks.get(id).copied());
        // Each loss raises the worth of the next checkpoint, so only the lowest ranks are trusted.
        queue.truncate(queue.len().div_ceil(8));
        queue.reverse();
        let first = queue.pop();
        self.victims.queues.insert(shelf, queue);
        first
    }

    fn rank(&self) -> HashMap<BlobId, Rank> {
        let nodes = self.tree.nodes();
        let recurrent = self.recurrent_group();
        let mut last_checkpoint = vec![0; self.tree.capacity()];
        let mut own = vec![0.0_f32; self.tree.capacity()];
        for &id in &nodes {
            let node = &self.tree[id];
            let previous = last_checkpoint[node.parent().0];
            let mark = node.mark.filter(|_| recurrent.is_none_or(|group| self.blob(id, group).is_some()));
            let weight = match mark {
                Some(Mark::Boundary) => 1.0,
                // Rounder positions last longer, so that thinning leaves the rest evenly spaced.
                Some(Mark::Periodic) => PERIODIC_WEIGHT * (1.0 + node.end().trailing_zeros() as f32 / 64.0),
                None => 0.0,
            };
            own[id.0] = weight * (node.end() - previous) as f32 / (1 + self.clock.saturating_sub(node.used)) as f32;
            last_checkpoint[id.0] = if mark.is_some() { node.end() } else { previous };
        }
        for tokens in self.idle.values() {
            let (path, matched) = self.tree.walk(tokens);
            if let Some(&end) = path.last().filter(|_| matched == tokens.len()) {
                own[end.0] = SLOT_WORTH / (1 + self.clock.saturating_sub(self.tree[end].used)) as f32;
            }
        }
        let mut below = own.clone();
        let mut ranks: HashMap<BlobId, Rank> = HashMap::new();
        let mut raise = |id: NodeId, group: usize, worth: f32| {
            if let Some(blob) = self.tree[id].blobs[group] {
                let rank = (worth.to_bits(), self.tree[id].used, Reverse(self.tree[id].end()));
                ranks.entry(blob).and_modify(|known| *known = rank.max(*known)).or_insert(rank);
            }
        };
        for &id in nodes.iter().rev() {
            let parent = self.tree[id].parent().0;
            below[parent] = below[parent].max(below[id.0]);
            for (group, kind) in self.groups() {
                raise(id, group, if self.keeps_all(kind) { below[id.0] } else { own[id.0] });
                if matches!(kind, Group::Window(_)) && own[id.0] > 0.0 {
                    let first = kind.first_visible(self.tree[id].end());
                    let mut above = self.tree[id].parent();
                    while above != ROOT && self.tree[above].end() > first {
                        raise(above, group, own[id.0]);
                        above = self.tree[above].parent();
                    }
                }
            }
        }
        ranks
    }

    /// Removes the leaves that hold nothing, so that the tree's size follows what is cached.
    fn prune(&mut self) {
        if self.tree.len() < 2 * self.victims.nodes_after_pruning {
            return;
        }
        for node in self.tree.nodes().into_iter().rev() {
            if self.tree.is_leaf(node) && self.groups().all(|(group, _)| self.blob(node, group).is_none()) {
                self.tree.remove(node, &mut self.store);
            }
        }
        self.victims.nodes_after_pruning = self.tree.len();
    }
}
