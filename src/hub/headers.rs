//! Stand-ins for a hub's GGUF files: each has the file's header and size, and a hole in place of its tensors.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::client::{Client, Entry, Revision};
use super::select;
use crate::error::{Context, Result, bail};
use crate::gguf;

/// The beginnings that are fetched in turn, until one has the whole header. A vocabulary takes some MiB.
const BEGINNINGS: [u64; 4] = [1 << 18, 1 << 22, 1 << 24, 1 << 26];

/// Makes one in `folder` for each part of a model, and gives the path of the first.
pub fn fetch(client: &Client, revision: &Revision, first: &str, folder: &Path) -> Result<PathBuf> {
    for part in select::parts(first) {
        let entry = revision.entry(&part)?;
        let header = header(client, revision, entry)?;
        let path = folder.join(&part);
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            let mut file = File::create(&path)?;
            file.write_all(&header)?;
            file.set_len(entry.size)
        };
        write().context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(folder.join(first))
}

fn header(client: &Client, revision: &Revision, entry: &Entry) -> Result<Vec<u8>> {
    for bytes in BEGINNINGS {
        let beginning = client.beginning(revision, entry, bytes)?;
        // Whatever is wrong with a whole file is for its parser to say.
        if beginning.len() as u64 >= entry.size || !gguf::is_cut_in_header(&beginning) {
            return Ok(beginning);
        }
    }
    bail!("{} has no header that can be read in its first {} MiB", entry.path, BEGINNINGS[BEGINNINGS.len() - 1] >> 20)
}
