//! What leaves a tier when it is full.
//!
//! That goes first whose worth is least for its age. A checkpoint is worth about the tokens that it saves over the one
//! before it. The evenly spaced ones count for far less, so they are thinned first. A page is worth as much as the best
//! checkpoint that needs it. In a model that needs no checkpoints this comes down to least recent use, the deepest page
//! first. What an idle slot needs to continue goes after everything else.
//!
//! A blob's worth follows from its own path, so a request ranks only what it has used.

use std::collections::BTreeSet;

use super::shelf::Worth;
use super::tree::{NodeId, ROOT};
use super::{BlobId, Cache, Mark, Namespace, SlotId};
use crate::Token;
use crate::program::{Group, PageId};

/// An evenly spaced checkpoint is worth 2¹⁰ times less than another that saves as much.
const BOUNDARY_BONUS: u8 = 10;

/// What an idle slot holds.
#[derive(Default)]
pub struct IdleSlot {
    pub cells: usize,
    blobs: BTreeSet<BlobId>,
}

/// Where the last checkpoints on a path are.
#[derive(Clone, Copy, Default)]
struct Previous {
    checkpoint: usize,
    boundary: usize,
}

/// By the roundest position that lies between two checkpoints, which is more than half their distance. The first after a
/// rounder position lasts longer, so that thinning leaves the rest evenly spaced.
fn worth(previous: usize, position: usize, bonus: u8) -> Worth {
    Worth(1 + bonus + (previous ^ position).ilog2() as u8)
}

impl Cache {
    /// Starts a new moment: what is used from now on is younger than everything else.
    pub(super) fn tick(&mut self) {
        self.clock += 1;
        if self.tree.len() >= 2 * self.nodes_after_pruning {
            self.prune();
        }
    }

    /// Tells what a slot holds now that it is idle, or with no tokens, that it is not.
    pub fn favour(&mut self, slot: SlotId, namespace: Namespace, tokens: &[Token]) {
        let (_, _, pages) = self.state_of(namespace, tokens);
        let blobs: BTreeSet<_> = pages.iter().map(|page| page.blob).collect();
        for &blob in &blobs {
            self.store.favour(blob, 1);
        }
        let before = self.idle.insert(slot, IdleSlot { cells: tokens.len(), blobs });
        for blob in before.unwrap_or_default().blobs {
            self.store.favour(blob, -1);
        }
    }

    /// A longer page has taken the place of `old`, also for the idle slots.
    pub(super) fn pass_favours_on(&mut self, old: BlobId, new: BlobId) {
        for slot in self.idle.values_mut() {
            if slot.blobs.contains(&old) && slot.blobs.insert(new) {
                self.store.favour(new, 1);
            }
        }
    }

    /// A page with one holder. The pool has one that no sequence holds.
    pub(super) fn allocate(&mut self, group: usize) -> PageId {
        loop {
            if let Some(page) = self.store.take_free(group) {
                return page;
            }
            let least = self.store.device_shelf(group).least(self.clock);
            let (_, id) = least.expect("a page that is neither held nor free has a blob");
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
            && let Some((_, id)) = self.store.ram_shelf.least(self.clock)
        {
            self.write_if_due(id);
            self.store.drop_ram(id);
        }
    }

    pub(super) fn trim_disk(&mut self) {
        while self.store.disk_bytes > self.config.disk_bytes
            && let Some((_, id)) = self.store.disk_shelf.least(self.clock)
        {
            self.store.drop_disk(id);
        }
    }

    /// Ranks the blobs of a path. The windows of its checkpoints before `from` have their worth already.
    pub(super) fn rank_path(&mut self, path: &[NodeId], from: usize) {
        self.rank(path, |index| index.checked_sub(1), from);
    }

    /// Each of `nodes` comes after its parent, whose place among them `parent_of` gives.
    pub(super) fn rank(&mut self, nodes: &[NodeId], parent_of: impl Fn(usize) -> Option<usize>, from: usize) {
        let recurrent = self.recurrent_group();
        let mut own = vec![Worth::default(); nodes.len()];
        let mut last = vec![Previous::default(); nodes.len()];
        for (index, &id) in nodes.iter().enumerate() {
            let previous = parent_of(index).map(|parent| last[parent]).unwrap_or_default();
            let end = self.tree[id].end();
            last[index] = previous;
            match self.tree[id].mark.filter(|_| recurrent.is_none_or(|group| self.blob(id, group).is_some())) {
                Some(Mark::Boundary) => {
                    own[index] = worth(previous.boundary, end, BOUNDARY_BONUS);
                    last[index] = Previous { checkpoint: end, boundary: end };
                }
                Some(Mark::Periodic) => {
                    own[index] = worth(previous.checkpoint, end, 0);
                    last[index].checkpoint = end;
                }
                None => {}
            }
        }
        let mut below = own.clone();
        for (index, &id) in nodes.iter().enumerate().rev() {
            if let Some(parent) = parent_of(index) {
                below[parent] = below[parent].max(below[index]);
            }
            let end = self.tree[id].end();
            for group in 0..self.config.pools.len() {
                let kind = self.group(group);
                self.raise(id, group, if self.keeps_all(kind) { below[index] } else { own[index] });
                if matches!(kind, Group::Window(_)) && own[index] > Worth::default() && end >= from {
                    let mut above = self.tree[id].parent();
                    while above != ROOT && self.tree[above].end() > kind.first_visible(end) {
                        self.raise(above, group, own[index]);
                        above = self.tree[above].parent();
                    }
                }
            }
        }
    }

    fn raise(&mut self, node: NodeId, group: usize, worth: Worth) {
        if let Some(blob) = self.tree[node].blobs[group] {
            self.store.raise(blob, worth, self.tree[node].used);
        }
    }

    /// Removes the leaves that hold nothing, so that the tree's size follows what is cached.
    pub(super) fn prune(&mut self) {
        for node in self.tree.nodes().into_iter().rev() {
            if self.tree.is_leaf(node) && self.groups().all(|(group, _)| self.blob(node, group).is_none()) {
                self.tree.remove(node, &mut self.store);
            }
        }
        self.nodes_after_pruning = self.tree.len();
    }
}
