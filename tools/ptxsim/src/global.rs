//! Global memory. An address is a context's tag, an allocation's number and an offset, so it is no host address and
//! running off one allocation never lands in another.
//!
//! Bytes are stored inverted: untouched pages, which cost nothing, then read as 0xFF, a NaN in every float type.

use std::alloc::Layout;
use std::ptr::NonNull;

use crate::warp::{each_lane, lanes};
use crate::{Fault, fault};

const OFFSET_BITS: u32 = 36;
const NUMBER_BITS: u32 = 16;

struct Allocation {
    bytes: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its bytes. Threads share them as a GPU's blocks do, and only a kernel with a data race races.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: allocated with this layout in `Global::allocate`.
        unsafe { std::alloc::dealloc(self.bytes.as_ptr(), self.layout) }
    }
}

pub struct Global {
    tag: u64,
    /// Numbers are reused only when they run out, so that a use after free is seen.
    allocations: Vec<Option<Allocation>>,
}

/// The address at which the allocation that holds `address` starts.
pub fn start_of(address: u64) -> u64 {
    address >> OFFSET_BITS << OFFSET_BITS
}

/// The card's memory that an allocation uses up: whole pages of 2 MiB, unless it is small enough to share one.
pub fn reserved(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(if bytes > 1 << 20 { 2 << 20 } else { 512 }).unwrap_or(usize::MAX)
}

impl Global {
    pub fn new(context: u64) -> Self {
        Self { tag: (context % 2047 + 1) << NUMBER_BITS, allocations: Vec::new() }
    }

    pub fn allocate(&mut self, bytes: usize) -> Option<u64> {
        if bytes == 0 || bytes >> (OFFSET_BITS - 1) != 0 {
            return None;
        }
        if self.allocations.len() >> NUMBER_BITS == 0 {
            self.allocations.push(None);
        }
        let number = self.allocations.iter().rposition(Option::is_none)?;
        let layout = Layout::from_size_align(bytes, 16).ok()?;
        // SAFETY: the size is not zero.
        let bytes = NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) })?;
        self.allocations[number] = Some(Allocation { bytes, layout });
        Some((self.tag | number as u64) << OFFSET_BITS)
    }

    /// Returns the size that was freed.
    pub fn free(&mut self, address: u64) -> Option<usize> {
        let number = self.number(address);
        let entry = self.allocations.get_mut(number).filter(|_| address == start_of(address))?;
        entry.take().map(|allocation| allocation.layout.size())
    }

    pub fn bytes_in_use(&self) -> usize {
        self.allocations.iter().flatten().map(|allocation| reserved(allocation.layout.size())).sum()
    }

    fn number(&self, address: u64) -> usize {
        (address >> OFFSET_BITS).wrapping_sub(self.tag) as usize
    }

    #[inline(always)]
    fn allocation(&self, address: u64) -> Option<&Allocation> {
        self.allocations.get(self.number(address))?.as_ref()
    }

    /// Where `bytes` bytes at `address` are kept.
    pub fn span(&self, address: u64, bytes: usize) -> Result<*mut u8, Fault> {
        let Some(allocation) = self.allocation(address) else {
            fault!("{address:#x} is not in a live allocation of this context")
        };
        let offset = (address - start_of(address)) as usize;
        let size = allocation.layout.size();
        if offset.saturating_add(bytes) > size {
            fault!("{bytes} bytes at offset {offset} are out of bounds of an allocation of {size} bytes");
        }
        Ok(allocation.bytes.as_ptr().wrapping_add(offset))
    }

    /// Checks one access by each lane in `mask`. The other lanes get some pointer that is valid too.
    #[inline(always)]
    pub fn locate(&self, addresses: &[u64; 32], mask: u32, bytes: usize) -> Result<[*mut u8; 32], Fault> {
        let first = addresses[mask.trailing_zeros() as usize % 32];
        if let Some(allocation) = self.allocation(first) {
            let start = start_of(first);
            let offsets =
                each_lane(|lane| if mask & (1 << lane) == 0 { 0 } else { addresses[lane].wrapping_sub(start) });
            let last = (allocation.layout.size() as u64).wrapping_sub(bytes as u64);
            let bad = offsets.iter().fold(0, |bad, &offset| {
                bad | ((offset | last.wrapping_sub(offset)) & (1 << 63)) | (offset & (bytes as u64 - 1))
            });
            if bad == 0 {
                return Ok(each_lane(|lane| allocation.bytes.as_ptr().wrapping_add(offsets[lane] as usize)));
            }
        }
        self.locate_one_by_one(addresses, mask, bytes)
    }

    #[cold]
    fn locate_one_by_one(&self, addresses: &[u64; 32], mask: u32, bytes: usize) -> Result<[*mut u8; 32], Fault> {
        let mut pointers = [self.span(addresses[mask.trailing_zeros() as usize], bytes)?; 32];
        for lane in lanes(mask) {
            if !addresses[lane].is_multiple_of(bytes as u64) {
                fault!("lane {lane} makes a misaligned {bytes}-byte access at {:#x}", addresses[lane]);
            }
            pointers[lane] = self.span(addresses[lane], bytes)?;
        }
        Ok(pointers)
    }

    fn bytes(&mut self, address: u64, bytes: usize) -> Result<&mut [u8], Fault> {
        // SAFETY: `span` checks the range, and no kernel runs while `self` is borrowed mutably.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.span(address, bytes)?, bytes) })
    }

    pub fn write(&mut self, address: u64, data: &[u8]) -> Result<(), Fault> {
        for (to, from) in self.bytes(address, data.len())?.iter_mut().zip(data) {
            *to = !from;
        }
        Ok(())
    }

    pub fn read(&mut self, address: u64, data: &mut [u8]) -> Result<(), Fault> {
        for (from, to) in self.bytes(address, data.len())?.iter().zip(data) {
            *to = !from;
        }
        Ok(())
    }

    pub fn fill(&mut self, address: u64, bytes: usize, value: u8) -> Result<(), Fault> {
        self.bytes(address, bytes)?.fill(!value);
        Ok(())
    }
}
