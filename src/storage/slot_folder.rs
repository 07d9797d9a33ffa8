//! The folder of slot files, and the names that they may have.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{Context, Result, bail};

/// Starts the name of a file that is still being written.
pub const PARTIAL_PREFIX: &str = ".segno-partial-";
const MAX_NAME_BYTES: usize = 255;

/// The folder that `--slot-save-path` names.
#[derive(Debug, Clone)]
pub struct SlotFolder(PathBuf);

#[derive(Debug, serde::Serialize)]
pub struct SavedFile {
    name: String,
    bytes: u64,
    #[serde(skip)]
    modified: Option<SystemTime>,
}

impl SlotFolder {
    /// Deletes what saves that were killed have left. A save in progress keeps its file locked.
    pub fn open(path: &Path) -> Result<Self> {
        let entries = fs::read_dir(path).context(|| format!("cannot use --slot-save-path {}", path.display()))?;
        for entry in entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX)) {
            if File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(Self(path.to_owned()))
    }

    /// At most `most` of the files that a client can name, the latest first.
    pub fn list(&self, most: usize) -> Vec<SavedFile> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries.filter_map(|entry| self.find(entry.file_name().to_str()?).ok()?).collect();
        files.sort_by_key(|file| Reverse(file.modified));
        files.truncate(most);
        files
    }

    pub fn find(&self, name: &str) -> Result<Option<SavedFile>> {
        let about = fs::metadata(self.file(name)?).ok().filter(|about| about.is_file());
        Ok(about.map(|about| SavedFile { name: name.into(), bytes: about.len(), modified: about.modified().ok() }))
    }

    /// The path of a file that a client names. The name must mean the same, and stay inside, on every system.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        let forbidden = |c: char| c.is_control() || "/\\:*?\"<>|\u{FEFF}\u{FFFD}\u{FF0E}\u{2215}\u{2216}".contains(c);
        let fault = match name.chars().find(|&c| forbidden(c)) {
            Some(c) => format!("has the character {c:?}"),
            None if name.is_empty() => "is empty".into(),
            None if name.len() > MAX_NAME_BYTES => format!("is longer than {MAX_NAME_BYTES} bytes"),
            None if name.trim() != name => "has a space at one end".into(),
            None if name.ends_with('.') => "ends with a dot".into(),
            None if name.starts_with(PARTIAL_PREFIX) => "is reserved".into(),
            None => return Ok(self.0.join(name)),
        };
        bail!("Invalid filename: it {fault}")
    }
}
