//! One warp: 32 lanes that execute each instruction together, split at branches and join again.

use crate::counts::Counts;
use crate::dependency::Dependency;
use crate::global::Global;
use crate::products::Products;
use crate::ptx::Kernel;
use crate::shared::{PendingCopies, Shared};
use crate::writes::Writes;
use crate::{Fault, fault};

/// An index into a warp's register file.
pub type Slot = u16;
/// The slot that holds 0, and stands for an absent operand.
pub const ZERO: Slot = 0;
pub const MAX_OPERANDS: usize = 14;
pub const ALL_LANES: u32 = u32::MAX;
/// Backward branches after which a warp is taken to hang.
const WATCHDOG: u32 = if cfg!(test) { 1 << 16 } else { 1 << 27 };

/// One 32-bit register in every lane. A predicate is 0 or all ones.
pub type Row = [u32; 32];

#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Register(pub Row);

/// Executes an instruction for the lanes in the mask, which is never empty.
///
/// # Safety
/// It may be compiled for CPU features that `handler!` detected when it chose it.
pub type Handler = unsafe fn(&mut Machine, &Instruction, u32) -> Result<(), Fault>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// Needs all 32 lanes.
    Collective,
    /// Eight columns of a `wgmma`, which is collective too.
    Product,
    Branch,
    Barrier,
    Exit,
    Trap,
}

pub struct Instruction {
    pub run: Handler,
    pub flow: Flow,
    pub guard: Slot,
    pub negated: bool,
    /// Whether it is an `ld.global.nc`.
    pub is_read_only: bool,
    /// How many of the slots are written. They come first.
    pub targets: u8,
    pub slots: [Slot; MAX_OPERANDS],
    /// An address offset, a branch target or a group count.
    pub immediate: i32,
}

/// What the running warp can reach.
pub struct Machine<'a> {
    pub registers: Vec<Register>,
    pub copies: PendingCopies,
    pub products: Products,
    /// Only in a dependent launch.
    pub dependency: Option<Dependency<'a>>,
    pub shared: Shared,
    pub global: &'a Global,
    pub writes: Writes,
    pub parameters: &'a [u8],
    pub counts: Option<&'a mut Counts>,
}

impl Machine<'_> {
    #[inline(always)]
    pub fn get(&self, slot: Slot) -> &Row {
        &self.registers[usize::from(slot)].0
    }

    #[inline(always)]
    pub fn set(&mut self, slot: Slot, mask: u32, values: &Row) {
        let row = &mut self.registers[usize::from(slot)].0;
        if mask == ALL_LANES {
            *row = *values;
        } else {
            for lane in 0..32 {
                let keep = if mask & (1 << lane) == 0 { u32::MAX } else { 0 };
                row[lane] = (row[lane] & keep) | (values[lane] & !keep);
            }
        }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn ballot(&self, slot: Slot) -> u32 {
        let row = self.get(slot);
        (0..32).fold(0, |bits, lane| bits | (row[lane] & (1 << lane)))
    }
}

/// Like `std::array::from_fn`, but always inlined, so that it is compiled for its caller's CPU features.
#[inline(always)]
pub fn each_lane<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> [T; 32] {
    let mut row = [T::default(); 32];
    for (lane, item) in row.iter_mut().enumerate() {
        *item = value(lane);
    }
    row
}

#[inline(always)]
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Group {
    at: usize,
    mask: u32,
    /// Stopped at an instruction that needs the other lanes.
    waiting: bool,
}

/// Runs the warp from `*at`, with all its lanes, to just after the next barrier (true) or to its end (false).
/// After a fault `*at` is the faulty instruction.
///
/// Of a split warp, the group that is earliest in the code runs first, which makes groups meet where branches join.
pub fn run(machine: &mut Machine, kernel: &Kernel, at: &mut usize) -> Result<bool, Fault> {
    let mut others: Vec<Group> = Vec::new();
    let mut active = ALL_LANES;
    let mut meeting = usize::MAX;
    let mut turns = 0;
    loop {
        let instruction = &kernel.code[*at];
        let is_product = instruction.flow == Flow::Product;
        if let Some(counts) = &mut machine.counts
            && (!is_product || instruction.immediate == 0)
        {
            counts.instructions += 1;
            counts.busy_lanes += u64::from(active.count_ones());
        }
        if !is_product {
            machine.products.observe(instruction)?;
        }
        let mut mask = active;
        if instruction.guard != ZERO {
            mask &= machine.ballot(instruction.guard) ^ if instruction.negated { ALL_LANES } else { 0 };
        }
        match instruction.flow {
            Flow::Collective | Flow::Product | Flow::Barrier if active != ALL_LANES => {
                others.push(Group { at: *at, mask: active, waiting: true });
            }
            Flow::Collective | Flow::Product | Flow::Barrier if mask != 0 && mask != ALL_LANES => {
                fault!("only lanes {mask:#010x} execute an instruction that needs the whole warp")
            }
            Flow::Barrier if mask != 0 => {
                *at += 1;
                return Ok(true);
            }
            Flow::Branch if mask != 0 => {
                let target = instruction.immediate as usize;
                turns += u32::from(target <= *at);
                if turns > WATCHDOG {
                    fault!("the warp has looped {WATCHDOG} times and seems to hang");
                }
                if mask == ALL_LANES {
                    *at = target;
                    continue;
                }
                others.push(Group { at: target, mask, waiting: false });
                others.push(Group { at: *at + 1, mask: active & !mask, waiting: false });
            }
            Flow::Exit if mask != 0 => others.push(Group { at: *at + 1, mask: active & !mask, waiting: false }),
            Flow::Trap if mask != 0 => fault!("trap"),
            _ => {
                if mask != 0 {
                    // SAFETY: handlers are chosen on this machine, after detecting the features they need.
                    unsafe { (instruction.run)(machine, instruction, mask)? };
                }
                *at += 1;
                if *at != meeting {
                    continue;
                }
                others.push(Group { at: *at, mask: active, waiting: false });
            }
        }
        others.retain(|group| group.mask != 0);
        let Some(next) = others.iter().filter(|group| !group.waiting).map(|group| group.at).min() else {
            let Some(stuck) = others.first() else { return Ok(false) };
            *at = stuck.at;
            fault!("lanes {:#010x} wait for lanes that have exited or wait elsewhere", stuck.mask)
        };
        *at = next;
        active = others.iter().filter(|group| group.at == next).fold(0, |mask, group| mask | group.mask);
        others.retain(|group| group.at != next);
        meeting = others.iter().map(|group| group.at).filter(|&at| at > next).min().unwrap_or(usize::MAX);
    }
}
