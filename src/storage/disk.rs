//! The disk tier: a file for each blob and an index of the tree, written in order by a thread of its own.
//!
//! The index is added to after the files that it names are written, and all of it has checksums, so a crash at any
//! moment costs only what was not yet indexed. docs/cache.md gives the formats.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;

use super::identity::Identity;
use super::record::{Reader, Writer, damaged};
use super::{Page, index_file};
use crate::cache::{BlobId, Cache, Index};
use crate::error::{Context, Result};

const PAGE_MAGIC: &[u8; 4] = b"SGNP";
/// Of the folder and its pages. The index has a version of its own.
const VERSION: usize = 1;
pub(super) const INDEX_NAME: &str = "index";
pub(super) const LOCK_NAME: &str = "lock";

type Job = Box<dyn FnOnce(&mut Folder) -> io::Result<()> + Send>;

/// How the disk differs from what the cache has asked of it.
#[derive(Debug, Clone, Copy)]
pub enum Fault {
    NoPage(BlobId),
    NoIndex,
    /// The folder was deleted, and has been made again. Any file may be gone.
    NewFolder,
}

/// Dropping it waits for what is queued.
pub struct Disk {
    jobs: Option<mpsc::Sender<Job>>,
    thread: Option<JoinHandle<()>>,
    progress: Arc<Progress>,
}

/// What the disk's thread tells the engine's.
#[derive(Default)]
struct Progress {
    open_jobs: AtomicUsize,
    backlog: AtomicU64,
    indexing: AtomicBool,
    faults: Mutex<Vec<Fault>>,
}

impl Progress {
    fn faults(&self) -> MutexGuard<'_, Vec<Fault>> {
        self.faults.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One model's part of the cache folder.
struct Folder {
    path: PathBuf,
    identity: Identity,
    lock: File,
    progress: Arc<Progress>,
}

impl Disk {
    /// Gives `cache` what an earlier process left, and deletes the files that nothing names.
    pub fn open(root: &Path, identity: &Identity, cache: &mut Cache) -> Result<Self> {
        let path = root.join(format!("v{VERSION}-{:032x}-{}", identity.fingerprint, identity.type_names()));
        let unusable = || format!("cannot use --cache-disk {}", root.display());
        let lock = claim(&path).context(unusable)?;
        let progress = Arc::<Progress>::default();
        let mut folder = Folder { path, identity: identity.clone(), lock, progress: progress.clone() };

        let files = folder.pages().context(unusable)?;
        match index_file::read(&folder.index_path()) {
            Ok(index) => cache.adopt(index, |blob| files.contains(&blob)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => tracing::warn!("the disk cache starts empty, since its index cannot be read: {error}"),
        }
        for blob in files.into_iter().filter(|&blob| cache.place(blob).is_none()) {
            let _ = fs::remove_file(folder.page_path(blob));
        }

        let (jobs, queue) = mpsc::channel::<Job>();
        let work = move || {
            let mut last = None;
            for job in queue {
                if let Err(error) = job(&mut folder)
                    && last.replace(error.kind()) != Some(error.kind())
                {
                    tracing::warn!("cannot write to the disk cache, and will try again: {error}");
                }
                folder.progress.open_jobs.fetch_sub(1, Ordering::SeqCst);
            }
        };
        let thread = std::thread::Builder::new().name("disk".into()).spawn(work).context(unusable)?;
        Ok(Self { jobs: Some(jobs), thread: Some(thread), progress })
    }

    fn queue(&self, job: impl FnOnce(&mut Folder) -> io::Result<()> + Send + 'static) {
        self.progress.open_jobs.fetch_add(1, Ordering::SeqCst);
        let _ = self.jobs.as_ref().map(|jobs| jobs.send(Box::new(job)));
    }

    /// The bytes that wait to be written.
    pub fn backlog(&self) -> u64 {
        self.progress.backlog.load(Ordering::SeqCst)
    }

    /// Once it is not, a failure of the last index is among the faults.
    pub fn is_indexing(&self) -> bool {
        self.progress.indexing.load(Ordering::SeqCst)
    }

    /// Whether there are faults to take, or may yet be.
    pub fn is_busy(&self) -> bool {
        self.progress.open_jobs.load(Ordering::SeqCst) > 0 || !self.progress.faults().is_empty()
    }

    pub fn take_faults(&self) -> Vec<Fault> {
        std::mem::take(&mut self.progress.faults())
    }

    /// Counts a page as one whose write has failed.
    pub fn skip(&self, blob: BlobId) {
        self.progress.faults().push(Fault::NoPage(blob));
    }

    pub fn write(&self, blob: BlobId, group: usize, cells: usize, page: Page) {
        self.progress.backlog.fetch_add(page.len() as u64, Ordering::SeqCst);
        self.queue(move |folder| {
            let written = folder.keep().and_then(|()| folder.write_page(blob, group, cells, &page));
            folder.progress.backlog.fetch_sub(page.len() as u64, Ordering::SeqCst);
            written.inspect_err(|_| folder.report(Fault::NoPage(blob)))
        });
    }

    pub fn read(&self, blob: BlobId, group: usize, take: Box<dyn FnOnce(Option<Page>) + Send>) {
        self.queue(move |folder| {
            let miss = |error: &io::Error| tracing::warn!("a disk cache entry is a miss: {error}");
            take(folder.read_page(blob, group).inspect_err(miss).ok().map(Arc::new));
            Ok(())
        });
    }

    pub fn delete(&self, blob: BlobId) {
        self.queue(move |folder| match folder.keep().and_then(|()| fs::remove_file(folder.page_path(blob))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        });
    }

    pub fn write_index(&self, index: Index) {
        self.progress.indexing.store(true, Ordering::SeqCst);
        self.queue(move |folder| {
            let written = folder.keep().and_then(|()| index_file::write(&folder.index_path(), &index));
            let written = written.inspect_err(|_| folder.report(Fault::NoIndex));
            folder.progress.indexing.store(false, Ordering::SeqCst);
            written
        });
    }

    /// Reports those of `blobs` that have no file, and an index that is missing.
    pub fn verify(&self, blobs: Vec<BlobId>) {
        self.queue(move |folder| {
            folder.keep()?;
            let files = folder.pages()?;
            for &blob in blobs.iter().filter(|blob| !files.contains(blob)) {
                folder.report(Fault::NoPage(blob));
            }
            if !blobs.is_empty() && !folder.index_path().exists() {
                folder.report(Fault::NoIndex);
            }
            Ok(())
        });
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.jobs = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

pub(super) fn page_name(blob: BlobId) -> String {
    format!("{:016x}.page", blob.0)
}

/// Makes the folder if it is missing, and takes its lock.
fn claim(path: &Path) -> io::Result<File> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)?;
    let lock = Writer::create(&path.join(LOCK_NAME))?.finish()?;
    lock.try_lock().map_err(|_| io::Error::other("another server of this model uses it; give each its own folder"))?;
    Ok(lock)
}

/// What tells a file from another that has taken its name.
fn file_id(metadata: fs::Metadata) -> impl PartialEq {
    #[cfg(unix)]
    return (std::os::unix::fs::MetadataExt::dev(&metadata), std::os::unix::fs::MetadataExt::ino(&metadata));
    #[cfg(not(unix))]
    metadata.created().ok()
}

impl Folder {
    fn report(&self, fault: Fault) {
        self.progress.faults().push(fault);
    }

    /// Comes before any change: makes sure that the folder exists, and is still this server's.
    fn keep(&mut self) -> io::Result<()> {
        let own = file_id(self.lock.metadata()?);
        if !self.path.join(LOCK_NAME).metadata().is_ok_and(|found| file_id(found) == own) {
            self.lock = claim(&self.path)?;
            tracing::warn!("the disk cache's folder was deleted: what is still in memory is written again");
            self.report(Fault::NewFolder);
        }
        Ok(())
    }

    fn index_path(&self) -> PathBuf {
        self.path.join(INDEX_NAME)
    }

    fn page_path(&self, blob: BlobId) -> PathBuf {
        self.path.join(page_name(blob))
    }

    /// The blobs that have a file.
    fn pages(&self) -> io::Result<HashSet<BlobId>> {
        let blob =
            |entry: fs::DirEntry| u64::from_str_radix(entry.file_name().to_str()?.strip_suffix(".page")?, 16).ok();
        Ok(fs::read_dir(&self.path)?.flatten().filter_map(blob).map(BlobId).collect())
    }

    /// A failure leaves no file.
    fn write_page(&self, blob: BlobId, group: usize, cells: usize, page: &[u8]) -> io::Result<()> {
        let write = |mut out: Writer| {
            out.bytes(PAGE_MAGIC)?;
            out.u32(VERSION)?;
            out.u64(blob.0)?;
            out.page(&self.identity, group, cells, page)?;
            out.end_section()?;
            out.finish().map(drop)
        };
        let path = self.page_path(blob);
        Writer::create(&path).and_then(write).inspect_err(|_| drop(fs::remove_file(&path)))
    }

    fn read_page(&self, blob: BlobId, group: usize) -> io::Result<Vec<u8>> {
        let mut input = Reader::open(&self.page_path(blob))?;
        if &input.array()? != PAGE_MAGIC || input.u32()? != VERSION {
            return Err(damaged("its header is wrong"));
        }
        if input.u64()? != blob.0 {
            return Err(damaged("it holds another entry"));
        }
        let page = input.bytes(self.identity.page_bytes(group))?;
        input.end_section().map(|()| page)
    }
}
