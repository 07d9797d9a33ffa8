//! What one launch does to memory, counted as a GPU's profiler counts it.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use crate::global::start_of;
use crate::warp::{Row, lanes};

const SECTOR: u64 = 32;

/// Reads or writes of one allocation.
#[derive(Default)]
pub struct Traffic {
    /// Bytes that lanes ask for. Lanes of one request that share an address count once.
    pub bytes: u64,
    /// The part of `bytes` that moves in 16-byte accesses.
    pub wide_bytes: u64,
    /// Sectors, summed over requests.
    pub sectors: u64,
    /// A bit for each sector that any request touches.
    touched: Vec<u64>,
}

impl Traffic {
    pub fn distinct_sectors(&self) -> u64 {
        self.touched.iter().map(|bits| u64::from(bits.count_ones())).sum()
    }
}

#[derive(Default)]
pub struct Counts {
    /// By the allocation's address, and whether it is written.
    pub traffic: BTreeMap<(u64, bool), Traffic>,
    /// PTX instructions, each counted once for a warp.
    pub instructions: u64,
    /// The lanes that reach them, whatever their guards say.
    pub busy_lanes: u64,
    pub shared_requests: u64,
    /// Passes through the banks beyond the least that accesses of that width need.
    pub bank_conflicts: u64,
    /// Products of 16 rows and 8 columns, of which a warp's `wgmma` has several.
    pub mma: u64,
    /// Addresses that lanes ask to be brought to the L2 cache. They are not traffic.
    pub prefetches: u64,
}

impl Counts {
    pub fn global(&mut self, addresses: &[u64; 32], mask: u32, bytes: usize, write: bool) {
        let mut sorted: Vec<u64> = lanes(mask).map(|lane| addresses[lane]).collect();
        sorted.sort_unstable();
        sorted.dedup();
        for accesses in sorted.chunk_by(|a, b| start_of(*a) == start_of(*b)) {
            let start = start_of(accesses[0]);
            let traffic = self.traffic.entry((start, write)).or_default();
            let moved = (accesses.len() * bytes) as u64;
            traffic.bytes += moved;
            traffic.wide_bytes += if bytes == 16 { moved } else { 0 };
            for in_sector in accesses.chunk_by(|a, b| a / SECTOR == b / SECTOR) {
                let sector = ((in_sector[0] - start) / SECTOR) as usize;
                traffic.sectors += 1;
                traffic.touched.resize(traffic.touched.len().max(sector / 64 + 1), 0);
                traffic.touched[sector / 64] |= 1 << (sector % 64);
            }
        }
    }

    /// The 32 banks serve 128 bytes a pass: a whole warp of words, a half of 8-byte accesses, or a quarter of 16.
    pub fn shared(&mut self, addresses: &Row, mask: u32, bytes: usize) {
        self.shared_requests += 1;
        let width = bytes.max(4) as u32;
        let lanes_per_pass = 128 / width;
        for first in (0..32).step_by(lanes_per_pass as usize) {
            let part = mask & ((u32::MAX >> (32 - lanes_per_pass)) << first);
            let mut units: Vec<u32> = lanes(part).map(|lane| addresses[lane] / width).collect();
            units.sort_unstable();
            units.dedup();
            let mut load = [0_u64; 32];
            for unit in units.iter() {
                load[(unit % lanes_per_pass) as usize] += 1;
            }
            self.bank_conflicts += load.into_iter().max().unwrap_or(0).saturating_sub(1);
        }
    }
}

/// The members of a JSON object.
impl Display for Counts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { instructions, busy_lanes, shared_requests, bank_conflicts, mma, prefetches, traffic } = self;
        write!(out, r#""instructions":{instructions},"busy_lanes":{busy_lanes},"prefetches":{prefetches},"#)?;
        write!(
            out,
            r#""shared_requests":{shared_requests},"bank_conflicts":{bank_conflicts},"mma":{mma},"traffic":["#
        )?;
        for (index, ((allocation, write), traffic)) in traffic.iter().enumerate() {
            let Traffic { bytes, wide_bytes, sectors, .. } = traffic;
            write!(out, r#"{}{{"allocation":{allocation},"write":{write},"#, if index == 0 { "" } else { "," })?;
            write!(out, r#""bytes":{bytes},"wide_bytes":{wide_bytes},"sectors":{sectors},"#)?;
            write!(out, r#""distinct_sectors":{}}}"#, traffic.distinct_sectors())?;
        }
        write!(out, "]")
    }
}
