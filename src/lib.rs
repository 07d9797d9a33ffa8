//! segno runs GGUF language models on its own CUDA, WGSL and CPU kernels.
//!
//! Most users run the `segno` program. To generate text inside another program, load a [`Model`] and read its
//! [`Reply`], as examples/stream.rs does.

mod backend;
mod bench;
mod cache;
mod check;
mod cli;
mod engine;
mod error;
mod fleet;
mod folders;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod gguf;
mod hub;
mod library;
mod media;
mod models;
mod placement;
mod program;
mod quant;
mod sample;
mod sched;
mod server;
mod storage;
mod synth;
#[cfg(test)]
mod testing;
mod text;

#[doc(hidden)]
pub use cli::main;
pub use error::{Error, ErrorKind, Result};
pub use library::{Model, Options, Piece, Reply, Sampling};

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
