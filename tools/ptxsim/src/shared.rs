//! A block's shared memory, with a record of who last read and wrote each word, so that a missing barrier is a fault
//! whichever warp happens to run first.

use crate::warp::{Row, lanes};
use crate::{Fault, fault};

/// A stamp is a time in the high bits and a thread in these low ones. Time advances at every barrier.
const THREAD_BITS: u32 = 10;

pub struct Shared {
    bytes: Vec<u8>,
    written: Vec<u32>,
    read: Vec<u32>,
    now: u32,
    last_write: u32,
    block_synced: u32,
    warp_synced: [u32; 32],
    /// For each warp, when it last fenced its writes for `wgmma`, and the same as of the last barrier.
    proxy_fenced: [u32; 32],
    proxy_published: [u32; 32],
    /// The warp that is running.
    pub warp: usize,
}

impl Shared {
    pub fn new(bytes: usize) -> Self {
        let stamps = vec![0; bytes.div_ceil(4)];
        let written = stamps.clone();
        let read = stamps;
        Self {
            bytes: vec![0; bytes],
            written,
            read,
            now: 0,
            last_write: 0,
            block_synced: 0,
            warp_synced: [0; 32],
            proxy_fenced: [0; 32],
            proxy_published: [0; 32],
            warp: 0,
        }
    }

    pub fn start_block(&mut self) {
        self.bytes.fill(0xFF);
        self.proxy_fenced = [self.now + (1 << THREAD_BITS); 32];
        self.sync_block();
    }

    pub fn sync_block(&mut self) {
        if self.now >> 31 != 0 {
            self.written.fill(0);
            self.read.fill(0);
            self.now = 0;
            self.warp_synced = [0; 32];
            self.proxy_fenced = [1 << THREAD_BITS; 32];
        }
        self.now += 1 << THREAD_BITS;
        self.block_synced = self.now;
        self.proxy_published = self.proxy_fenced;
    }

    pub fn fence_proxy(&mut self) {
        self.now += 1 << THREAD_BITS;
        self.proxy_fenced[self.warp] = self.now;
    }

    /// Checks that whoever wrote these runs of 16 bytes has since passed a proxy fence, and then a barrier.
    pub fn check_proxy_fence(&self, addresses: &[u32]) -> Result<(), Fault> {
        let mut stamps = addresses.iter().flat_map(|&address| &self.written[address as usize / 4..][..4]);
        if stamps.any(|&stamp| stamp >= self.proxy_published[(stamp % (1 << THREAD_BITS) / 32) as usize]) {
            fault!("a wgmma reads shared memory that has had no proxy fence and barrier since it was written");
        }
        Ok(())
    }

    pub fn sync_warp(&mut self) {
        self.now += 1 << THREAD_BITS;
        self.warp_synced[self.warp] = self.now;
    }

    /// Checks the bounds and alignment of one access by each lane in `mask`.
    #[inline(always)]
    pub fn check(&self, addresses: &Row, mask: u32, bytes: usize) -> Result<(), Fault> {
        let size = self.bytes.len() as u32;
        let bytes = bytes as u32;
        let is_bad = |address: u32| (address & (bytes - 1) != 0) | (address >= (size + 1).saturating_sub(bytes));
        let bad = (0..32).fold(0, |bad, lane| bad | (u32::from(is_bad(addresses[lane])) << lane)) & mask;
        if let Some(lane) = lanes(bad).next() {
            let address = addresses[lane];
            let problem = if address.is_multiple_of(bytes) { "out of bounds" } else { "misaligned" };
            fault!("lane {lane}'s {bytes}-byte access at {address} is {problem} in {size} bytes of shared memory");
        }
        Ok(())
    }

    #[inline(always)]
    fn stamp(&self, lane: usize) -> u32 {
        self.now | (self.warp * 32 + lane) as u32
    }

    /// Whether a barrier, or being the same thread, orders `lane` after all these earlier accesses.
    #[inline(always)]
    fn ordered(&self, stamps: &[u32], lane: usize, what: &str) -> Result<(), Fault> {
        if stamps.iter().fold(false, |recent, &stamp| recent | (stamp >= self.block_synced)) {
            let me = (self.warp * 32 + lane) as u32;
            for &stamp in stamps {
                let thread = stamp % (1 << THREAD_BITS);
                let synced = thread / 32 == me / 32 && stamp < self.warp_synced[self.warp];
                if stamp >= self.block_synced && thread != me && !synced {
                    return Err(race(me, what, thread));
                }
            }
        }
        Ok(())
    }

    /// Records a read of `N` bytes by each lane in `mask`, whose addresses have been checked, and says where the bytes
    /// are. The other lanes get the first one's. Less than a word is never a race: neighbours may fairly share the word.
    #[inline(always)]
    pub fn load<const N: usize>(&mut self, addresses: &Row, mask: u32) -> Result<[*const u8; 32], Fault> {
        let first = addresses[mask.trailing_zeros() as usize % 32];
        let stamp = self.stamp(0);
        let mut pointers = [self.bytes[first as usize..][..N].as_ptr(); 32];
        if self.last_write >= self.block_synced {
            for lane in lanes(mask) {
                self.ordered(&self.written[addresses[lane] as usize / 4..][..N / 4], lane, "reads what was written")?;
            }
        }
        for lane in (0..32).filter(|lane| mask & (1 << lane) != 0) {
            let address = addresses[lane] as usize;
            self.read[address / 4..address / 4 + N / 4].fill(stamp + lane as u32);
            pointers[lane] = self.bytes[address..address + N].as_ptr();
        }
        Ok(pointers)
    }

    #[inline(always)]
    pub fn store<const N: usize>(&mut self, address: u32, lane: usize, value: [u8; N]) -> Result<(), Fault> {
        let (address, word, stamp) = (address as usize, address as usize / 4, self.stamp(lane));
        self.ordered(&self.written[word..][..N / 4], lane, "overwrites what was written")?;
        self.ordered(&self.read[word..][..N.div_ceil(4)], lane, "overwrites what was read")?;
        self.written[word..][..N.div_ceil(4)].fill(stamp);
        self.last_write = stamp;
        self.bytes[address..][..N].copy_from_slice(&value);
        Ok(())
    }

    /// An atomic update, which races with plain accesses but not with other atomic ones.
    pub fn update(&mut self, address: u32, lane: usize, change: impl FnOnce(u32) -> u32) -> Result<u32, Fault> {
        let (address, word) = (address as usize, address as usize / 4);
        self.ordered(&[self.written[word], self.read[word]], lane, "updates what was accessed")?;
        let bytes = &mut self.bytes[address..][..4];
        let old = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
        bytes.copy_from_slice(&change(old).to_le_bytes());
        Ok(old)
    }
}

#[cold]
fn race(thread: u32, what: &str, other: u32) -> Fault {
    format!("race in shared memory: thread {thread} {what} by thread {other}, with no barrier between them").into()
}

struct PendingCopy {
    lane: usize,
    group: u32,
    address: u32,
    data: [u8; 16],
}

/// A warp's `cp.async` copies. A destination holds poison from the start of its copy until the wait for it.
#[derive(Default)]
pub struct PendingCopies {
    copies: Vec<PendingCopy>,
    committed: Row,
}

impl PendingCopies {
    #[inline(always)]
    pub fn start(&mut self, shared: &mut Shared, lane: usize, address: u32, data: [u8; 16]) -> Result<(), Fault> {
        self.copies.push(PendingCopy { lane, group: self.committed[lane], address, data });
        shared.store(address, lane, [0xFF; 16])
    }

    pub fn commit(&mut self, mask: u32) {
        for lane in lanes(mask) {
            self.committed[lane] += 1;
        }
    }

    /// Completes every committed group but the latest `keep`.
    pub fn wait(&mut self, shared: &mut Shared, mask: u32, keep: u32) -> Result<(), Fault> {
        let mut result = Ok(());
        self.copies.retain(|copy| {
            let due = mask & (1 << copy.lane) != 0 && copy.group + keep < self.committed[copy.lane];
            if due && let Err(fault) = shared.store(copy.address, copy.lane, copy.data) {
                result = Err(fault);
            }
            !due
        });
        result
    }

    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }
}
