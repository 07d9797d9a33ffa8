//! Who holds each device page, and where each blob's copies are.

use std::collections::BTreeMap;

use super::{Action, PoolConfig, Usage};
use crate::program::{Group, PAGE_CELLS, PageId};

/// Names the contents of one page or state. An id is never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlobId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    Device,
    Ram,
    Disk,
}

/// A blob's nearest copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    Device(PageId),
    Ram,
    Disk,
}

impl Residence {
    pub fn tier(self) -> Tier {
        match self {
            Self::Device(_) => Tier::Device,
            Self::Ram => Tier::Ram,
            Self::Disk => Tier::Disk,
        }
    }
}

pub struct Blob {
    pub group: usize,
    /// A page is right for the cells before this one; a state is that after so many tokens.
    pub end: usize,
    pub page: Option<PageId>,
    pub in_ram: bool,
    pub on_disk: bool,
    pub fetching: bool,
    /// It should reach the disk before its last other copy goes.
    pub due_on_disk: bool,
    /// Loads and saves in progress. A pinned blob may move but is not dropped.
    pub pins: u32,
    links: u32,
}

impl Blob {
    pub fn place(&self) -> Residence {
        self.page.map_or(if self.in_ram { Residence::Ram } else { Residence::Disk }, Residence::Device)
    }
}

/// Why the tree lets go of a blob.
#[derive(Clone, Copy, PartialEq)]
pub enum Removal {
    Forgotten,
    /// A longer page takes its place. Its file stays until the index on disk no longer names it.
    Superseded,
}

struct Pool {
    config: PoolConfig,
    /// For each page, the number of sequences that hold it.
    holders: Vec<u32>,
    blobs: Vec<Option<BlobId>>,
    /// A stack, so that the host touches as few different pages as it can.
    free: Vec<PageId>,
    held: usize,
}

pub struct Store {
    pools: Vec<Pool>,
    blobs: BTreeMap<BlobId, Blob>,
    next_blob: u64,
    pub ram_bytes: u64,
    pub disk_bytes: u64,
    pub actions: Vec<Action>,
    superseded: Vec<(BlobId, usize)>,
    /// The disk holds other files than the last index says.
    pub index_is_stale: bool,
}

impl Store {
    pub fn new(pools: &[PoolConfig], next_blob: u64) -> Self {
        let pool = |&config: &PoolConfig| {
            let free = (0..config.pages as u32).rev().map(PageId).collect();
            Pool { config, holders: vec![0; config.pages], blobs: vec![None; config.pages], free, held: 0 }
        };
        let pools = pools.iter().map(pool).collect();
        let blobs = BTreeMap::new();
        let actions = Vec::new();
        let superseded = Vec::new();
        Self { pools, blobs, next_blob, ram_bytes: 0, disk_bytes: 0, actions, superseded, index_is_stale: false }
    }

    pub fn usage(&self) -> Usage {
        let full = self.pools.iter().find(|pool| pool.config.group == Group::Full);
        Usage {
            cells: full.map_or(0, |pool| pool.config.pages * PAGE_CELLS),
            pinned_cells: full.map_or(0, |pool| pool.held * PAGE_CELLS),
            device_pages: self.pools.iter().map(|pool| pool.config.pages - pool.free.len()).sum(),
            pinned_pages: self.pools.iter().map(|pool| pool.held).sum(),
            ram_bytes: self.ram_bytes,
            disk_bytes: self.disk_bytes,
        }
    }

    pub fn bytes(&self, group: usize) -> u64 {
        self.pools[group].config.page_bytes
    }

    /// The pages that are free or can be evicted.
    pub fn available(&self, group: usize) -> usize {
        self.pools[group].config.pages - self.pools[group].held
    }

    /// A free page, with one holder.
    pub fn take_free(&mut self, group: usize) -> Option<PageId> {
        self.pools[group].free.pop().inspect(|&page| self.hold(group, page))
    }

    pub fn hold(&mut self, group: usize, page: PageId) {
        let pool = &mut self.pools[group];
        pool.held += usize::from(pool.holders[page.index()] == 0);
        pool.holders[page.index()] += 1;
    }

    pub fn release(&mut self, group: usize, page: PageId) {
        let pool = &mut self.pools[group];
        pool.holders[page.index()] -= 1;
        if pool.holders[page.index()] == 0 {
            pool.held -= 1;
            pool.free.extend(pool.blobs[page.index()].is_none().then_some(page));
        }
    }

    pub fn holders(&self, group: usize, page: PageId) -> u32 {
        self.pools[group].holders[page.index()]
    }

    pub fn is_held(&self, group: usize, page: PageId) -> bool {
        self.holders(group, page) > 0
    }

    /// Whether anything but its one holder needs the page as it is.
    pub fn is_shared(&self, group: usize, page: PageId) -> bool {
        self.pools[group].holders[page.index()] > 1 || self.pools[group].blobs[page.index()].is_some()
    }

    pub fn get(&self, id: BlobId) -> Option<&Blob> {
        self.blobs.get(&id)
    }

    pub fn get_mut(&mut self, id: BlobId) -> Option<&mut Blob> {
        self.blobs.get_mut(&id)
    }

    pub fn all(&self) -> impl Iterator<Item = (BlobId, &Blob)> {
        self.blobs.iter().map(|(&id, blob)| (id, blob))
    }

    pub fn is_page(&self, id: BlobId) -> bool {
        self.get(id).is_some_and(|blob| self.pools[blob.group].config.group != Group::Recurrent)
    }

    /// A blob with no copy yet; the caller gives it one.
    fn create(&mut self, id: Option<BlobId>, group: usize, end: usize) -> (BlobId, &mut Blob) {
        self.next_blob += 1;
        let id = id.unwrap_or(BlobId(self.next_blob));
        let blob = Blob {
            group,
            end,
            page: None,
            in_ram: false,
            on_disk: false,
            fetching: false,
            due_on_disk: false,
            pins: 0,
            links: 0,
        };
        (id, self.blobs.entry(id).or_insert(blob))
    }

    /// The blob of a held page whose cells before `end` are written.
    pub fn on_page(&mut self, group: usize, page: PageId, end: usize) -> BlobId {
        if let Some(old) = self.pools[group].blobs[page.index()] {
            if self.blobs[&old].end >= end {
                return old;
            }
            if self.blobs[&old].pins > 0 {
                self.spill(old);
            }
            self.drop_page(old);
        }
        let (id, blob) = self.create(None, group, end);
        blob.page = Some(page);
        self.pools[group].blobs[page.index()] = Some(id);
        id
    }

    /// A blob whose bytes the engine is about to put in RAM.
    pub fn in_ram(&mut self, group: usize, end: usize) -> BlobId {
        self.ram_bytes += self.bytes(group);
        let (id, blob) = self.create(None, group, end);
        blob.in_ram = true;
        id
    }

    /// Takes note of a file that an earlier process wrote. No later blob gets its id.
    pub fn on_disk(&mut self, id: BlobId, group: usize, end: usize) {
        self.next_blob = self.next_blob.max(id.0);
        if self.get(id).is_none() {
            self.disk_bytes += self.bytes(group);
            self.create(Some(id), group, end).1.on_disk = true;
        }
    }

    pub fn link(&mut self, id: BlobId) {
        self.get_mut(id).expect("only a live blob is linked").links += 1;
    }

    pub fn unlink(&mut self, id: BlobId, why: Removal) {
        let Some(blob) = self.blobs.get_mut(&id) else { return };
        blob.links -= 1;
        if blob.links + blob.pins == 0 {
            if why == Removal::Superseded && std::mem::take(&mut blob.on_disk) {
                self.superseded.push((id, blob.group));
            }
            self.discard(id);
        }
    }

    pub fn pin(&mut self, id: BlobId) {
        self.get_mut(id).expect("only a live blob is pinned").pins += 1;
    }

    pub fn unpin(&mut self, id: BlobId) {
        let Some(blob) = self.get_mut(id) else { return };
        blob.pins -= 1;
        if blob.links + blob.pins == 0 {
            self.discard(id);
        }
    }

    fn discard(&mut self, id: BlobId) {
        self.drop_page(id);
        self.drop_ram(id);
        self.drop_disk(id);
    }

    /// A blob without a copy is gone, though nodes may still name it.
    fn settle(&mut self, id: BlobId) {
        if self.get(id).is_some_and(|blob| blob.page.is_none() && !blob.in_ram && !blob.on_disk) {
            self.blobs.remove(&id);
        }
    }

    pub fn drop_page(&mut self, id: BlobId) {
        if let Some((group, page)) = self.get_mut(id).and_then(|blob| Some((blob.group, blob.page.take()?))) {
            let pool = &mut self.pools[group];
            pool.blobs[page.index()] = None;
            pool.free.extend((pool.holders[page.index()] == 0).then_some(page));
        }
        self.settle(id);
    }

    pub fn drop_ram(&mut self, id: BlobId) {
        if let Some(group) = self.get_mut(id).and_then(|blob| std::mem::take(&mut blob.in_ram).then_some(blob.group)) {
            self.ram_bytes -= self.bytes(group);
            self.actions.push(Action::Forget(id));
        }
        self.settle(id);
    }

    pub fn drop_disk(&mut self, id: BlobId) {
        if let Some(group) = self.get_mut(id).and_then(|blob| std::mem::take(&mut blob.on_disk).then_some(blob.group)) {
            self.delete_file(id, group);
        }
        self.settle(id);
    }

    fn delete_file(&mut self, id: BlobId, group: usize) {
        self.disk_bytes -= self.bytes(group);
        self.actions.push(Action::Delete(id));
        self.index_is_stale = true;
    }

    pub fn delete_superseded(&mut self) {
        for (id, group) in std::mem::take(&mut self.superseded) {
            self.delete_file(id, group);
        }
    }

    pub fn spill(&mut self, id: BlobId) {
        if let Some(&Blob { group, page: Some(page), in_ram: false, .. }) = self.get(id) {
            self.actions.push(Action::Spill { blob: id, group, page });
            self.arrived_in_ram(id);
        }
    }

    pub fn arrived_in_ram(&mut self, id: BlobId) {
        let blob = self.blobs.get_mut(&id).expect("only a live blob arrives");
        if !std::mem::replace(&mut blob.in_ram, true) {
            self.ram_bytes += self.pools[blob.group].config.page_bytes;
        }
    }

    /// Moves a blob from RAM to a page that the caller holds.
    pub fn fill(&mut self, id: BlobId, page: PageId) {
        let blob = self.blobs.get_mut(&id).expect("only a live blob is filled");
        blob.page = Some(page);
        self.pools[blob.group].blobs[page.index()] = Some(id);
        self.actions.push(Action::Fill { blob: id, group: blob.group, page });
        self.drop_ram(id);
    }

    pub fn persist(&mut self, id: BlobId) {
        let blob = self.blobs.get_mut(&id).expect("only a live blob is written");
        blob.on_disk = true;
        let cells = (blob.end - 1) % PAGE_CELLS + 1;
        self.actions.push(Action::Persist { blob: id, group: blob.group, page: blob.page, cells });
        self.disk_bytes += self.pools[blob.group].config.page_bytes;
        self.index_is_stale = true;
    }

    #[cfg(test)]
    pub fn audit(
        &self,
        held: impl Iterator<Item = (usize, PageId)>,
        links: impl Iterator<Item = BlobId>,
        pins: impl Iterator<Item = BlobId>,
    ) {
        let mut holders: Vec<_> = self.pools.iter().map(|pool| vec![0; pool.config.pages]).collect();
        for (group, page) in held {
            holders[group][page.index()] += 1;
        }
        for (pool, holders) in self.pools.iter().zip(holders) {
            assert_eq!(pool.holders, holders);
            assert_eq!(pool.held, holders.iter().filter(|&&count| count > 0).count());
            let mut free: Vec<_> = pool.free.iter().map(|page| page.index()).collect();
            free.sort_unstable();
            let unused = (0..holders.len()).filter(|&page| holders[page] == 0 && pool.blobs[page].is_none());
            assert_eq!(free, unused.collect::<Vec<_>>());
            for (page, id) in pool.blobs.iter().enumerate().filter_map(|(page, id)| Some((page, (*id)?))) {
                assert_eq!(self.blobs[&id].page, Some(PageId(page as u32)));
            }
        }
        let mut counts: BTreeMap<BlobId, (u32, u32)> = BTreeMap::new();
        for id in links {
            counts.entry(id).or_default().0 += 1;
        }
        for id in pins {
            counts.entry(id).or_default().1 += 1;
        }
        for (id, blob) in self.all() {
            assert_eq!(counts.get(&id), Some(&(blob.links, blob.pins)), "{id:?}");
        }
        let total =
            |is: fn(&Blob) -> bool| self.all().filter(|(_, b)| is(b)).map(|(_, b)| self.bytes(b.group)).sum::<u64>();
        assert_eq!(self.ram_bytes, total(|blob| blob.in_ram));
        let superseded: u64 = self.superseded.iter().map(|&(_, group)| self.bytes(group)).sum();
        assert_eq!(self.disk_bytes, total(|blob| blob.on_disk) + superseded);
    }
}
