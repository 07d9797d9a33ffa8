//! segno runs GGUF language models on its own CUDA, WGSL and CPU kernels.

mod backend;
mod bench;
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
mod vision;

#[doc(hidden)]
pub use cli::main;
pub use error::{Error, ErrorKind, Result};

/// An index into the model's vocabulary.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Token(pub u32);

impl Token {
    const MEDIA: u32 = 1 << 31;

    /// One cell of an image, named by a word of the image's hash. It is never `u32::MAX`, which files use as a mark.
    pub(crate) fn media(hash: u32) -> Self {
        Self((hash | Self::MEDIA).min(u32::MAX - 1))
    }

    pub(crate) fn is_media(self) -> bool {
        self.0 >= Self::MEDIA
    }
}
