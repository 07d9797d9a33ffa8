//! The tree as the disk tier records it: once whole, and from then on the nodes that have changed.
//!
//! A node names its blobs whether or not they are on disk, so writing or deleting a file changes no node. The files
//! that exist decide.

use std::collections::{BTreeMap, HashMap};

use super::tree::{NodeId, ROOT};
use super::{BlobId, Cache, Mark, Namespace, Owners, StoredPage};
use crate::Token;
use crate::program::PAGE_CELLS;

/// An index is written whole again once its changes outnumber the tree's nodes by this many.
const SPARE_CHANGES: usize = 1024;
/// An earlier process may have used ids after the last that its index names, but not this many.
const ID_GAP: u64 = 1 << 32;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Index {
    /// Whether it replaces what came before, or amends it.
    pub is_whole: bool,
    /// By their numbers. 0 is the root.
    pub nodes: BTreeMap<usize, IndexNode>,
}

impl Index {
    pub fn amend(&mut self, later: Self) {
        if later.is_whole {
            self.nodes.clear();
        }
        for (number, node) in later.nodes {
            if node.tokens.is_empty() {
                self.nodes.remove(&number);
            } else {
                self.nodes.insert(number, node);
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IndexNode {
    pub parent: usize,
    pub namespace: Namespace,
    /// None if the node has been removed.
    pub tokens: Vec<Token>,
    pub mark: Option<Mark>,
    pub owners: Owners,
    pub used: u64,
    pub blobs: Vec<StoredPage<BlobId>>,
}

impl Cache {
    /// What the index on disk lacks, once everything due has been sent. The files that it no longer names are deleted
    /// by the next actions, which must wait until it is written.
    pub fn take_index(&mut self) -> Option<Index> {
        if !self.store.index_is_stale || !self.writes.is_empty() {
            return None;
        }
        self.store.delete_superseded();
        self.store.index_is_stale = false;
        let mut changed = std::mem::take(&mut self.tree.changed);
        changed.remove(&ROOT);
        let changes = self.index_changes.map(|earlier| earlier + changed.len());
        let changes = changes.filter(|&changes| changes <= self.tree.len() + SPARE_CHANGES);
        self.index_changes = changes.or(Some(0));
        let is_whole = changes.is_none();
        let nodes = if is_whole { self.tree.nodes() } else { changed.into_iter().collect() };
        Some(Index { is_whole, nodes: nodes.into_iter().map(|node| (node.0, self.record(node))).collect() })
    }

    /// The next index is whole: the one on disk is missing or cut short, or holds tokens that are to be forgotten.
    pub fn rewrite_index(&mut self) {
        self.index_changes = None;
        self.store.index_is_stale = true;
    }

    fn record(&self, id: NodeId) -> IndexNode {
        let node = &self.tree[id];
        let page =
            |&id: &BlobId| self.store.get(id).map(|blob| StoredPage { group: blob.group, end: blob.end, blob: id });
        IndexNode {
            parent: node.parent().0,
            namespace: node.namespace,
            tokens: node.tokens.clone(),
            mark: node.mark,
            owners: node.owners,
            used: node.used,
            blobs: node.blobs.iter().flatten().filter_map(page).collect(),
        }
    }

    /// Fills an empty cache from an earlier process's index. A node that makes no sense is left out with all below it.
    pub fn adopt(&mut self, index: Index, has_file: impl Fn(BlobId) -> bool) {
        let named = index.nodes.values().flat_map(|node| &node.blobs).map(|page| page.blob.0);
        self.store.skip_ids(named.filter(|&id| id <= u64::MAX / 2).max().unwrap_or(0) + ID_GAP);
        let mut children = HashMap::<usize, Vec<_>>::new();
        for (number, node) in index.nodes {
            children.entry(node.parent).or_default().push((number, node));
        }
        // Each node comes after its parent, whose place in the list `parents` has.
        let mut nodes = Vec::new();
        let mut parents = Vec::new();
        let mut open = vec![(0, None)];
        while let Some((number, place)) = open.pop() {
            let parent = place.map_or(ROOT, |place| nodes[place]);
            for (number, node) in children.remove(&number).unwrap_or_default() {
                if let Some(id) = self.adopt_node(parent, node, &has_file) {
                    open.push((number, Some(nodes.len())));
                    nodes.push(id);
                    parents.push(place);
                }
            }
        }
        for &id in nodes.iter().rev() {
            let parent = self.tree[id].parent();
            let owners = self.tree[id].owners;
            self.tree[parent].owners.include(owners);
            self.tree[parent].used = self.tree[parent].used.max(self.tree[id].used);
        }
        self.clock = self.tree[ROOT].used.min(u64::MAX / 2);
        self.rank(&nodes, |index| parents[index], 0);
        self.trim_disk();
        self.prune();
    }

    fn adopt_node(&mut self, parent: NodeId, node: IndexNode, has_file: impl Fn(BlobId) -> bool) -> Option<NodeId> {
        let IndexNode { namespace, tokens, mark, owners, used, blobs, .. } = node;
        let in_one_page = self.tree[parent].end() % PAGE_CELLS + tokens.len() <= PAGE_CELLS;
        let is_in_place = parent == ROOT || self.tree[parent].namespace == namespace;
        if !in_one_page || !is_in_place || self.tree.child(parent, namespace, *tokens.first()?).is_some() {
            return None;
        }
        let id = self.tree.add(parent, namespace, tokens);
        self.tree[id].mark = mark;
        self.tree[id].owners = owners;
        self.tree[id].used = used;
        for StoredPage { group, end, blob } in blobs {
            let same_group = self.store.get(blob).is_none_or(|known| known.group == group);
            let is_sound = same_group && blob.0 <= u64::MAX / 2 && end >= self.tree[id].end();
            if is_sound && has_file(blob) && self.tree[id].blobs.get(group) == Some(&None) {
                self.store.on_disk(blob, group, end);
                self.store.link(blob);
                self.tree[id].blobs[group] = Some(blob);
            }
        }
        Some(id)
    }
}
