//! One repository's files on this machine.
//!
//! The Hugging Face cache has `models--OWNER--NAME`, with each file's content in `blobs`, a folder of links to those
//! for each commit in `snapshots`, and the latest commit in `refs/main`. segno's own cache has `OWNER/NAME`, with
//! conversions in `converted-vN`, and what earlier releases downloaded at its own paths. A file has its name only once
//! it is whole, so the folders themselves are the index.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::Hub;
use super::client::{Client, Entry, Revision};
use super::convert::{self, FileType};
use super::select::{self, Companion};
use crate::error::{Context, Error, Result};

const FOLDER_PREFIX: &str = "models--";
/// After a blob's name, while it is downloaded. Other programs' partial files need not be a prefix of the content.
const PARTIAL_EXTENSION: &str = "segno.incomplete";
/// After a conversion's name: a file that lists the blobs that it was made from.
const SOURCE_EXTENSION: &str = "source";

pub struct Repository<'a> {
    name: &'a str,
    /// In the Hugging Face cache.
    shared: PathBuf,
    locks: PathBuf,
    /// In segno's.
    own: PathBuf,
}

/// `OWNER/NAME`, if `folder` is a snapshot in a Hugging Face cache.
pub fn repository_of_snapshot(folder: &Path) -> Option<String> {
    let snapshots = folder.parent().filter(|parent| parent.ends_with("snapshots"))?;
    name_of_folder(snapshots.parent()?.file_name()?.to_str()?)
}

fn name_of_folder(folder: &str) -> Option<String> {
    Some(folder.strip_prefix(FOLDER_PREFIX)?.replacen("--", "/", 1))
}

/// The names of a folder's entries, in order.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// The paths of the files below a folder, but for conversions and links that lead nowhere.
pub fn files_below(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for name in names_in(folder) {
        let path = folder.join(&name);
        if path.is_file() {
            files.push(name);
        } else if !path.is_symlink() && !name.starts_with("converted-v") {
            files.extend(files_below(&path).into_iter().map(|below| format!("{name}/{below}")));
        }
    }
    files
}

pub fn borrowed(paths: &[String]) -> Vec<&str> {
    paths.iter().map(String::as_str).collect()
}

impl<'a> Repository<'a> {
    pub fn new(hub: &Hub, name: &'a str) -> Self {
        let folder = format!("{FOLDER_PREFIX}{}", name.replace('/', "--"));
        Self {
            name,
            shared: hub.shared_cache.join(&folder),
            locks: hub.shared_cache.join(".locks").join(folder),
            own: hub.cache.join(name),
        }
    }

    /// All that either cache may have files of.
    pub fn names(hub: &Hub) -> Vec<String> {
        let mut names: Vec<_> = names_in(&hub.shared_cache).iter().filter_map(|name| name_of_folder(name)).collect();
        for owner in names_in(&hub.cache) {
            let is_repository = |name: &String| {
                let inside = names_in(&hub.cache.join(&owner).join(name));
                inside.iter().any(|file| file == ".lock" || file.ends_with(".gguf") || file.starts_with("converted-v"))
            };
            let own = names_in(&hub.cache.join(&owner)).into_iter().filter(is_repository);
            names.extend(own.map(|name| format!("{owner}/{name}")));
        }
        names.retain(|name| select::Spec::parse(name).is_ok());
        names.sort();
        names.dedup();
        names
    }

    fn all_snapshots(&self) -> Vec<PathBuf> {
        let snapshots = self.shared.join("snapshots");
        names_in(&snapshots).iter().map(|commit| snapshots.join(commit)).collect()
    }

    /// Where its files are looked for: the main branch's snapshot, earlier ones, and segno's own folder. Another
    /// branch may hold another model.
    fn folders(&self) -> Vec<PathBuf> {
        let refs = self.shared.join("refs");
        let commit = |name: &str| fs::read_to_string(refs.join(name)).unwrap_or_default().trim().to_owned();
        let main = commit("main");
        let others: Vec<_> = files_below(&refs).iter().map(|name| commit(name)).filter(|id| *id != main).collect();
        let mut folders = self.all_snapshots();
        folders.retain(|folder| main.is_empty() || others.iter().all(|other| !folder.ends_with(other)));
        let modified = |folder: &PathBuf| folder.metadata().and_then(|folder| folder.modified()).ok();
        folders.sort_by_cached_key(|folder| std::cmp::Reverse((folder.ends_with(&main), modified(folder))));
        folders.push(self.own.clone());
        folders
    }

    /// The latest copy of a file, or of the first part of a split one whose parts are all there.
    pub fn file(&self, path: &str) -> Option<PathBuf> {
        let is_whole = |folder: &PathBuf| select::parts(path).iter().all(|part| folder.join(part).is_file());
        self.folders().into_iter().find(is_whole).map(|folder| folder.join(path))
    }

    /// The paths of the GGUF files that are whole.
    pub fn gguf_paths(&self) -> Vec<String> {
        let mut paths: Vec<_> = self.folders().iter().flat_map(|folder| files_below(folder)).collect();
        paths.sort();
        paths.dedup();
        paths.retain(|path| path.ends_with(".gguf") && self.file(path).is_some());
        paths
    }

    /// The downloaded model with this quant, or the best of them.
    pub fn model(&self, quant: Option<&str>) -> Option<PathBuf> {
        self.file(select::choose(&borrowed(&self.gguf_paths()), quant)?)
    }

    pub fn companion(&self, kind: Companion, quant: Option<&str>) -> Option<PathBuf> {
        self.file(select::companion(kind, &borrowed(&self.gguf_paths()), quant)?)
    }

    /// An empty file, which says that the hub has been asked.
    fn lack_marker(&self, kind: Companion) -> PathBuf {
        self.own.join(format!(".no-{}", if kind == Companion::Projector { "projector" } else { kind.name() }))
    }

    pub fn is_known_to_lack(&self, kind: Companion) -> bool {
        self.lack_marker(kind).exists()
    }

    /// Where the cache cannot be written, the hub is asked again.
    pub fn note_lack(&self, kind: Companion) {
        let _ = fs::create_dir_all(&self.own).and_then(|()| File::create(self.lack_marker(kind)));
    }

    pub fn forget_lacks(&self) {
        for kind in Companion::ALL {
            let _ = fs::remove_file(self.lack_marker(kind));
        }
    }

    pub fn snapshot(&self, revision: &Revision) -> PathBuf {
        self.shared.join("snapshots").join(&revision.commit)
    }

    fn blob(&self, revision: &Revision, entry: &Entry) -> PathBuf {
        self.shared.join("blobs").join(revision.blob_name(entry))
    }

    /// Makes a revision's snapshot hold a file, and returns its path there.
    pub fn fetch(&self, client: &Client, revision: &Revision, path: &str) -> Result<PathBuf> {
        let entry = revision.entry(path)?;
        let target = self.snapshot(revision).join(path);
        let blob = self.blob(revision, entry);
        let failed = |cause| unwritable(&self.shared, "HF_HUB_CACHE", cause);
        if !entry.has_size_of(&target) {
            // huggingface_hub and llama.cpp take the same lock.
            let _lock = lock(&self.locks.join(format!("{}.lock", revision.blob_name(entry)))).map_err(failed)?;
            fs::create_dir_all(self.shared.join("blobs")).map_err(failed)?;
            let is_there = entry.has_size_of(&target) || entry.has_size_of(&blob);
            let earlier = self.own.join(path);
            let adopt = || entry.has_checksum_of(&earlier) && fs::hard_link(&earlier, &blob).is_ok();
            if !is_there && !adopt() {
                client.download(revision, entry, &blob.with_added_extension(PARTIAL_EXTENSION), &blob)?;
            }
            self.link(revision, entry).map_err(failed)?;
        }
        self.make_latest(revision).map_err(failed).map(|()| target)
    }

    /// Where there are no symbolic links, the snapshot gets the blob itself.
    fn link(&self, revision: &Revision, entry: &Entry) -> io::Result<()> {
        let target = self.snapshot(revision).join(&entry.path);
        if entry.has_size_of(&target) {
            return Ok(());
        }
        fs::create_dir_all(target.parent().expect("it is inside the snapshot"))?;
        let _ = fs::remove_file(&target);
        #[cfg(unix)]
        {
            let up = "../".repeat(2 + entry.path.matches('/').count());
            if std::os::unix::fs::symlink(format!("{up}blobs/{}", revision.blob_name(entry)), &target).is_ok() {
                return Ok(());
            }
        }
        fs::rename(self.blob(revision, entry), &target)
    }

    /// Other programs look only in the snapshot that `refs/main` names, so that gets every file that has not changed.
    fn make_latest(&self, revision: &Revision) -> io::Result<()> {
        let main = self.shared.join("refs/main");
        if fs::read_to_string(&main).is_ok_and(|commit| commit == revision.commit) {
            return Ok(());
        }
        let _lock = lock(&self.locks.join("refs.lock"))?;
        for entry in revision.entries.iter().filter(|entry| entry.has_size_of(&self.blob(revision, entry))) {
            let blob_lock = File::create(self.locks.join(format!("{}.lock", revision.blob_name(entry))))?;
            // Whoever holds it is about to make the link.
            if blob_lock.try_lock().is_ok() {
                self.link(revision, entry)?;
            }
        }
        fs::create_dir_all(self.shared.join("refs"))?;
        let partial = self.shared.join("blobs").join(format!("main.{PARTIAL_EXTENSION}"));
        fs::create_dir_all(self.shared.join("blobs"))?;
        fs::write(&partial, &revision.commit)?;
        fs::rename(partial, main)
    }

    /// All but those that are being written.
    pub fn discard_partial_files(&self, revision: &Revision) {
        for entry in &revision.entries {
            let lock = File::open(self.locks.join(format!("{}.lock", revision.blob_name(entry))));
            if let Ok(lock) = lock
                && lock.try_lock().is_ok()
            {
                let _ = fs::remove_file(self.blob(revision, entry).with_added_extension(PARTIAL_EXTENSION));
            }
        }
    }

    fn short_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    fn conversion(&self, file_type: FileType) -> PathBuf {
        let file = format!("{}-{}.gguf", self.short_name(), file_type.dtype());
        self.own.join(format!("converted-v{}", convert::VERSION)).join(file)
    }

    pub fn converted(&self, quant: Option<&str>) -> Option<PathBuf> {
        Some(self.conversion(FileType::for_quant(quant)?)).filter(|path| path.is_file())
    }

    /// The conversion, if it was made from these blobs.
    pub fn converted_from(&self, file_type: FileType, source: &str) -> Option<PathBuf> {
        let path = self.conversion(file_type);
        let known = fs::read_to_string(path.with_added_extension(SOURCE_EXTENSION)).ok()?;
        (known == source && path.is_file()).then_some(path)
    }

    /// `source` tells the files in `folder` from those of other revisions.
    pub fn convert(&self, folder: &Path, file_type: FileType, source: &str) -> Result<PathBuf> {
        let failed = |cause| unwritable(&self.own, "SEGNO_CACHE", cause);
        let _lock = lock(&self.own.join(".lock")).map_err(failed)?;
        if let Some(path) = self.converted_from(file_type, source) {
            return Ok(path);
        }
        let output = self.conversion(file_type);
        tracing::info!("converting {} to {}", self.name, file_type.dtype());
        fs::create_dir_all(output.parent().expect("it is in a folder")).map_err(failed)?;
        convert::convert(folder, self.short_name(), file_type, &output)?;
        fs::write(output.with_added_extension(SOURCE_EXTENSION), source).map_err(failed)?;
        Ok(output)
    }

    /// Converts weights that are cached, if there are any.
    pub fn convert_cached(&self, quant: Option<&str>) -> Option<Result<PathBuf>> {
        let file_type = FileType::for_quant(quant)?;
        let has_weights = |folder: &PathBuf| {
            convert::shards(folder).is_ok_and(|shards| shards.iter().all(|shard| folder.join(shard).is_file()))
        };
        let folder = self.folders().into_iter().find(has_weights)?;
        Some(self.convert(&folder, file_type, &folder.to_string_lossy()))
    }

    pub fn remove_model(&self, quant: &str) -> Result<u64> {
        let paths = self.gguf_paths();
        let Some(first) = select::choose(&borrowed(&paths), Some(quant)) else {
            let path = self.converted(Some(quant)).context(|| format!("{}:{quant} is not in the cache", self.name))?;
            let _ = fs::remove_file(path.with_added_extension(SOURCE_EXTENSION));
            return delete(&path);
        };
        let mut doomed = select::parts(first);
        if select::models(&borrowed(&paths)).iter().all(|model| *model == first) {
            doomed.extend(paths.iter().filter(|path| Companion::of(path).is_some()).cloned());
        }
        self.remove_files(&doomed)
    }

    pub fn remove_companion(&self, kind: Companion, quant: Option<&str>) -> Result<u64> {
        let paths = self.gguf_paths();
        let path = select::companion(kind, &borrowed(&paths), quant);
        self.remove_files(&select::parts(path.context(|| format!("{} has no cached {} file", self.name, kind.name()))?))
    }

    /// Deletes these paths from every revision of the main branch, and the blobs that nothing else links to.
    fn remove_files(&self, paths: &[String]) -> Result<u64> {
        let mut freed = 0;
        let mut blobs = HashSet::new();
        for file in self.folders().iter().flat_map(|folder| paths.iter().map(|path| folder.join(path))) {
            if file.is_symlink() {
                blobs.extend(file.canonicalize());
            }
            if file.is_symlink() || file.exists() {
                freed += delete(&file)?;
            }
        }
        let snapshots = self.all_snapshots();
        let files_of = |folder: &PathBuf| files_below(folder).iter().map(|path| folder.join(path)).collect::<Vec<_>>();
        let kept: HashSet<_> = snapshots.iter().flat_map(files_of).flat_map(|file| file.canonicalize()).collect();
        let blob_folder = self.shared.join("blobs").canonicalize().ok();
        for blob in blobs.difference(&kept).filter(|blob| blob.parent() == blob_folder.as_deref()) {
            freed += delete(blob)?;
        }
        if kept.is_empty() && names_in(&self.shared.join("blobs")).is_empty() {
            let _ = fs::remove_dir_all(&self.shared);
        }
        Ok(freed)
    }
}

/// Returns the bytes of a file, and none for a link.
fn delete(path: &Path) -> Result<u64> {
    let bytes = if path.is_symlink() { 0 } else { path.metadata().map_or(0, |file| file.len()) };
    let failed = |cause| Error::system(format_args!("cannot delete {}: {cause}", path.display()));
    fs::remove_file(path).map(|()| bytes).map_err(failed)
}

fn unwritable(folder: &Path, variable: &str, cause: io::Error) -> Error {
    Error::system(format_args!("cannot write to {} ({cause}): free some space, or set {variable}", folder.display()))
}

/// Waits until no other thread or process holds it. The lock ends with the returned file.
fn lock(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.parent().expect("a lock is in a folder"))?;
    let file = File::create(path)?;
    if file.try_lock().is_err() {
        tracing::info!("waiting for another download or conversion, which holds {}", path.display());
        file.lock()?;
    }
    Ok(file)
}
