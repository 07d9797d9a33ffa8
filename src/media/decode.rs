//! Images: from a file's bytes to RGB pixels.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};

use crate::error::{Context, Result, ensure};

/// The most pixels in an image. It is checked before anything is decoded.
pub const MAX_PIXELS: u64 = 64_000_000;

const FAILURE: &str = "the image is not a whole PNG, JPEG, WebP or GIF";

/// Reads the header alone, and gives the number of pixels too.
fn open(bytes: &[u8]) -> Result<(impl ImageDecoder, u64)> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().context(|| FAILURE)?;
    let decoder = reader.into_decoder().context(|| FAILURE)?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    ensure!(
        (1..=MAX_PIXELS).contains(&pixels),
        "the image has {width}x{height} pixels: the limit is {MAX_PIXELS} in all"
    );
    Ok((decoder, pixels))
}

/// Turning an image copies it, so it is made small first.
fn in_8_bits(image: DynamicImage) -> DynamicImage {
    match image.color() {
        color if color.bytes_per_pixel() == color.channel_count() => image,
        color if color.has_alpha() => image.into_rgba8().into(),
        _ => image.into_rgb8().into(),
    }
}

pub fn pixels(bytes: &[u8]) -> Result<u64> {
    Ok(open(bytes)?.1)
}

/// Decodes a PNG, JPEG, WebP or GIF, and turns it upright. What is transparent is laid on white, and of an animation the
/// first frame counts.
pub fn decode(bytes: &[u8]) -> Result<RgbImage> {
    let (mut decoder, _) = open(bytes)?;
    let orientation = decoder.orientation();
    let mut image = in_8_bits(DynamicImage::from_decoder(decoder).context(|| FAILURE)?);
    // Damaged EXIF data is no reason to refuse a picture.
    if let Ok(orientation) = orientation {
        image.apply_orientation(orientation);
    }
    Ok(on_white(image))
}

/// The colours under transparent pixels are ones that nobody has seen.
fn on_white(mut image: DynamicImage) -> RgbImage {
    if image.color().has_alpha() {
        let mut pixels = image.into_rgba8();
        for pixel in pixels.pixels_mut() {
            let alpha = u16::from(pixel[3]);
            for channel in &mut pixel.0[..3] {
                *channel = 255 - ((u16::from(255 - *channel) * alpha + 127) / 255) as u8;
            }
        }
        image = pixels.into();
    }
    image.into_rgb8()
}
