//! What the unit tests share: the reference models and the rule for skipping.

use std::path::{Path, PathBuf};

/// A file in tests/models.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/models").join(name)
}

/// Skips aloud on a bare machine. CI installs everything, so there a skip is a failure.
pub fn skip(reason: impl std::fmt::Display) {
    use std::io::Write;
    assert!(std::env::var_os("CI").is_none(), "cannot skip in CI: {reason}");
    // The harness captures `eprintln!` but not the stream itself.
    let _ = writeln!(std::io::stderr(), "SKIPPED: {reason}");
}
