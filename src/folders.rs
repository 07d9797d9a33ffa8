//! Where segno keeps things for its user.

use std::path::PathBuf;

/// `SEGNO_CACHE`, or else `segno` in the user's cache folder.
pub fn cache() -> Option<PathBuf> {
    let named = std::env::var_os("SEGNO_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    named.or_else(|| Some(dirs::cache_dir()?.join("segno")))
}
