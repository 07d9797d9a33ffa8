//! segno runs GGUF language models on its own CUDA, WGSL and CPU kernels.

mod error;
mod gguf;
mod quant;
#[cfg(test)]
mod testing;

pub use error::{Error, ErrorKind, Result};

/// An index into the model's vocabulary.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Token(pub u32);
