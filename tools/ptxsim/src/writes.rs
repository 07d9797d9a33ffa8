//! Finds bytes of global memory that two blocks of one launch both write. Nothing orders them on a GPU.

use crate::global::start_of;
use crate::warp::lanes;
use crate::{Fault, fault};

struct Write {
    start: u64,
    end: u64,
    block: usize,
}

/// The plain stores of a launch so far. Atomics are not among them.
#[derive(Default)]
pub struct Writes {
    /// The block that is running.
    pub block: usize,
    ranges: Vec<Write>,
}

impl Writes {
    #[inline(always)]
    pub fn add(&mut self, addresses: &[u64; 32], mask: u32, bytes: usize) {
        for lane in lanes(mask) {
            let start = addresses[lane];
            let end = start + bytes as u64;
            match self.ranges.last_mut() {
                Some(last) if last.end == start && last.block == self.block => last.end = end,
                _ => self.ranges.push(Write { start, end, block: self.block }),
            }
        }
    }

    pub fn join(mut self, mut other: Self) -> Self {
        self.ranges.append(&mut other.ranges);
        self
    }

    pub fn check(mut self, kernel: &str) -> Result<(), Fault> {
        self.ranges.sort_unstable_by_key(|write| write.start);
        // Of the ranges so far, the one that ends last. Any other that reaches the next overlaps it, so is its block's.
        let mut furthest = &Write { start: 0, end: 0, block: 0 };
        for write in &self.ranges {
            if write.start < furthest.end && write.block != furthest.block {
                let offset = write.start - start_of(write.start);
                fault!("{kernel}: blocks {} and {} race to write offset {offset}", furthest.block, write.block);
            }
            if write.end > furthest.end {
                furthest = write;
            }
        }
        Ok(())
    }
}
