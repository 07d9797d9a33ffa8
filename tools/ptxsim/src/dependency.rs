//! What a kernel may not do when it is launched before the kernels ahead of it have ended.

use std::collections::HashSet;

use crate::global::start_of;
use crate::warp::{ALL_LANES, lanes};
use crate::{Fault, fault};

/// Allocations, by their addresses.
pub type Allocations = HashSet<u64>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Load,
    /// `ld.global.nc`, which the assembler may move ahead of the wait.
    ReadOnlyLoad,
    Store,
}

/// A warp of a dependent launch.
pub struct Dependency<'a> {
    /// What the launches that may still be running write to.
    pub unsettled: &'a Allocations,
    /// The lanes that have passed `griddepcontrol.wait`.
    pub waited: u32,
}

impl Dependency<'_> {
    pub fn check(&self, addresses: &[u64; 32], mask: u32, access: Access) -> Result<(), Fault> {
        let early = mask & !self.waited;
        let is_unsettled = |lane: usize| self.unsettled.contains(&start_of(addresses[lane]));
        if access == Access::Store && early != 0 {
            fault!("a store comes before the dependency wait");
        }
        if lanes(early).any(is_unsettled) {
            fault!("memory that an earlier launch writes is read before the dependency wait");
        }
        if access == Access::ReadOnlyLoad && lanes(mask).any(is_unsettled) {
            fault!("memory that an earlier launch writes is read as if it were constant");
        }
        Ok(())
    }

    /// A launch that ends without waiting lets the one after it overtake the one before it.
    pub fn check_exit(&self) -> Result<(), Fault> {
        if self.waited != ALL_LANES {
            fault!("the warp exits without the dependency wait");
        }
        Ok(())
    }
}
