//! A place in a file's header.

use crate::error::{Context, Result, ensure};

pub const AGAIN: &str = "the file is truncated or damaged, so download it again";

pub(super) struct Cursor<'a> {
    pub rest: &'a [u8],
    /// Arrays of arrays being read.
    pub nesting: usize,
}

impl<'a> Cursor<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).context(|| format!("the header ends early: {AGAIN}"))
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    /// Reads how many items of at least `item_bytes` follow.
    pub fn count(&mut self, item_bytes: usize) -> Result<usize> {
        let count = u64::from_le_bytes(self.array()?);
        let left = self.rest.len();
        ensure!(count <= (left / item_bytes) as u64, "{count} items cannot fit in the {left} bytes left: {AGAIN}");
        Ok(count as usize)
    }
}
