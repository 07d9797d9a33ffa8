//! Shared views of a mapped file or of a buffer.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::MappedFile;

enum Storage {
    Mapped(Arc<MappedFile>),
    Owned(Vec<u8>),
}

/// Immutable bytes that are cheap to clone and to slice. They have no particular alignment.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

impl Bytes {
    pub(super) fn mapped(file: Arc<MappedFile>) -> Self {
        Self { range: 0..file.map.len(), storage: Arc::new(Storage::Mapped(file)) }
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len(), "{range:?} is outside {self:?}");
        Self { storage: self.storage.clone(), range: self.range.start + range.start..self.range.start + range.end }
    }

    /// Asks the system to bring these bytes into its file cache, which does not make them resident here.
    pub fn read_ahead(&self) {
        /// Linux reads no more for one call than its device's read-ahead, which is this by default.
        #[cfg(unix)]
        const CALL_BYTES: usize = 128 << 10;

        #[cfg(unix)]
        for start in (0..self.len()).step_by(CALL_BYTES) {
            self.slice(start..self.len().min(start + CALL_BYTES)).advise(memmap2::Advice::WillNeed);
        }
    }

    /// Reads these bytes now, so that using them causes no fault.
    pub fn populate(&self) {
        #[cfg(target_os = "linux")]
        self.advise(memmap2::Advice::PopulateRead);
        #[cfg(not(target_os = "linux"))]
        self.read_ahead();
    }

    /// Keeps a fault among these bytes from reading its neighbours too.
    pub fn expect_scattered_reads(&self) {
        #[cfg(unix)]
        self.advise(memmap2::Advice::Random);
    }

    /// A failure only leaves the reading as it would have been.
    #[cfg(unix)]
    fn advise(&self, advice: memmap2::Advice) {
        if let Storage::Mapped(file) = &*self.storage {
            let _ = file.map.advise_range(advice, self.range.start, self.range.len());
        }
    }

    /// Drops these bytes from resident memory once a backend has its own copy. They stay readable, from the file.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Storage::Mapped(file) = &*self.storage {
            /// A fault may map this much around its address, and those neighbours must go too.
            const FAULT_BYTES: usize = 2 << 20;

            let advice = memmap2::UncheckedAdvice::DontNeed;
            let start = self.range.start / FAULT_BYTES * FAULT_BYTES;
            let end = self.range.end.next_multiple_of(FAULT_BYTES).min(file.map.len());
            // SAFETY: the map is a read-only view of a file, so the next read faults the same bytes back in.
            // A failure only leaves the pages resident.
            let _ = unsafe { file.map.unchecked_advise_range(advice, start, end - start) };
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), storage: Arc::new(Storage::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.storage {
            Storage::Mapped(file) => &file.map[self.range.clone()],
            Storage::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}
