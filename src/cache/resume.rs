//! The resume rule, and bringing what it needs to the device.
//!
//! A sequence can continue at `p` when full groups hold the cells `[0, p)`, window groups hold `[p - w + 1, p)` and
//! the recurrent group holds the state at exactly `p`, in whichever tier.

use std::collections::{HashMap, VecDeque};

use super::store::{Residence, Tier};
use super::tree::NodeId;
use super::{Action, BlobId, Cache, Hold, Namespace};
use crate::Token;
use crate::program::{Group, PAGE_CELLS, PageTable};

/// How far ahead of the device a load reads from disk.
const READ_AHEAD_BYTES: u64 = 64 << 20;

/// Where a prompt can continue. It is good until the cache next changes.
#[derive(Debug, Clone, Default)]
pub struct Resume {
    /// The length of the longest prefix that the tree knows.
    pub matched: usize,
    /// The length of the longest one that the rule allows.
    pub cells: usize,
    /// Group by group, in the order of their cells.
    pub(super) blobs: Vec<BlobId>,
}

/// A hold that is on its way to the device. It must go back through [`Cache::abandon`] unless it arrives.
#[derive(Debug)]
pub struct Load {
    hold: Hold,
    /// Pinned.
    missing: VecDeque<BlobId>,
}

pub enum Progress {
    Arrived(Hold),
    /// `busy` is false while it only waits for the disk.
    Pending {
        load: Load,
        busy: bool,
    },
    /// A file was damaged. Look again for where to resume.
    Lost,
}

/// An image's cells attend to each other, so they are computed in one step and nothing resumes among them.
pub fn splits_image(tokens: &[Token], position: usize) -> bool {
    tokens.get(position.saturating_sub(1)..=position).is_some_and(|pair| pair.iter().all(|token| token.is_media()))
}

#[cfg(test)]
impl Resume {
    pub fn blobs(&self) -> impl Iterator<Item = BlobId> {
        self.blobs.iter().copied()
    }
}

impl Load {
    pub fn cells(&self) -> usize {
        self.hold.cells
    }

    /// What has arrived so far.
    pub fn hold(&self) -> &Hold {
        &self.hold
    }

    #[cfg(test)]
    pub fn pinned(&self) -> impl Iterator<Item = BlobId> {
        self.missing.iter().copied()
    }
}

impl Cache {
    /// The furthest position in `tokens`, up to `limit`, at which a sequence can continue.
    pub fn find(&self, namespace: Namespace, tokens: &[Token], limit: usize) -> Resume {
        let (path, matched) = self.tree.walk(namespace, tokens);
        let limit = limit.min(matched);
        // For each group, the first cell of the unbroken run of pages that reaches the node at hand.
        let mut runs = vec![0; self.config.pools.len()];
        let mut best = (0, 0);
        for (index, &id) in path.iter().enumerate().take_while(|(_, id)| self.tree[**id].start < limit) {
            let node = &self.tree[id];
            let position = node.end().min(limit);
            let mut usable = !splits_image(tokens, position);
            for (group, kind) in self.groups() {
                let present = self.blob(id, group).is_some();
                let first = kind.first_visible(position);
                usable &= match kind {
                    Group::Recurrent => present && position == node.end(),
                    Group::Full | Group::Window(_) => first == position || (present && first >= runs[group]),
                };
                if !present && node.ends_page() {
                    runs[group] = node.end();
                }
            }
            if usable {
                best = (index + 1, position);
            }
        }
        let (length, cells) = best;
        let blobs = self.groups().flat_map(|(group, kind)| self.needed(&path[..length], group, kind, cells));
        Resume { matched, cells, blobs: blobs.map(|(_, blob)| blob).collect() }
    }

    /// What a group of this kind has of that which continuing at `position`, in the last node of `path`, takes:
    /// each blob with the end of the cells that it gives.
    pub(super) fn needed(&self, path: &[NodeId], group: usize, kind: Group, position: usize) -> Vec<(usize, BlobId)> {
        let first = if kind == Group::Recurrent { position.saturating_sub(1) } else { kind.first_visible(position) };
        let from = path.partition_point(|&node| self.tree[node].end().min(position) <= first);
        let last_in_page = |node: &&NodeId| self.tree[**node].ends_page() || Some(*node) == path.last();
        let blob = |&node: &NodeId| Some((self.tree[node].end().min(position), self.blob(node, group)?));
        path[from..].iter().filter(last_in_page).filter_map(blob).collect()
    }

    /// The slowest tier that resuming reads.
    pub fn tier(&self, resume: &Resume) -> Option<Tier> {
        resume.blobs.iter().filter_map(|&blob| self.place(blob)).map(Residence::tier).max()
    }

    fn unheld_full_pages<'a>(&self, blobs: impl Iterator<Item = &'a BlobId>) -> usize {
        let full = blobs.filter_map(|&blob| self.store.get(blob)).filter(|blob| self.group(blob.group) == Group::Full);
        full.filter(|blob| blob.page.is_none_or(|page| !self.store.is_held(blob.group, page))).count()
    }

    fn growth(&self, from: usize, to: usize) -> usize {
        self.full_group().map_or(0, |_| to.div_ceil(PAGE_CELLS) - from / PAGE_CELLS)
    }

    /// How many available pages a sequence takes that resumes so and grows to `cells`.
    pub fn pages_to_resume(&self, resume: &Resume, cells: usize) -> usize {
        self.unheld_full_pages(resume.blobs.iter()) + self.growth(resume.cells, cells)
    }

    /// As [`Self::pages_to_resume`], for what is left of a load.
    pub fn pages_to_load(&self, load: &Load, cells: usize) -> usize {
        self.unheld_full_pages(load.missing.iter()) + self.growth(load.cells(), cells)
    }

    /// How many more full pages would be available to a sequence that resumes so, were these holds released.
    pub fn pages_held_only_by<'a>(&self, holds: impl Iterator<Item = &'a Hold>, resume: &Resume) -> usize {
        let Some(group) = self.full_group() else { return 0 };
        let mut counts = HashMap::new();
        for &page in holds.flat_map(|hold| &hold.tables[group].pages) {
            *counts.entry(page).or_insert(0) += 1;
        }
        let wanted = resume.blobs.iter().filter_map(|&blob| self.store.get(blob)).filter(|blob| blob.group == group);
        for page in wanted.filter_map(|blob| blob.page) {
            counts.remove(&page);
        }
        counts.into_iter().filter(|&(page, count)| self.store.holders(group, page) == count).count()
    }

    pub fn begin_load(&mut self, resume: Resume) -> Load {
        for &blob in resume.blobs.iter() {
            self.store.pin(blob);
        }
        let table = |(_, kind): (usize, Group)| PageTable {
            first: kind.first_visible(resume.cells) / PAGE_CELLS,
            pages: vec![],
        };
        Load { hold: Hold::new(resume.cells, self.groups().map(table).collect()), missing: resume.blobs.into() }
    }

    /// Carries a load on, moving about `budget` bytes at most, so that other sequences keep running. It waits while
    /// the device has no page to spare.
    pub fn load(&mut self, mut load: Load, budget: &mut u64) -> Progress {
        while let Some(&id) = load.missing.front() {
            let Some((group, place)) = self.store.get(id).map(|blob| (blob.group, blob.place())) else {
                self.abandon(load);
                return Progress::Lost;
            };
            let page = match place {
                Residence::Device(page) => {
                    self.store.hold(group, page);
                    page
                }
                Residence::Ram if *budget > 0 && self.store.available(group) > 0 => {
                    *budget = budget.saturating_sub(self.store.bytes(group));
                    let page = self.allocate(group);
                    self.store.fill(id, page);
                    page
                }
                Residence::Ram | Residence::Disk => {
                    self.read_ahead(&load);
                    return Progress::Pending { load, busy: place == Residence::Ram && *budget == 0 };
                }
            };
            match self.group(group) {
                Group::Recurrent => load.hold.state = Some(page),
                Group::Full | Group::Window(_) => load.hold.tables[group].pages.push(page),
            }
            load.missing.pop_front();
            self.store.unpin(id);
        }
        Progress::Arrived(load.hold)
    }

    fn read_ahead(&mut self, load: &Load) {
        let mut bytes = 0;
        for &id in &load.missing {
            let Some(blob) = self.store.get_mut(id).filter(|_| bytes < READ_AHEAD_BYTES) else { break };
            let group = blob.group;
            if blob.place() == Residence::Disk && !std::mem::replace(&mut blob.fetching, true) {
                self.store.actions.push(Action::Fetch { blob: id, group });
            }
            bytes += self.store.bytes(group);
        }
    }

    /// The outcome of a [`Action::Fetch`]. Returns whether its bytes are wanted in RAM.
    pub fn fetched(&mut self, id: BlobId, whole: bool) -> bool {
        let Some(blob) = self.store.get_mut(id) else { return false };
        blob.fetching = false;
        let wanted = whole && blob.pins > 0 && blob.place() == Residence::Disk;
        if wanted {
            self.store.arrived_in_ram(id);
        } else if !whole {
            self.store.drop_disk(id);
        }
        wanted
    }

    pub fn abandon(&mut self, load: Load) {
        self.release(load.hold);
        self.unpin(load.missing);
    }

    pub fn unpin(&mut self, blobs: impl IntoIterator<Item = BlobId>) {
        for blob in blobs {
            self.store.unpin(blob);
        }
        self.trim_ram();
    }
}
