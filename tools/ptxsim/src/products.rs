//! A warp's `wgmma` products in flight. Each is computed as it starts, and until it is waited for, its registers and its
//! part of shared memory are guarded.

use crate::shared::Shared;
use crate::warp::{Instruction, Row, Slot};
use crate::{Fault, fault};

/// Eight columns of B: for each half of k, 16 bytes of each.
pub type Columns = [[u8; 16]; 16];

/// Eight columns of a product.
pub struct Slice {
    pub sums: [Slot; 4],
    pub a: [Slot; 4],
    /// Those of `b`, in the first 16 lanes.
    pub addresses: Row,
    pub b: Columns,
}

#[derive(Clone, Copy, Default)]
struct Use {
    /// The slices in flight that add to a register, and those that have it in A.
    summing: u32,
    reading: u32,
    /// Whether a fence has come since any other instruction wrote it.
    is_fenced: bool,
}

#[derive(Default)]
pub struct Products {
    /// With the number of their group.
    in_flight: Vec<(u32, Slice)>,
    committed: u32,
    /// By slot. It is empty in a kernel without products.
    uses: Vec<Use>,
    /// Sums up what has been issued, on which the four warps of a warpgroup must agree.
    pub history: u64,
}

/// Reads B as the asynchronous proxy does.
pub fn read_columns(shared: &mut Shared, addresses: &Row) -> Result<Columns, Fault> {
    shared.check(addresses, 0xFFFF, 16)?;
    let pointers = shared.load::<16>(addresses, 0xFFFF)?;
    shared.check_proxy_fence(&addresses[..16])?;
    // SAFETY: `load` gives every lane a pointer to 16 bytes.
    Ok(std::array::from_fn(|lane| unsafe { *pointers[lane].cast() }))
}

impl Products {
    pub fn new(slots: usize) -> Self {
        Self { uses: vec![Use::default(); slots], ..Self::default() }
    }

    /// For every instruction but the products themselves.
    #[inline(always)]
    pub fn observe(&mut self, instruction: &Instruction) -> Result<(), Fault> {
        if self.uses.is_empty() {
            return Ok(());
        }
        if instruction.slots.iter().any(|&slot| self.uses[usize::from(slot)].summing > 0) {
            fault!("the sums of a wgmma are touched before it is waited for");
        }
        for &slot in &instruction.slots[..instruction.targets.into()] {
            let target = &mut self.uses[usize::from(slot)];
            if target.reading > 0 {
                fault!("the A of a wgmma is overwritten before it is waited for");
            }
            target.is_fenced = false;
        }
        Ok(())
    }

    fn note(&mut self, event: u64) {
        self.history = self.history.wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(event);
    }

    pub fn fence(&mut self) {
        self.note(1);
        for register in &mut self.uses {
            register.is_fenced = true;
        }
    }

    pub fn start(&mut self, slice: Slice) -> Result<(), Fault> {
        self.note(4 + u64::from(slice.addresses[0]));
        if slice.sums.iter().chain(&slice.a).any(|&slot| !self.uses[usize::from(slot)].is_fenced) {
            fault!("a register of a wgmma has had no wgmma.fence since it was written");
        }
        for (sum, a) in slice.sums.into_iter().zip(slice.a) {
            self.uses[usize::from(sum)].summing += 1;
            self.uses[usize::from(a)].reading += 1;
        }
        self.in_flight.push((self.committed, slice));
        Ok(())
    }

    pub fn commit(&mut self) {
        self.note(2);
        self.committed += 1;
    }

    /// Ends every committed group but the latest `keep`. B may have been read as late as now.
    pub fn wait(&mut self, shared: &mut Shared, keep: u32) -> Result<(), Fault> {
        self.note(3);
        let due = self.in_flight.partition_point(|(group, _)| group + keep < self.committed);
        for (_, slice) in self.in_flight.drain(..due) {
            if read_columns(shared, &slice.addresses)? != slice.b {
                fault!("the B of a wgmma is overwritten before it is waited for");
            }
            for (sum, a) in slice.sums.into_iter().zip(slice.a) {
                self.uses[usize::from(sum)].summing -= 1;
                self.uses[usize::from(a)].reading -= 1;
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }
}
