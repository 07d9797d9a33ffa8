//! segno runs GGUF language models on its own CUDA, WGSL and CPU kernels.

mod backend;
mod cache;
mod check;
mod cli;
mod engine;
mod error;
mod gguf;
mod hub;
mod models;
mod program;
mod quant;
mod sample;
mod sched;
mod server;
mod synth;
#[cfg(test)]
mod testing;
mod text;

#[doc(hidden)]
pub use cli::main;
pub use error::{Error, ErrorKind, Result};

/// An index into the model's vocabulary.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Token(pub u32);
