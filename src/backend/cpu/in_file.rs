//! Experts that stay in their file. The system's file cache holds those that were used last, and each panel is
//! interleaved just before it is multiplied, so the results have the bits of packed weights.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::program::Weight;

/// The bytes that this process has asked the system to read. It is the clock by which a matrix ages in the file cache.
static REQUESTED: AtomicU64 = AtomicU64::new(0);

/// Spares the system calls for matrices that must still be in the file cache.
pub struct ReadAhead {
    /// For each matrix, the time on [`REQUESTED`] from which it may have been evicted.
    expiries: Vec<AtomicU64>,
    /// The bytes that the file cache is trusted to hold.
    lifetime: u64,
}

impl ReadAhead {
    /// `spare` is the memory that is left for the file cache, and `all` the bytes of all the
    /// experts that stay in the file. If there is room for those, they are read now.
    pub fn new(weight: &Weight, spare: u64, all: u64) -> Self {
        let fits = all <= spare;
        if fits {
            for matrix in &weight.matrices {
                matrix.populate();
            }
        }
        let expiry = if fits { REQUESTED.load(Relaxed) + spare } else { 0 };
        Self { expiries: weight.matrices.iter().map(|_| AtomicU64::new(expiry)).collect(), lifetime: spare / 4 }
    }

    /// Starts to read a matrix that is about to be multiplied.
    pub fn request(&self, weight: &Weight, expert: usize) {
        let matrix = &weight.matrices[expert];
        if self.expiries[expert].load(Relaxed) <= REQUESTED.load(Relaxed) {
            matrix.read_ahead();
            REQUESTED.fetch_add(matrix.len() as u64, Relaxed);
        }
        self.expiries[expert].fetch_max(REQUESTED.load(Relaxed) + self.lifetime, Relaxed);
    }
}
