//! What one binary has found out about one device, kept for later starts: self-tests that passed, and tunings.
//!
//! The file has a line for each finding, and a later line replaces an earlier one. A line is appended in one write, so
//! starts that run at once need no lock. One that is cut short fails its checksum, and the finding is made again.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::backend::Device;

pub struct Memo(Mutex<Findings>);

struct Findings {
    /// None once it has proved unwritable.
    file: Option<PathBuf>,
    by_key: HashMap<String, String>,
}

fn hash(text: &str) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
}

/// Tells this build from any other, without reading it.
fn binary() -> Option<String> {
    let file = std::env::current_exe().and_then(std::fs::metadata).ok()?;
    Some(format!("{} {} {:?}", env!("CARGO_PKG_VERSION"), file.len(), file.modified().ok()?))
}

fn parse(line: &str) -> Option<(String, String)> {
    let (checksum, finding) = line.split_once(' ')?;
    let (key, value) = finding.split_once(' ').filter(|_| hash(finding) == checksum)?;
    Some((key.into(), value.into()))
}

impl Memo {
    /// Without a cache folder, findings last as long as the memo does.
    pub fn open(cache: Option<&Path>, device: &dyn Device) -> Self {
        let name = binary().map(|binary| hash(&format!("{binary} {:?} {}", device.info(), device.driver())));
        let file = cache.zip(name).map(|(cache, name)| cache.join("devices").join(name));
        let bytes = file.as_ref().and_then(|file| std::fs::read(file).ok()).unwrap_or_default();
        let by_key = String::from_utf8_lossy(&bytes).lines().filter_map(parse).collect();
        Self(Mutex::new(Findings { file, by_key }))
    }

    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn recall(&self, question: &str) -> Option<String> {
        self.findings().by_key.get(&hash(question)).cloned()
    }

    pub fn remember(&self, question: &str, answer: &str) {
        let mut findings = self.findings();
        findings.by_key.insert(hash(question), answer.into());
        let Some(path) = &findings.file else { return };
        let finding = format!("{} {answer}", hash(question));
        // It starts with the line's end, in case the last writer was stopped in the middle of its own.
        if let Err(error) = append(path, &format!("\n{} {finding}", hash(&finding))) {
            tracing::warn!("cannot write {}, so the next start tests the device again: {error}", path.display());
            findings.file = None;
        }
    }
}

fn append(path: &Path, text: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    std::fs::File::options().create(true).append(true).open(path)?.write_all(text.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::reference::Reference;

    #[test]
    fn findings_of_starts_that_run_at_once_all_last() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Memo::open(Some(folder.path()), &Reference::new());
        std::thread::scope(|scope| {
            for start in 0..4 {
                scope.spawn(move || {
                    let memo = open();
                    for finding in 0..50 {
                        memo.remember(&format!("{start} {finding}"), &format!("a={finding}"));
                    }
                });
            }
        });
        let memo = open();
        assert!((0..200).all(|at| memo.recall(&format!("{} {}", at / 50, at % 50)) == Some(format!("a={}", at % 50))));
    }

    #[test]
    fn a_line_that_is_cut_short_is_forgotten_and_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Memo::open(Some(folder.path()), &Reference::new());
        open().remember("tuning", "a=12");
        let path = open().findings().file.clone().unwrap();
        let text = std::fs::read(&path).unwrap();
        std::fs::write(&path, &text[..text.len() - 1]).unwrap();
        open().remember("other", "passed");
        assert_eq!([open().recall("tuning"), open().recall("other")], [None, Some("passed".into())]);
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_costs_the_next_start() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let open = || Memo::open(Some(file.path()), &Reference::new());
        let memo = open();
        memo.remember("case", "passed");
        assert_eq!([memo.recall("case"), open().recall("case")], [Some("passed".into()), None]);
    }
}
