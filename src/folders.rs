//! Where segno keeps things for its user.

use std::path::PathBuf;

/// `SEGNO_CACHE`, or else `segno` in the user's cache folder.
pub fn cache() -> Option<PathBuf> {
    let named = std::env::var_os("SEGNO_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    named.or_else(|| Some(dirs::cache_dir()?.join("segno")))
}

/// `SEGNO_STATE`, or else `segno` in the user's folder for state. It holds what `segno run` remembers.
pub fn state() -> Option<PathBuf> {
    let named = std::env::var_os("SEGNO_STATE").filter(|path| !path.is_empty()).map(PathBuf::from);
    named.or_else(|| Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("segno")))
}
