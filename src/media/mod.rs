//! Images: decoding and resizing them, their place in a prompt, and running an encoder on them.

mod decode;
mod encoder;
mod image;
mod resize;
#[cfg(test)]
mod tests;

pub use self::image::{Image, ImageReader, PromptImages};
pub use decode::pixels;
pub use encoder::Encoder;
