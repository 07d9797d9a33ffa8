//! The cache as it is stored: one path for a slot file, and the whole tree for the disk tier.

use std::collections::HashSet;

use super::store::{BlobId, Residence};
use super::tree::{NodeId, ROOT};
use super::{Cache, Mark, Owners, SlotId};
use crate::Token;
use crate::program::{Group, PAGE_CELLS};

/// The page of a group that holds the cells up to `end`, or the recurrent state at `end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StoredPage<B> {
    pub group: usize,
    pub end: usize,
    pub blob: B,
}

/// All that lets a sequence continue at its end, or branch at a checkpoint. `B` is a blob's id or its bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snapshot<B> {
    pub tokens: Vec<Token>,
    pub state: Vec<StoredPage<B>>,
    /// Each has only the pages that nothing before it has.
    pub checkpoints: Vec<(usize, Mark, Vec<StoredPage<B>>)>,
}

impl<B> Snapshot<B> {
    pub fn pages(&self) -> impl Iterator<Item = &StoredPage<B>> {
        self.state.iter().chain(self.checkpoints.iter().flat_map(|(_, _, pages)| pages))
    }
}

/// The nodes that lead to a blob on disk, each after its parent.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Index(pub Vec<IndexNode>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IndexNode {
    /// Counting from 1; 0 is the root.
    pub parent: usize,
    pub tokens: Vec<Token>,
    pub mark: Option<Mark>,
    pub owners: Owners,
    pub used: u64,
    pub blobs: Vec<StoredPage<BlobId>>,
}

impl Cache {
    /// What the cache still has of `tokens`.
    pub(super) fn survey(&self, tokens: &[Token]) -> Snapshot<BlobId> {
        let cells = self.find(tokens, tokens.len()).cells;
        let (path, _) = self.tree.walk(&tokens[..cells]);
        let mut seen = HashSet::new();
        let mut state = Vec::new();
        for (group, kind) in self.groups() {
            let needed = self.needed(&path, group, if self.keeps_all(kind) { Group::Full } else { kind }, cells);
            state.extend(needed.into_iter().map(|(end, blob)| StoredPage { group, end, blob }));
        }
        seen.extend(state.iter().map(|piece| (piece.group, piece.end)));

        let mut checkpoints = Vec::new();
        for (index, &node) in path.iter().enumerate().rev().filter(|(_, node)| self.tree[**node].end() < cells) {
            let (Some(mark), position) = (self.tree[node].mark, self.tree[node].end()) else { continue };
            let mut pages = Vec::new();
            for (group, kind) in self.groups().filter(|(_, kind)| !self.keeps_all(*kind)) {
                let mut needed = self.needed(&path[..=index], group, kind, position);
                // The page that the checkpoint lies in is stored whole, so that later checkpoints can share it.
                if kind != Group::Recurrent && kind.first_visible(position) < position {
                    let end = position.next_multiple_of(PAGE_CELLS).min(cells);
                    let last = path[path.partition_point(|&node| self.tree[node].end() < end)];
                    if let Some(blob) = self.blob(last, group) {
                        needed.retain(|&(own, _)| own != position);
                        needed.push((end, blob));
                    }
                }
                let fresh = needed.into_iter().filter(|&(end, _)| seen.insert((group, end)));
                pages.extend(fresh.map(|(end, blob)| StoredPage { group, end, blob }));
            }
            checkpoints.push((position, mark, pages));
        }
        Snapshot { tokens: tokens.to_vec(), state, checkpoints }
    }

    /// As `survey`, with every piece pinned until it is given to [`Self::unpin`].
    pub fn snapshot(&mut self, tokens: &[Token]) -> Snapshot<BlobId> {
        let snapshot = self.survey(tokens);
        for piece in snapshot.pages() {
            self.store.pin(piece.blob);
        }
        snapshot
    }

    /// Where a pinned blob can be read, unless its only copy was a damaged file.
    pub fn place(&self, blob: BlobId) -> Option<Residence> {
        self.store.get(blob).map(|blob| blob.place())
    }

    /// Adds a snapshot to the tree. Returns the pages that the tree lacked, pinned, for the caller to put in RAM.
    /// No piece or checkpoint lies beyond the tokens.
    pub fn restore<B>(&mut self, snapshot: Snapshot<B>, slot: SlotId) -> Vec<(BlobId, B)> {
        self.tick();
        let Snapshot { tokens, state: mut pages, checkpoints } = snapshot;
        let mut path = self.tree.insert(&tokens, &mut self.store);
        self.mark(&mut path, pages.iter().map(|piece| piece.end).max().unwrap_or(0), Mark::Boundary);
        for (position, mark, more) in checkpoints {
            self.mark(&mut path, position, mark);
            pages.extend(more);
        }
        let mut taken = Vec::new();
        for StoredPage { group, end, blob: bytes } in pages {
            let length = self.tree.cut(&mut path, end, &mut self.store);
            let mut made = None;
            self.offer(&path[..length], group, |store| *made.insert(store.in_ram(group, end)));
            taken.extend(made.inspect(|&id| self.store.pin(id)).map(|id| (id, bytes)));
        }
        self.touch(&path, slot);
        self.queue_for_disk(&tokens);
        taken
    }

    /// A new index, once everything due is on disk and the last one is out of date. The files that it no longer
    /// names are deleted by the next actions, which must wait until it is written.
    pub fn take_index(&mut self) -> Option<Index> {
        if !self.store.index_is_stale || !self.unwritten.is_empty() {
            return None;
        }
        self.store.delete_superseded();
        self.store.index_is_stale = false;
        let on_disk = |node: NodeId| {
            let blobs = self.tree[node].blobs.iter().flatten().filter_map(|&id| Some((id, self.store.get(id)?)));
            blobs.filter(|(_, blob)| blob.on_disk).map(|(id, blob)| StoredPage {
                group: blob.group,
                end: blob.end,
                blob: id,
            })
        };
        let nodes = self.tree.nodes();
        let mut listed = vec![false; self.tree.capacity()];
        for &node in nodes.iter().rev() {
            listed[node.0] |= on_disk(node).next().is_some();
            listed[self.tree[node].parent().0] |= listed[node.0];
        }
        let mut numbers = vec![0; self.tree.capacity()];
        let mut index = Vec::new();
        for id in nodes.into_iter().filter(|node| listed[node.0]) {
            let node = &self.tree[id];
            let parent = numbers[node.parent().0];
            let tokens = node.tokens.clone();
            let blobs = on_disk(id).collect();
            index.push(IndexNode { parent, tokens, mark: node.mark, owners: node.owners, used: node.used, blobs });
            numbers[id.0] = index.len();
        }
        Some(Index(index))
    }

    /// Fills an empty cache from an earlier process's index, up to the first node that makes no sense.
    pub fn adopt(&mut self, index: Index) {
        let mut ids = vec![ROOT];
        for IndexNode { parent, tokens, mark, owners, used, blobs } in index.0 {
            let Some((&parent, &first)) = ids.get(parent).zip(tokens.first()) else { break };
            let in_one_page = self.tree[parent].end() % PAGE_CELLS + tokens.len() <= PAGE_CELLS;
            if !in_one_page || self.tree.child(parent, first).is_some() {
                break;
            }
            let id = self.tree.add(parent, tokens);
            self.tree[id].mark = mark;
            self.tree[id].owners = owners;
            self.tree[id].used = used;
            self.clock = self.clock.max(used.min(u64::MAX / 2));
            for StoredPage { group, end, blob } in blobs {
                let same_group = self.store.get(blob).is_none_or(|known| known.group == group);
                let is_sound = same_group && blob.0 <= u64::MAX / 2 && end >= self.tree[id].end();
                if is_sound && self.tree[id].blobs.get(group) == Some(&None) {
                    self.store.on_disk(blob, group, end);
                    self.store.link(blob);
                    self.tree[id].blobs[group] = Some(blob);
                }
            }
            ids.push(id);
        }
        self.trim_disk();
    }
}
