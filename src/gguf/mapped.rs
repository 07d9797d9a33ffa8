//! A model file in memory, which another program may overwrite or cut short while it is in use.
//!
//! Some weights are read from the map for as long as the model runs. Whoever computes with them calls
//! [`MappedFile::check`] afterwards, and uses the result only if the file is still what it was.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use memmap2::Mmap;

use crate::error::{Error, Result};

#[derive(Debug)]
pub struct MappedFile {
    // Dropped before the map, whose addresses may then be used again.
    #[cfg(unix)]
    guard: super::bus_error::Guard,
    pub(super) map: Mmap,
    file: File,
    stamp: Stamp,
    pub path: PathBuf,
}

/// A write changes the time before it changes a byte. Renaming, replacing or deleting the file changes neither, and
/// leaves the map as it was.
#[derive(Debug, Clone, PartialEq)]
struct Stamp {
    size: u64,
    modified: Option<SystemTime>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct FileVersion(PathBuf, Stamp);

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(|metadata| Self { size: metadata.len(), modified: metadata.modified().ok() })
    }
}

impl MappedFile {
    pub(super) fn new(file: File, path: &Path) -> io::Result<Self> {
        let stamp = Stamp::of(&file)?;
        // SAFETY: the map is only read, as plain bytes. What is computed from a file that has changed is thrown away.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Self {
            #[cfg(unix)]
            guard: super::bus_error::Guard::new(&map),
            map,
            file,
            stamp,
            path: path.to_owned(),
        })
    }

    /// The same for two openings of a file that has not changed between them.
    pub fn version(&self) -> FileVersion {
        FileVersion(self.path.clone(), self.stamp.clone())
    }

    /// Fails unless all that has been read so far is what the file held when it was opened.
    pub fn check(&self) -> Result<()> {
        // Clients see the message, and need not learn the server's paths.
        let name = self.path.file_name().unwrap_or_default().display();
        let fault = match Stamp::of(&self.file) {
            Ok(stamp) if stamp != self.stamp => "has been overwritten since it was loaded",
            #[cfg(unix)]
            Ok(_) if self.guard.has_faulted() => "can no longer be read",
            Ok(_) => return Ok(()),
            Err(_) => "can no longer be read",
        };
        Err(Error::system(format_args!("the model file {name} {fault}")))
    }
}
