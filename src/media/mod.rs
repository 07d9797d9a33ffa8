//! Images: decoding and resizing them, and running an encoder on them.

mod decode;
mod encoder;
mod resize;
#[cfg(test)]
mod tests;

pub use decode::{decode, pixels};
pub use encoder::{Encoder, Image, ImageReader};
