//! A user's own versions of kernels, from a folder: `NAME.ptx` for a module in kernels/ptx, and `NAME.wgsl` or
//! `blocks/NAME.wgsl` for a file in shaders/.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::error::{Context, Result, ensure};

const VARIABLE: &str = "SEGNO_KERNELS";

#[derive(Default)]
pub struct ChangedKernels {
    folder: PathBuf,
    /// By path within the folder.
    files: BTreeMap<String, String>,
    used: Mutex<BTreeSet<String>>,
}

impl ChangedKernels {
    pub fn from_env() -> Result<Self> {
        match std::env::var_os(VARIABLE).filter(|folder| !folder.is_empty()) {
            Some(folder) => Self::read(Path::new(&folder)).map_err(|error| error.during(VARIABLE)),
            None => Ok(Self::default()),
        }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        for prefix in ["", "blocks/"] {
            let inner = folder.join(prefix);
            if !prefix.is_empty() && !inner.is_dir() {
                continue;
            }
            let unlisted = || format!("cannot list {}", inner.display());
            for entry in std::fs::read_dir(&inner).context(unlisted)? {
                let entry = entry.context(unlisted)?;
                let path = entry.path();
                if path.extension().is_some_and(|kind| kind == "ptx" || kind == "wgsl") {
                    let text = std::fs::read_to_string(&path).context(|| format!("cannot read {}", path.display()))?;
                    files.insert(format!("{prefix}{}", entry.file_name().display()), text);
                }
            }
        }
        ensure!(!files.is_empty(), "{} has no .ptx or .wgsl file", folder.display());
        Ok(Self { folder: folder.into(), files, used: Mutex::default() })
    }

    /// The text that takes the place of a shipped file.
    pub fn get(&self, file: &str) -> Option<&str> {
        let text = self.files.get(file)?;
        if self.used.lock().unwrap_or_else(PoisonError::into_inner).insert(file.into()) {
            tracing::info!("using {}", self.folder.join(file).display());
        }
        Some(text)
    }

    /// Refuses a folder of which nothing has been asked for, since its files are then misnamed or for other kernels.
    pub fn ensure_used(&self) -> Result<()> {
        let names: Vec<&str> = self.files.keys().map(String::as_str).collect();
        ensure!(
            names.is_empty() || !self.used.lock().unwrap_or_else(PoisonError::into_inner).is_empty(),
            "these kernels use none of {} in {}: name a file as in kernels/ptx or shaders",
            names.join(", "),
            self.folder.display()
        );
        Ok(())
    }

    /// Words to put after a driver's version, which tell these kernels from any others. Without any, nothing.
    pub fn label(&self) -> String {
        if self.files.is_empty() {
            return String::new();
        }
        let hash = xxhash_rust::xxh3::xxh3_64(format!("{:?}", self.files).as_bytes());
        format!(", changed kernels {hash:016x}")
    }
}
