//! The disk tier: a file for each blob and an index of the tree, written in order by a thread of its own.
//!
//! The index is replaced by a rename after the files that it names are written, and every file has a checksum, so a
//! crash at any moment costs only what was not yet indexed. docs/cache.md gives the formats.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use super::Page;
use super::identity::Identity;
use super::record::{Reader, Writer, damaged};
use crate::cache::{BlobId, Cache, Index, IndexNode, Owners, StoredPage};
use crate::error::{Context, Result};

const INDEX_MAGIC: &[u8; 4] = b"SGNI";
const PAGE_MAGIC: &[u8; 4] = b"SGNP";
const VERSION: usize = 1;

type Job = Box<dyn FnOnce(&Folder) -> io::Result<()> + Send>;

/// Dropping it waits for what is queued.
pub struct Disk {
    jobs: Option<mpsc::Sender<Job>>,
    thread: Option<JoinHandle<()>>,
    folder: Arc<Folder>,
}

/// One model's part of the cache folder.
struct Folder {
    path: PathBuf,
    identity: Identity,
    backlog: AtomicU64,
    indexing: AtomicBool,
    _lock: File,
}

impl Disk {
    /// Gives `cache` what an earlier process left, and deletes the files that nothing names.
    pub fn open(root: &Path, identity: &Identity, cache: &mut Cache) -> Result<Self> {
        let path = root.join(format!("v{VERSION}-{:032x}-{}", identity.fingerprint, identity.type_names()));
        let unusable = || format!("cannot use --cache-disk {}", root.display());
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&path).context(unusable)?;
        let lock = Writer::create(&path.join("lock")).and_then(Writer::finish).context(unusable)?;
        let taken = || format!("{}: another server of this model uses it; give each its own folder", unusable());
        lock.try_lock().ok().context(taken)?;
        let folder = Arc::new(Folder {
            path,
            identity: identity.clone(),
            backlog: 0.into(),
            indexing: false.into(),
            _lock: lock,
        });

        match folder.read_index() {
            Ok(index) => cache.adopt(index),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => tracing::warn!("the disk cache starts empty, since its index cannot be read: {error}"),
        }
        for entry in fs::read_dir(&folder.path).context(unusable)?.flatten() {
            let name = entry.file_name();
            let blob = name.to_str().and_then(|name| u64::from_str_radix(name.strip_suffix(".page")?, 16).ok());
            if blob.is_some_and(|blob| cache.place(BlobId(blob)).is_none()) {
                let _ = fs::remove_file(entry.path());
            }
        }

        let (jobs, queue) = mpsc::channel::<Job>();
        let shared = folder.clone();
        let work = move || {
            let mut last = None;
            for error in queue.into_iter().filter_map(|job| job(&shared).err()) {
                if last.replace(error.kind()) != Some(error.kind()) {
                    tracing::warn!("cannot write to the disk cache: {error}");
                }
            }
        };
        let thread = std::thread::Builder::new().name("disk".into()).spawn(work).context(unusable)?;
        Ok(Self { jobs: Some(jobs), thread: Some(thread), folder })
    }

    fn queue(&self, job: impl FnOnce(&Folder) -> io::Result<()> + Send + 'static) {
        let _ = self.jobs.as_ref().map(|jobs| jobs.send(Box::new(job)));
    }

    /// The bytes that wait to be written.
    pub fn backlog(&self) -> u64 {
        self.folder.backlog.load(Ordering::Relaxed)
    }

    pub fn is_indexing(&self) -> bool {
        self.folder.indexing.load(Ordering::Relaxed)
    }

    pub fn write(&self, blob: BlobId, group: usize, cells: usize, page: Page) {
        self.folder.backlog.fetch_add(page.len() as u64, Ordering::Relaxed);
        self.queue(move |folder| {
            let written = folder.write_page(blob, group, cells, &page);
            folder.backlog.fetch_sub(page.len() as u64, Ordering::Relaxed);
            written.inspect_err(|_| drop(fs::remove_file(folder.page_path(blob))))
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
        self.queue(move |folder| match fs::remove_file(folder.page_path(blob)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        });
    }

    pub fn write_index(&self, index: Index) {
        self.folder.indexing.store(true, Ordering::Relaxed);
        self.queue(move |folder| {
            let written = folder.write_index(&index);
            folder.indexing.store(false, Ordering::Relaxed);
            written
        });
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.jobs = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn start(path: &Path, magic: &[u8; 4]) -> io::Result<Writer> {
    let mut out = Writer::create(path)?;
    out.bytes(magic)?;
    out.u32(VERSION)?;
    Ok(out)
}

fn open(path: &Path, magic: &[u8; 4]) -> io::Result<Reader> {
    let mut input = Reader::open(path)?;
    if &input.array()? == magic && input.u32()? == VERSION { Ok(input) } else { Err(damaged("its header is wrong")) }
}

impl Folder {
    fn page_path(&self, blob: BlobId) -> PathBuf {
        self.path.join(format!("{:016x}.page", blob.0))
    }

    fn write_page(&self, blob: BlobId, group: usize, cells: usize, page: &[u8]) -> io::Result<()> {
        let mut out = start(&self.page_path(blob), PAGE_MAGIC)?;
        out.u64(blob.0)?;
        out.page(&self.identity, group, cells, page)?;
        out.end_section()?;
        out.finish().map(drop)
    }

    fn read_page(&self, blob: BlobId, group: usize) -> io::Result<Vec<u8>> {
        let mut input = open(&self.page_path(blob), PAGE_MAGIC)?;
        if input.u64()? != blob.0 {
            return Err(damaged("it holds another entry"));
        }
        let page = input.bytes(self.identity.page_bytes(group))?;
        input.end_section().map(|()| page)
    }

    fn write_index(&self, index: &Index) -> io::Result<()> {
        let draft = self.path.join("index.partial");
        let mut out = start(&draft, INDEX_MAGIC)?;
        out.u32(index.0.len())?;
        for IndexNode { parent, tokens, mark, owners, used, blobs } in &index.0 {
            out.u32(*parent)?;
            out.tokens(tokens)?;
            out.mark(*mark)?;
            owners.0.iter().chain([used]).try_for_each(|&word| out.u64(word))?;
            out.u32(blobs.len())?;
            for StoredPage { group, end, blob } in blobs {
                out.u32(*group)?;
                out.u32(*end)?;
                out.u64(blob.0)?;
            }
        }
        out.end_section()?;
        out.finish()?;
        fs::rename(draft, self.path.join("index"))
    }

    fn read_index(&self) -> io::Result<Index> {
        let mut input = open(&self.path.join("index"), INDEX_MAGIC)?;
        let mut nodes = Vec::new();
        for _ in 0..input.u32()? {
            let parent = input.u32()?;
            let tokens = input.tokens()?;
            let mark = input.mark()?;
            let owners = Owners([input.u64()?, input.u64()?, input.u64()?, input.u64()?]);
            let used = input.u64()?;
            let mut blobs = Vec::new();
            for _ in 0..input.u32()? {
                blobs.push(StoredPage { group: input.u32()?, end: input.u32()?, blob: BlobId(input.u64()?) });
            }
            nodes.push(IndexNode { parent, tokens, mark, owners, used, blobs });
        }
        input.end_section().map(|()| Index(nodes))
    }
}
