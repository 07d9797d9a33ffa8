//! One path of the cache, as a slot file stores it.

use std::collections::HashSet;

use super::store::Residence;
use super::tree::NodeId;
use super::{BlobId, Cache, Mark, Namespace, SlotId};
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
    pub namespace: Namespace,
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

impl Cache {
    /// The furthest position in `tokens` at which a sequence can continue, the path there, and the pages to keep for it.
    pub(super) fn state_of(
        &self,
        namespace: Namespace,
        tokens: &[Token],
    ) -> (usize, Vec<NodeId>, Vec<StoredPage<BlobId>>) {
        let cells = self.find(namespace, tokens, tokens.len()).cells;
        let (path, _) = self.tree.walk(namespace, &tokens[..cells]);
        let mut state = Vec::new();
        for (group, kind) in self.groups() {
            let needed = self.needed(&path, group, if self.keeps_all(kind) { Group::Full } else { kind }, cells);
            state.extend(needed.into_iter().map(|(end, blob)| StoredPage { group, end, blob }));
        }
        (cells, path, state)
    }

    /// What the cache still has of `tokens`.
    pub(super) fn survey(&self, namespace: Namespace, tokens: &[Token]) -> Snapshot<BlobId> {
        let (cells, path, state) = self.state_of(namespace, tokens);
        let mut seen: HashSet<_> = state.iter().map(|piece| (piece.group, piece.end)).collect();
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
        Snapshot { namespace, tokens: tokens.to_vec(), state, checkpoints }
    }

    /// As `survey`, with every piece pinned until it is given to [`Self::unpin`].
    pub fn snapshot(&mut self, namespace: Namespace, tokens: &[Token]) -> Snapshot<BlobId> {
        let snapshot = self.survey(namespace, tokens);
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
        let Snapshot { namespace, tokens, state: mut pages, checkpoints } = snapshot;
        let mut path = self.tree.insert(namespace, &tokens, &mut self.store);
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
        self.rank_path(&path, 0);
        self.queue_for_disk(namespace, &tokens);
        taken
    }
}
