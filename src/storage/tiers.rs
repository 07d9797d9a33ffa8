//! Carries out the cache's actions: moves pages between the device, RAM and the disk.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Page;
use super::disk::{Disk, Fault};
use crate::backend::Backend;
use crate::cache::{Action, BlobId, Cache, Residence};
use crate::error::Result;
use crate::program::{CacheSpec, CacheType, PageId};

/// About how many bytes move for one purpose between two steps, so that running sequences hardly notice.
pub const TRANSFER_BYTES: u64 = 16 << 20;
/// Writing behind pauses while this much waits for the disk.
const BACKLOG_BYTES: u64 = 128 << 20;
/// Evicted pages are not written at all while this much waits.
const MOST_BACKLOG_BYTES: u64 = 1 << 30;
/// How often an otherwise idle engine looks how the disk is getting on.
const DISK_POLL: Duration = Duration::from_millis(2);
/// The pause before what has failed is written again. It doubles for as long as that fails too.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Takes what the disk has read for an [`Action::Fetch`], on the disk's thread: none if it cannot be read.
pub type OnFetched = Arc<dyn Fn(BlobId, Option<Page>) + Send + Sync>;

/// An amount for each of the tiers outside the device.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct PerTier<T> {
    pub ram: T,
    pub disk: T,
}

pub struct Tiers {
    pub backend: Box<dyn Backend>,
    spec: CacheSpec,
    types: CacheType,
    pub ram: HashMap<BlobId, Page>,
    disk: Option<Disk>,
    on_fetched: OnFetched,
    /// When failed writes are next tried, if there are any.
    retry_at: Option<Instant>,
    pause: Duration,
    /// The index is among them.
    index_has_failed: bool,
}

impl Tiers {
    pub fn new(
        backend: Box<dyn Backend>,
        spec: CacheSpec,
        types: CacheType,
        disk: Option<Disk>,
        on_fetched: OnFetched,
    ) -> Self {
        Self {
            backend,
            spec,
            types,
            ram: HashMap::new(),
            disk,
            on_fetched,
            retry_at: None,
            pause: FIRST_PAUSE,
            index_has_failed: false,
        }
    }

    fn read(&mut self, group: usize, page: PageId) -> Result<Page> {
        let mut bytes = vec![0; self.spec.page_bytes(group, self.types)];
        self.backend.read_pages(group, &[page], &mut bytes)?;
        Ok(Arc::new(bytes))
    }

    /// Fails if the device no longer answers.
    pub fn probe(&mut self) -> Result<()> {
        self.read(0, PageId(0)).map(drop)
    }

    pub fn perform(&mut self, cache: &mut Cache) -> Result<()> {
        for action in cache.take_actions() {
            match action {
                Action::Copy { group, from, to } => self.backend.copy_page(group, from, to)?,
                Action::Spill { blob, group, page } => {
                    let bytes = self.read(group, page)?;
                    self.ram.insert(blob, bytes);
                }
                Action::Fill { blob, group, page } => self.backend.write_pages(group, &[page], &self.ram[&blob])?,
                Action::Forget(blob) => drop(self.ram.remove(&blob)),
                Action::Persist { blob, group, page, cells } => {
                    let bytes = if let Some(page) = page { self.read(group, page)? } else { self.ram[&blob].clone() };
                    match &self.disk {
                        Some(disk) if disk.backlog() < MOST_BACKLOG_BYTES => disk.write(blob, group, cells, bytes),
                        Some(disk) => disk.skip(blob),
                        None => {}
                    }
                }
                Action::Fetch { blob, group } => {
                    let on_fetched = self.on_fetched.clone();
                    self.export(blob, group, Some(Residence::Disk), move |bytes| on_fetched(blob, bytes));
                }
                Action::Delete(blob) => self.disk.iter().for_each(|disk| disk.delete(blob)),
            }
        }
        Ok(())
    }

    /// Hands over a blob's bytes, now or from the disk's thread; none if they cannot be read.
    pub fn export(
        &mut self,
        blob: BlobId,
        group: usize,
        place: Option<Residence>,
        take: impl FnOnce(Option<Page>) + Send + 'static,
    ) {
        match (place, &self.disk) {
            (Some(Residence::Device(page)), _) => take(self.read(group, page).ok()),
            (Some(Residence::Ram), _) => take(self.ram.get(&blob).cloned()),
            (Some(Residence::Disk), Some(disk)) => disk.read(blob, group, Box::new(take)),
            _ => take(None),
        }
    }

    /// Carries the disk tier's writing on. Returns how soon to call again, unless all is written.
    pub fn write_behind(&mut self, cache: &mut Cache) -> Result<Option<Duration>> {
        let now = Instant::now();
        if self.retry_at.is_some_and(|time| time <= now) {
            self.retry(cache);
        }
        if self.write_some(cache)? {
            return Ok(Some(DISK_POLL));
        }
        if self.retry_at.is_none() {
            self.pause = FIRST_PAUSE;
        }
        Ok(self.retry_at.map(|time| time.saturating_duration_since(now)))
    }

    /// Writes all that the disk lacks and will take, and waits for it.
    pub fn close(&mut self, cache: &mut Cache) -> Result<()> {
        self.perform(cache)?;
        if let Some(disk) = &self.disk {
            disk.verify(cache.on_disk());
        }
        // The second round is for what the first finds to be missing.
        for _ in 0..2 {
            self.retry(cache);
            while self.write_some(cache)? {
                std::thread::sleep(DISK_POLL);
            }
        }
        Ok(())
    }

    /// Makes the disk agree with a cache that has been parked. `found` is all that the folder holds now: files may have
    /// come and gone in the meantime.
    pub fn reconcile(&self, cache: &mut Cache, found: Vec<BlobId>) {
        let Some(disk) = &self.disk else { return };
        let found: HashSet<_> = found.into_iter().collect();
        let expected: HashSet<_> = cache.on_disk().into_iter().collect();
        for &blob in found.difference(&expected) {
            disk.delete(blob);
        }
        for &blob in expected.difference(&found) {
            cache.not_on_disk(blob);
        }
        cache.retry_writes();
        cache.rewrite_index();
    }

    fn retry(&mut self, cache: &mut Cache) {
        self.retry_at = None;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        self.index_has_failed = false;
        cache.retry_writes();
    }

    /// Sends the disk some of what is due, and then the index. Returns whether more is due or under way.
    fn write_some(&mut self, cache: &mut Cache) -> Result<bool> {
        self.perform(cache)?;
        let Some(disk) = &self.disk else { return Ok(false) };
        let paused = disk.backlog() >= BACKLOG_BYTES || disk.is_indexing();
        for fault in disk.take_faults() {
            match fault {
                Fault::NoPage(blob) => cache.not_on_disk(blob),
                Fault::NoIndex => {
                    cache.rewrite_index();
                    self.index_has_failed = true;
                }
                Fault::NewFolder => {
                    cache.rewrite_index();
                    disk.verify(cache.on_disk());
                }
            }
            self.retry_at.get_or_insert_with(|| Instant::now() + self.pause);
        }
        let more = paused || cache.flush(TRANSFER_BYTES);
        self.perform(cache)?;
        if let Some(disk) = self.disk.as_ref().filter(|_| !more && !self.index_has_failed)
            && let Some(index) = cache.take_index()
        {
            disk.write_index(index);
            self.perform(cache)?;
        }
        Ok(more || self.disk.as_ref().is_some_and(Disk::is_busy))
    }
}
