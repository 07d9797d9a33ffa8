//! The disk tiers of models that are not loaded, which give up their room to those that are.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::disk::{INDEX_NAME, LOCK_NAME, page_name};
use super::index_file;
use crate::cache::{BlobId, Index};

/// How far below the root a tier's folder lies at most: the model's, the replica's, the draft's, and its own.
const DEPTH: usize = 4;

struct Folder {
    path: PathBuf,
    used: SystemTime,
    bytes: u64,
}

/// The least recently used first.
#[derive(Default)]
pub struct UnusedTiers(Vec<Folder>);

impl UnusedTiers {
    /// Those under `root` that no engine has open.
    pub fn find(root: &Path) -> Self {
        let mut folders = Vec::new();
        collect(root, DEPTH, &mut folders);
        folders.sort_by_key(|folder| folder.used);
        Self(folders)
    }

    /// Deletes pages until at most `bytes` of them are left.
    pub fn trim(&mut self, bytes: u64) {
        let mut excess = self.0.iter().map(|folder| folder.bytes).sum::<u64>().saturating_sub(bytes);
        for folder in &mut self.0 {
            if excess > 0 && folder.bytes > 0 {
                let before = folder.bytes;
                folder.bytes = trim(&folder.path, before.saturating_sub(excess));
                excess = excess.saturating_sub(before.saturating_sub(folder.bytes));
            }
        }
    }
}

fn lock(folder: &Path) -> Option<File> {
    File::options().write(true).open(folder.join(LOCK_NAME)).ok().filter(|file| file.try_lock().is_ok())
}

/// Each page's file name and size.
fn pages(folder: &Path) -> Vec<(String, u64)> {
    let describe = |entry: fs::DirEntry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.len()));
    let files = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(describe);
    let is_page = |name: &str| {
        let blob = name.strip_suffix(".page").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        blob.is_some_and(|blob| page_name(BlobId(blob)) == name)
    };
    files.filter(|(name, _)| is_page(name)).collect()
}

fn collect(path: &Path, depth: usize, folders: &mut Vec<Folder>) {
    if path.join(LOCK_NAME).is_file() {
        if lock(path).is_some() {
            let used = path.join(INDEX_NAME).metadata().and_then(|index| index.modified());
            let bytes = pages(path).iter().map(|(_, bytes)| bytes).sum();
            folders.push(Folder { path: path.into(), used: used.unwrap_or(SystemTime::UNIX_EPOCH), bytes });
        }
    } else if depth > 0 {
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            collect(&entry.path(), depth - 1, folders);
        }
    }
}

/// Returns the bytes that are left. A folder that an engine has opened since is that engine's to count.
fn trim(folder: &Path, most_bytes: u64) -> u64 {
    let Some(_lock) = lock(folder) else { return 0 };
    let index = index_file::read(&folder.join(INDEX_NAME)).unwrap_or_default();
    let ranks: HashMap<_, _> = ranks(&index).into_iter().map(|(blob, rank)| (page_name(blob), rank)).collect();
    let mut pages = pages(folder);
    pages.sort_by_key(|(name, _)| ranks.get(name));
    let mut left: u64 = pages.iter().map(|(_, bytes)| bytes).sum();
    for (name, bytes) in pages {
        if left > most_bytes && fs::remove_file(folder.join(name)).is_ok() {
            left -= bytes;
        }
    }
    left
}

/// The least goes first: the page whose paths were used longest ago, and of those the deepest.
fn ranks(index: &Index) -> HashMap<BlobId, (u64, Reverse<usize>)> {
    let mut latest_first: Vec<_> = index.nodes.iter().collect();
    latest_first.sort_by_key(|(_, node)| Reverse(node.used));
    let mut unranked: HashMap<_, _> = index.nodes.iter().map(|(&number, node)| (number, node)).collect();
    let mut ranks = HashMap::new();
    for (&start, latest) in latest_first {
        let mut number = start;
        while let Some(node) = unranked.remove(&number) {
            for page in &node.blobs {
                ranks.entry(page.blob).or_insert((latest.used, Reverse(page.end)));
            }
            number = node.parent;
        }
    }
    ranks
}
