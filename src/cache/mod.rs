//! The prefix cache: one tree of tokens over full-attention pages, window pages and recurrent states.
//!
//! It deals in integers only. Whatever must happen to bytes is queued as an [`Action`] for the engine.
//!
//! A page or state in the tree is a *blob*, which may be on the device, in RAM, on disk, or in several of these.
//! A running sequence has a [`Hold`] on its device pages and *publishes* them to the tree as it goes. Cells never
//! change once written: a sequence copies a partly filled page before it adds to it, unless it made that page.

mod evict;
mod hold;
mod index;
mod outline;
mod park;
mod persist;
mod resume;
mod shelf;
mod snapshot;
mod spacing;
mod store;
mod tree;

use std::collections::{HashMap, HashSet};

pub use hold::Hold;
pub use index::{Index, IndexNode};
pub use resume::{Load, Progress, Resume, splits_image};
pub use snapshot::{Snapshot, StoredPage};
use store::Store;
pub use store::{Residence, Tier};
pub use tree::{Mark, Namespace, Owners, common_prefix};
use tree::{NodeId, Tree};

use crate::Token;
use crate::program::{Group, PAGE_CELLS, PageId};

/// Tokens between the evenly spaced checkpoints.
pub const CHECKPOINT_INTERVAL: usize = 512;

/// Names the contents of one page or state. An id is never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlobId(pub u64);

/// A client's handle on a position in the tree. It owns no memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotId(pub usize);

#[derive(Debug, Clone, Default)]
pub struct Config {
    pub pools: Vec<PoolConfig>,
    pub ram_bytes: u64,
    /// Zero without a disk tier.
    pub disk_bytes: u64,
    /// Window pages count as much as full ones, instead of only where a checkpoint needs them.
    pub swa_full: bool,
    /// The tokens that a recurrent state must save to be kept, unless it is of the last turn or at a branch point.
    pub checkpoint_spacing: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct PoolConfig {
    pub group: Group,
    pub pages: usize,
    pub page_bytes: u64,
}

/// What the engine must do, in this order, before the next step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Copy {
        group: usize,
        from: PageId,
        to: PageId,
    },
    /// Device to RAM.
    Spill {
        blob: BlobId,
        group: usize,
        page: PageId,
    },
    /// RAM to device.
    Fill {
        blob: BlobId,
        group: usize,
        page: PageId,
    },
    /// Free the RAM copy.
    Forget(BlobId),
    /// Write to disk from the page, or without one from RAM. [`Cache::not_on_disk`] reports a failure.
    Persist {
        blob: BlobId,
        group: usize,
        page: Option<PageId>,
        cells: usize,
    },
    /// Disk to RAM, in the background. [`Cache::fetched`] reports the outcome.
    Fetch {
        blob: BlobId,
        group: usize,
    },
    /// Remove the disk copy.
    Delete(BlobId),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
pub struct Usage {
    pub device_pages: usize,
    /// Pages that running sequences hold.
    pub pinned_pages: usize,
    /// The size of the full-attention pool, in cells, and how many of them running sequences hold.
    pub cells: usize,
    pub pinned_cells: usize,
    pub ram_bytes: u64,
    pub disk_bytes: u64,
}

pub struct Cache {
    config: Config,
    tree: Tree,
    store: Store,
    /// Counts uses of the tree; a node's age is measured in it.
    clock: u64,
    nodes_after_pruning: usize,
    idle: HashMap<SlotId, evict::IdleSlot>,
    writes: persist::Writes,
    /// The nodes that the disk's index has gained since it was written whole. With none, the next one is whole.
    index_changes: Option<usize>,
}

impl Cache {
    /// Blob ids count up from `first_blob`, which keeps them apart from those of an earlier process's files.
    pub fn new(config: Config, first_blob: u64) -> Self {
        let tree = Tree::new(config.pools.len());
        let store = Store::new(&config.pools, first_blob);
        Self {
            config,
            tree,
            store,
            clock: 0,
            nodes_after_pruning: 0,
            idle: HashMap::new(),
            writes: Default::default(),
            index_changes: None,
        }
    }

    pub fn groups(&self) -> impl Iterator<Item = (usize, Group)> + '_ {
        self.config.pools.iter().map(|pool| pool.group).enumerate()
    }

    fn group(&self, index: usize) -> Group {
        self.config.pools[index].group
    }

    pub fn recurrent_group(&self) -> Option<usize> {
        self.groups().find(|(_, group)| *group == Group::Recurrent).map(|(index, _)| index)
    }

    /// Whether resuming takes more than full pages.
    pub fn needs_checkpoints(&self) -> bool {
        self.groups().any(|(_, group)| group != Group::Full)
    }

    /// Whether every page of a group is worth keeping, and not only those before a checkpoint.
    fn keeps_all(&self, group: Group) -> bool {
        group == Group::Full || (self.config.swa_full && group != Group::Recurrent)
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.store.actions)
    }

    pub fn usage(&self) -> Usage {
        self.store.usage()
    }

    /// About how many tokens are cached in any tier.
    pub fn tokens(&self) -> usize {
        self.full_group().map_or(self.tree.tokens, |group| self.store.cells(group))
    }

    /// The blob that a node has for a group, unless it has been dropped.
    fn blob(&self, node: NodeId, group: usize) -> Option<BlobId> {
        self.tree[node].blobs[group].filter(|&blob| self.store.get(blob).is_some())
    }

    /// Records that `slot` has used this path just now.
    fn touch(&mut self, path: &[NodeId], slot: SlotId) {
        for &node in path {
            self.tree[node].used = self.clock;
            self.tree[node].owners.insert(slot);
        }
        self.tree.changed.extend(path.last());
    }

    /// Whether a blob holding the cells before `end` would add to what the node has.
    fn lacks(&self, node: NodeId, group: usize, end: usize) -> bool {
        self.tree[node].blobs[group].and_then(|blob| self.store.get(blob)).is_none_or(|blob| blob.end < end)
    }

    /// Offers a page that holds the cells before `end`, or the state at `end`, to the nodes that it serves. `path`
    /// ends there. `make` is called only if one of them takes it.
    fn offer(&mut self, path: &[NodeId], group: usize, mut make: impl FnMut(&mut Store) -> BlobId) {
        let Some(end) = path.last().map(|&node| self.tree[node].end()) else { return };
        let first = if self.group(group) == Group::Recurrent { end - 1 } else { (end - 1) / PAGE_CELLS * PAGE_CELLS };
        let mut made = None;
        for &node in path.iter().rev() {
            if self.tree[node].end() <= first {
                break;
            }
            if self.lacks(node, group, end) {
                let blob = *made.get_or_insert_with(|| make(&mut self.store));
                self.store.link(blob);
                self.tree.changed.insert(node);
                if let Some(old) = self.tree[node].blobs[group].replace(blob) {
                    self.pass_favours_on(old, blob);
                    self.store.unlink(old, store::Removal::Superseded);
                }
            }
        }
    }

    /// Forgets what no slot but this one has held, in every tier.
    pub fn erase(&mut self, slot: SlotId) {
        self.favour(slot, Namespace::BASE, &[]);
        for node in self.tree.nodes().into_iter().rev() {
            if !self.tree[node].owners.remove(slot) {
                continue;
            }
            self.rewrite_index();
            if self.tree[node].owners.is_empty() && self.tree.is_leaf(node) {
                self.tree.remove(node, &mut self.store);
            }
        }
    }

    /// Forgets everything that lies on none of these paths.
    pub fn retain<'a>(&mut self, paths: impl Iterator<Item = (Namespace, &'a [Token])>) {
        let mut kept = HashSet::new();
        for (namespace, tokens) in paths {
            let (mut path, matched) = self.tree.walk(namespace, tokens);
            let length = self.tree.cut(&mut path, matched, &mut self.store);
            kept.extend(path[..length].iter().copied());
        }
        for node in self.tree.nodes().into_iter().rev().filter(|node| !kept.contains(node)) {
            self.rewrite_index();
            self.tree.remove(node, &mut self.store);
        }
    }

    /// How often a blob has been looked at.
    #[cfg(test)]
    pub fn visits(&self) -> usize {
        self.store.visits.get()
    }

    /// Panics unless every count equals a recount. `holds` and `pins` are all that exist.
    #[cfg(test)]
    pub fn audit<'a>(&self, holds: impl Iterator<Item = &'a Hold>, pins: impl Iterator<Item = BlobId>) {
        let links = self.tree.nodes().into_iter().flat_map(|node| self.tree[node].blobs.clone()).flatten();
        self.store.audit(holds.flat_map(|hold| hold.pages(self.recurrent_group())), links, pins);
    }
}
