//! Finds bytes of global memory that two blocks of one launch both write. Nothing orders them on a GPU, so that is sound
//! only with relaxed stores of one value.

use crate::dependency::Allocations;
use crate::global::start_of;
use crate::warp::lanes;
use crate::{Fault, fault};

/// Stands for all the blocks that make a relaxed store.
const ANY_BLOCK: usize = usize::MAX;

struct Write {
    start: u64,
    end: u64,
    block: usize,
}

/// The stores of a launch so far. Atomics are not among them.
#[derive(Default)]
pub struct Writes {
    /// The block that is running.
    pub block: usize,
    ranges: Vec<Write>,
    /// Each byte of the relaxed stores, by its address.
    common: Vec<(u64, u8)>,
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

    pub fn add_common(&mut self, start: u64, bytes: &[u8]) {
        self.ranges.push(Write { start, end: start + bytes.len() as u64, block: ANY_BLOCK });
        self.common.extend((start..).zip(bytes.iter().copied()));
    }

    pub fn join(mut self, mut other: Self) -> Self {
        self.common.append(&mut other.common);
        self.ranges.append(&mut other.ranges);
        self
    }

    /// Gives the allocations that were written to.
    pub fn check(mut self, kernel: &str) -> Result<Allocations, Fault> {
        self.common.sort_unstable();
        if let Some(pair) = self.common.windows(2).find(|pair| pair[0].0 == pair[1].0 && pair[0].1 != pair[1].1) {
            fault!(
                "{kernel}: relaxed stores race to write different values at offset {}",
                pair[0].0 - start_of(pair[0].0)
            );
        }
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
        let runs = self.ranges.chunk_by(|a, b| start_of(a.start) == start_of(b.start));
        Ok(runs.map(|run| start_of(run[0].start)).collect())
    }
}
