//! A stand-in `libcuda.so` that executes PTX on the CPU. It is a test tool, useful because it is stricter than a GPU:
//! docs/ptxsim.md lists what it refuses and what it cannot see.
//!
//! `ptx` turns text into instructions, `isa` says what each one does to a warp, `grid` runs warps and blocks, and
//! `driver` is the C interface with its streams and graphs.

mod counts;
mod dependency;
mod driver;
mod global;
mod grid;
mod isa;
mod products;
mod ptx;
mod settings;
mod shared;
#[cfg(test)]
mod tests;
mod warp;
mod writes;

/// Why a module was refused or a kernel was stopped.
type Fault = Box<str>;

/// Returns a [`Fault`].
macro_rules! fault {
    ($($message:tt)+) => { return Err(format!($($message)+).into()) };
}
use fault;
