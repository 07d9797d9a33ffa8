//! A radix tree of tokens in which no node crosses a page boundary.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use super::store::{Removal, Store};
use super::{BlobId, SlotId};
use crate::Token;
use crate::program::PAGE_CELLS;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub(super) usize);

pub const ROOT: NodeId = NodeId(0);

/// All besides its tokens that a path's cells depend on, as a hash: the adapters and their scales. Paths in different
/// namespaces share nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Namespace(pub u64);

impl Namespace {
    /// The model as it is.
    pub const BASE: Self = Self(0);
}

/// Why a position is a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// One of the evenly spaced ones, which are thinned first.
    Periodic,
    /// A message boundary, a branch point, or the end of a prompt or reply.
    Boundary,
}

/// A set of slots.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Owners(pub [u64; 4]);

impl Owners {
    pub const MAX_SLOTS: usize = 256;

    pub fn insert(&mut self, slot: SlotId) {
        self.0[slot.0 / 64] |= 1 << (slot.0 % 64);
    }

    /// Whether the slot was in the set.
    pub fn remove(&mut self, slot: SlotId) -> bool {
        let before = *self;
        self.0[slot.0 / 64] &= !(1 << (slot.0 % 64));
        before != *self
    }

    pub fn include(&mut self, others: Self) {
        for (own, other) in self.0.iter_mut().zip(others.0) {
            *own |= other;
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A node's namespace and first token. Only the root has children in several namespaces.
type ChildKey = (Namespace, Token);

#[derive(Default)]
pub struct Node {
    parent: usize,
    /// In the order of their keys.
    children: Vec<(ChildKey, NodeId)>,
    pub namespace: Namespace,
    pub start: usize,
    pub tokens: Vec<Token>,
    /// For each group: a page that is right up to this node's end at least, or the state at its end.
    pub blobs: Vec<Option<BlobId>>,
    /// Set if the node's end is a checkpoint.
    pub mark: Option<Mark>,
    /// The slots that have held this node.
    pub owners: Owners,
    pub used: u64,
    /// Whether it came after the last message of the last request that ended here or below.
    pub is_reply: bool,
}

impl Node {
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    pub fn parent(&self) -> NodeId {
        NodeId(self.parent)
    }

    pub fn children(&self) -> impl ExactSizeIterator<Item = NodeId> {
        self.children.iter().map(|&(_, child)| child)
    }

    fn key(&self) -> ChildKey {
        (self.namespace, self.tokens[0])
    }

    /// Where a child is, or would go.
    fn search(&self, key: ChildKey) -> Result<usize, usize> {
        self.children.binary_search_by_key(&key, |&(own, _)| own)
    }

    pub fn ends_page(&self) -> bool {
        self.end().is_multiple_of(PAGE_CELLS)
    }
}

pub struct Tree {
    nodes: Vec<Node>,
    free: Vec<NodeId>,
    /// In all nodes.
    pub tokens: usize,
    /// The nodes that have been added, changed or removed since the disk tier's last index. A node's owners and last
    /// use follow from those of the nodes below it, and do not count as a change.
    pub changed: BTreeSet<NodeId>,
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl IndexMut<NodeId> for Tree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0]
    }
}

impl Tree {
    pub fn new(groups: usize) -> Self {
        let root = Node { blobs: vec![None; groups], ..Node::default() };
        Self { nodes: vec![root], free: Vec::new(), tokens: 0, changed: BTreeSet::new() }
    }

    pub fn len(&self) -> usize {
        self.nodes.len() - self.free.len()
    }

    pub fn is_leaf(&self, node: NodeId) -> bool {
        self[node].children.is_empty()
    }

    /// Every node but the root, each after its parent.
    pub fn nodes(&self) -> Vec<NodeId> {
        let mut all = vec![ROOT];
        let mut next = 0;
        while let Some(&node) = all.get(next) {
            all.extend(self[node].children());
            next += 1;
        }
        all.split_off(1)
    }

    pub fn child(&self, node: NodeId, namespace: Namespace, token: Token) -> Option<NodeId> {
        self[node].search((namespace, token)).ok().map(|index| self[node].children[index].1)
    }

    /// The nodes along `tokens` and the number of tokens that match, which may end inside the last node.
    pub fn walk(&self, namespace: Namespace, tokens: &[Token]) -> (Vec<NodeId>, usize) {
        let mut path = Vec::new();
        let mut matched = 0;
        let mut node = ROOT;
        while let Some(child) = tokens.get(matched).and_then(|&token| self.child(node, namespace, token)) {
            path.push(child);
            matched += common_prefix(&self[child].tokens, &tokens[matched..]);
            if matched < self[child].end() {
                break;
            }
            node = child;
        }
        (path, matched)
    }

    /// The path that spells exactly `tokens`, made where it is missing.
    pub fn insert(&mut self, namespace: Namespace, tokens: &[Token], store: &mut Store) -> Vec<NodeId> {
        let (mut path, mut done) = self.walk(namespace, tokens);
        let length = self.cut(&mut path, done, store);
        path.truncate(length);
        while done < tokens.len() {
            let end = tokens.len().min((done + 1).next_multiple_of(PAGE_CELLS));
            path.push(self.add(path.last().copied().unwrap_or(ROOT), namespace, tokens[done..end].to_vec()));
            done = end;
        }
        path
    }

    pub fn add(&mut self, parent: NodeId, namespace: Namespace, tokens: Vec<Token>) -> NodeId {
        let key = (namespace, tokens[0]);
        self.tokens += tokens.len();
        let start = self[parent].end();
        let blobs = vec![None; self[ROOT].blobs.len()];
        let id = self.allocate(Node { parent: parent.0, namespace, start, tokens, blobs, ..Node::default() });
        let index = self[parent].search(key).expect_err("no child starts so");
        self[parent].children.insert(index, (key, id));
        id
    }

    fn allocate(&mut self, node: Node) -> NodeId {
        let id = self.free.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            NodeId(self.nodes.len() - 1)
        });
        self[id] = node;
        self.changed.insert(id);
        id
    }

    /// Makes a node of `path` end at `position`, and returns how many of its nodes lie before that.
    pub fn cut(&mut self, path: &mut Vec<NodeId>, position: usize, store: &mut Store) -> usize {
        let length = path.partition_point(|&node| self[node].start < position);
        let Some(&lower) = path[..length].last().filter(|&&node| self[node].end() > position) else { return length };
        let Node { parent, namespace, start, owners, used, is_reply, .. } = self[lower];
        let tokens: Vec<_> = self[lower].tokens.drain(..position - start).collect();
        // Pages serve both halves; a state belongs to the end alone.
        let blobs: Vec<_> = self[lower].blobs.iter().map(|blob| blob.filter(|&blob| store.is_page(blob))).collect();
        for &blob in blobs.iter().flatten() {
            store.link(blob);
        }
        let children = vec![(self[lower].key(), lower)];
        let upper = self.allocate(Node {
            parent,
            children,
            namespace,
            start,
            tokens,
            blobs,
            mark: None,
            owners,
            used,
            is_reply,
        });
        self[lower].parent = upper.0;
        self[lower].start = position;
        self.changed.insert(lower);
        let index = self.nodes[parent].search(self[upper].key()).expect("it is its parent's child");
        self.nodes[parent].children[index].1 = upper;
        path.insert(length - 1, upper);
        length
    }

    /// Removes a leaf.
    pub fn remove(&mut self, id: NodeId, store: &mut Store) {
        let node = std::mem::take(&mut self[id]);
        debug_assert!(node.children.is_empty());
        let index = self.nodes[node.parent].search(node.key()).expect("it is its parent's child");
        self.nodes[node.parent].children.remove(index);
        self.tokens -= node.tokens.len();
        self.changed.extend([id, node.parent()]);
        for blob in node.blobs.into_iter().flatten() {
            store.unlink(blob, Removal::Forgotten);
        }
        self.free.push(id);
    }
}

pub fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
