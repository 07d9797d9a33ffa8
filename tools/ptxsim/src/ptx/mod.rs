//! From PTX text to kernels that are ready to run.

mod builder;
mod compact;
mod syntax;

pub use builder::{Builder, Width, literal};
pub use syntax::{Operand, parse};

use crate::warp::{Instruction, Slot};

/// A value that a launch puts in a register slot before any instruction runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Literal(u32),
    Thread(usize),
    Lane,
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    DynamicShared,
}

pub struct Kernel {
    pub name: String,
    pub parameter_bytes: usize,
    pub max_threads: u32,
    /// Bytes of statically sized shared memory, which is also where the dynamic part starts.
    pub static_shared: usize,
    pub slots: usize,
    /// Whether it uses `wgmma`.
    pub has_products: bool,
    pub presets: Vec<(Slot, Preset)>,
    pub code: Vec<Instruction>,
    /// The line of the module that each instruction comes from.
    pub lines: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Sm80,
    Sm90,
    /// With instructions that no later card has.
    Sm90a,
}

impl Target {
    pub fn runs_on(self, capability: [i32; 2]) -> bool {
        match self {
            Self::Sm80 => capability >= [8, 0],
            Self::Sm90 => capability >= [9, 0],
            Self::Sm90a => capability == [9, 0],
        }
    }
}

pub struct Module {
    pub target: Target,
    /// The PTX ISA version, as 84 for 8.4.
    pub version: i32,
    pub kernels: Vec<Kernel>,
}
