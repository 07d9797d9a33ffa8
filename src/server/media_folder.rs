//! The folder that `--media-path` opens to `file://` URLs.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::http::exchange::MAX_BODY_BYTES;
use crate::error::{Context, Result, ensure};

pub struct MediaFolder(PathBuf);

impl MediaFolder {
    pub fn open(path: &Path) -> Result<Self> {
        let root = fs::read_dir(path).and_then(|_| path.canonicalize());
        root.map(Self).context(|| format!("cannot use --media-path {}", path.display()))
    }

    /// The path is taken from the folder even if it starts with a slash. A link must stay inside too, and the refusal
    /// is the same whether or not something outside exists.
    pub(super) fn read(&self, path: &str) -> Result<Vec<u8>> {
        let absent = || "there is no such file under --media-path";
        let relative = Path::new(path.trim_start_matches('/'));
        // On Windows, even looking at a path with a prefix can reach another machine.
        let descends = relative.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let found = descends.then(|| self.0.join(relative).canonicalize().ok()).flatten();
        let file = found.filter(|file| file.starts_with(&self.0) && file.is_file()).context(absent)?;
        let size = file.metadata().context(absent)?.len();
        ensure!(size <= MAX_BODY_BYTES as u64, "the file is larger than {} MiB", MAX_BODY_BYTES >> 20);
        fs::read(file).context(|| "cannot read the file")
    }
}
