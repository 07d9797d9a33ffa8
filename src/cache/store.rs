//! Who holds each device page, and where each blob's copies are.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::shelf::{Rank, Shelf, Worth};
use super::{Action, BlobId, PoolConfig, Usage};
use crate::program::{Group, PAGE_CELLS, PageId};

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
    worth: Worth,
    used: u64,
    /// The idle slots that need it to continue.
    favours: u32,
    /// Its rank on the shelves of its pool, of RAM and of the disk.
    shelved: [Option<Rank>; 3],
}

impl Blob {
    pub fn rank(&self) -> Rank {
        let worth = if self.favours > 0 { Worth::SLOT } else { self.worth };
        Rank { worth, used: self.used, end: Reverse(self.end) }
    }

    /// Of a page.
    fn cells(&self) -> usize {
        (self.end - 1) % PAGE_CELLS + 1
    }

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
    /// The blobs on pages that no sequence holds.
    shelf: Shelf,
    /// In this group's blobs, whatever their tier.
    cells: usize,
}

pub struct Store {
    pools: Vec<Pool>,
    blobs: BTreeMap<BlobId, Blob>,
    next_blob: u64,
    pub ram_bytes: u64,
    pub disk_bytes: u64,
    /// The blobs in these tiers that are not pinned.
    pub ram_shelf: Shelf,
    pub disk_shelf: Shelf,
    /// Counts the blobs that have been looked up or listed.
    #[cfg(test)]
    pub visits: std::cell::Cell<usize>,
    pub actions: Vec<Action>,
    superseded: Vec<(BlobId, usize)>,
    /// The disk holds other files than the last index says.
    pub index_is_stale: bool,
}

impl Store {
    pub fn new(pools: &[PoolConfig], next_blob: u64) -> Self {
        let pool = |&config: &PoolConfig| {
            let free = (0..config.pages as u32).rev().map(PageId).collect();
            let holders = vec![0; config.pages];
            Pool { config, holders, blobs: vec![None; config.pages], free, held: 0, shelf: Shelf::default(), cells: 0 }
        };
        Self {
            pools: pools.iter().map(pool).collect(),
            blobs: BTreeMap::new(),
            next_blob,
            ram_bytes: 0,
            disk_bytes: 0,
            ram_shelf: Shelf::default(),
            disk_shelf: Shelf::default(),
            #[cfg(test)]
            visits: Default::default(),
            actions: Vec::new(),
            superseded: Vec::new(),
            index_is_stale: false,
        }
    }

    /// No blob may be on a page. Reads that were under way will never be reported.
    pub fn replace_pools(&mut self, configs: &[PoolConfig]) {
        for (pool, empty) in self.pools.iter_mut().zip(Self::new(configs, 0).pools) {
            *pool = Pool { cells: pool.cells, ..empty };
        }
        for blob in self.blobs.values_mut() {
            blob.fetching = false;
        }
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

    pub fn cells(&self, group: usize) -> usize {
        self.pools[group].cells
    }

    pub fn device_shelf(&self, group: usize) -> &Shelf {
        &self.pools[group].shelf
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
        pool.holders[page.index()] += 1;
        if pool.holders[page.index()] == 1 {
            pool.held += 1;
            if let Some(id) = pool.blobs[page.index()] {
                self.settle(id);
            }
        }
    }

    pub fn release(&mut self, group: usize, page: PageId) {
        let pool = &mut self.pools[group];
        pool.holders[page.index()] -= 1;
        if pool.holders[page.index()] == 0 {
            pool.held -= 1;
            match pool.blobs[page.index()] {
                Some(id) => self.settle(id),
                None => pool.free.push(page),
            }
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
        #[cfg(test)]
        self.visits.update(|visits| visits + 1);
        self.blobs.get(&id)
    }

    pub fn get_mut(&mut self, id: BlobId) -> Option<&mut Blob> {
        self.blobs.get_mut(&id)
    }

    pub fn all(&self) -> impl Iterator<Item = (BlobId, &Blob)> {
        #[cfg(test)]
        self.visits.update(|visits| visits + self.blobs.len());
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
            worth: Worth::default(),
            used: 0,
            favours: 0,
            shelved: [None; 3],
        };
        self.pools[group].cells += blob.cells();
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
        self.settle(id);
        id
    }

    /// No later blob gets this id, or a lower one.
    pub fn skip_ids(&mut self, last: u64) {
        self.next_blob = self.next_blob.max(last);
    }

    /// Takes note of a file that an earlier process wrote.
    pub fn on_disk(&mut self, id: BlobId, group: usize, end: usize) {
        if self.get(id).is_none() {
            self.disk_bytes += self.bytes(group);
            self.create(Some(id), group, end).1.on_disk = true;
            self.settle(id);
        }
    }

    /// Neither a blob's worth nor the time of its last use ever falls.
    pub fn raise(&mut self, id: BlobId, worth: Worth, used: u64) {
        if let Some(blob) = self.get_mut(id).filter(|blob| worth > blob.worth || used > blob.used) {
            blob.worth = blob.worth.max(worth);
            blob.used = blob.used.max(used);
            self.settle(id);
        }
    }

    /// One idle slot more, or fewer, needs a blob.
    pub fn favour(&mut self, id: BlobId, change: i32) {
        if let Some(blob) = self.get_mut(id) {
            blob.favours = blob.favours.strict_add_signed(change);
            self.settle(id);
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
        self.settle(id);
    }

    pub fn unpin(&mut self, id: BlobId) {
        let Some(blob) = self.get_mut(id) else { return };
        blob.pins -= 1;
        if blob.links + blob.pins == 0 {
            self.discard(id);
        } else {
            self.settle(id);
        }
    }

    fn discard(&mut self, id: BlobId) {
        self.drop_page(id);
        self.drop_ram(id);
        self.drop_disk(id);
    }

    /// Follows any change to a blob: puts it on the shelves of the tiers that it may leave. One without a copy is gone,
    /// though nodes may still name it.
    fn settle(&mut self, id: BlobId) {
        let Some(blob) = self.blobs.get_mut(&id) else { return };
        let pool = &mut self.pools[blob.group];
        let may_leave = [
            blob.page.is_some_and(|page| pool.holders[page.index()] == 0),
            blob.in_ram && blob.pins == 0,
            blob.on_disk && blob.pins == 0,
        ];
        let rank = blob.rank();
        for (tier, shelf) in [&mut pool.shelf, &mut self.ram_shelf, &mut self.disk_shelf].into_iter().enumerate() {
            let after = may_leave[tier].then_some(rank);
            shelf.update(id, std::mem::replace(&mut blob.shelved[tier], after), after);
        }
        if blob.page.is_none() && !blob.in_ram && !blob.on_disk {
            pool.cells -= blob.cells();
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
        self.settle(id);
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
        let cells = blob.cells();
        self.actions.push(Action::Persist { blob: id, group: blob.group, page: blob.page, cells });
        self.disk_bytes += self.pools[blob.group].config.page_bytes;
        self.index_is_stale = true;
        self.settle(id);
    }

    #[cfg(test)]
    fn shelf_of(&self, belongs: impl Fn(&Blob) -> bool) -> Shelf {
        let mut shelf = Shelf::default();
        for (id, blob) in self.all().filter(|(_, blob)| belongs(blob)) {
            shelf.update(id, None, Some(blob.rank()));
        }
        shelf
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
        for (group, pool) in self.pools.iter().enumerate() {
            let own = self.all().filter(|(_, blob)| blob.group == group);
            assert_eq!(pool.cells, own.map(|(_, blob)| blob.cells()).sum::<usize>());
            let is_unheld = |page: PageId| pool.holders[page.index()] == 0;
            assert_eq!(pool.shelf, self.shelf_of(|blob| blob.group == group && blob.page.is_some_and(is_unheld)));
        }
        assert_eq!(self.ram_shelf, self.shelf_of(|blob| blob.in_ram && blob.pins == 0));
        assert_eq!(self.disk_shelf, self.shelf_of(|blob| blob.on_disk && blob.pins == 0));
        let total =
            |is: fn(&Blob) -> bool| self.all().filter(|(_, b)| is(b)).map(|(_, b)| self.bytes(b.group)).sum::<u64>();
        assert_eq!(self.ram_bytes, total(|blob| blob.in_ram));
        let superseded: u64 = self.superseded.iter().map(|&(_, group)| self.bytes(group)).sum();
        assert_eq!(self.disk_bytes, total(|blob| blob.on_disk) + superseded);
    }
}
