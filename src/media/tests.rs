use std::io::Cursor;

use image::{DynamicImage, GrayAlphaImage, GrayImage, ImageFormat, Rgb, RgbImage};

use super::*;

fn encode(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

/// Red on the left and blue on the right.
fn halves() -> RgbImage {
    RgbImage::from_fn(32, 32, |x, _| Rgb(if x < 16 { [255, 0, 0] } else { [0, 0, 255] }))
}

/// One pixel of index 1, which is a grey of 90, in a stored deflate block.
fn palette_png() -> Vec<u8> {
    let chunks: [&[u8]; 4] = [
        b"IHDR\0\0\0\x01\0\0\0\x01\x08\x03\0\0\0",
        b"PLTE\xFF\0\0ZZZ",
        b"IDAT\x78\x01\x01\x02\0\xFD\xFF\0\x01\0\x03\0\x02",
        b"IEND",
    ];
    let framed =
        |chunk: &[u8]| [&(chunk.len() as u32 - 4).to_be_bytes(), chunk, &crc32fast::hash(chunk).to_be_bytes()].concat();
    [b"\x89PNG\r\n\x1A\n".to_vec(), chunks.map(framed).concat()].concat()
}

/// The checksums are of what `Gemma3ImageProcessorPil` gives in transformers 5.27.1 with Pillow 13.0.
#[test]
fn resizing_gives_the_same_bytes_as_transformers() {
    for (width, height, size, expected) in [
        (1, 1, 336, 0xCDC7E1E4),
        (37, 53, 336, 0xB444E6C3),
        (641, 479, 336, 0xDE82D0A8),
        (336, 335, 336, 0xB156E87B),
        (1999, 333, 896, 0x798679A8),
        (3, 1001, 336, 0xE7EE803B),
    ] {
        let pixel = |x: u32, y: u32| Rgb([0, 1, 2].map(|colour| (x * x * 7 + y * 13 + x * y + colour * 85) as u8));
        let file = encode(RgbImage::from_fn(width, height, pixel), ImageFormat::Png);
        assert_eq!(crc32fast::hash(&decode(&file, size).unwrap()), expected, "{width}x{height}");
    }
}

#[test]
fn every_format_and_colour_type_gives_rgb() {
    // A GIF has a palette.
    for format in [ImageFormat::Png, ImageFormat::WebP, ImageFormat::Gif] {
        let with_alpha = DynamicImage::from(halves()).into_rgba8();
        assert_eq!(decode(&encode(with_alpha, format), 32).unwrap(), halves().into_raw(), "{format:?}");
    }
    for grey in [
        encode(GrayImage::from_pixel(5, 3, [90].into()), ImageFormat::Png),
        encode(GrayImage::from_pixel(5, 3, [90].into()), ImageFormat::Jpeg),
        palette_png(),
        encode(GrayAlphaImage::from_pixel(5, 3, [90, 255].into()), ImageFormat::Png),
        encode(DynamicImage::from(GrayImage::from_pixel(5, 3, [90].into())).into_rgb16(), ImageFormat::Png),
    ] {
        assert_eq!(decode(&grey, 2).unwrap(), [90; 12]);
    }
}

/// The values are those of Pillow's `alpha_composite` over white.
#[test]
fn transparent_pixels_are_laid_on_white() {
    for (alpha, expected) in [(0, [255, 255, 255]), (128, [132, 172, 227]), (255, [10, 90, 200])] {
        let image = image::RgbaImage::from_pixel(2, 2, [10, 90, 200, alpha].into());
        assert_eq!(decode(&encode(image, ImageFormat::Png), 1).unwrap(), expected);
    }
}

#[test]
fn jpeg_is_turned_as_its_exif_says() {
    let plain = encode(halves(), ImageFormat::Jpeg);
    // An APP1 segment with one TIFF entry: orientation (0x112) 6, which is a quarter turn clockwise.
    let exif = b"\xFF\xE1\0\x22Exif\0\0MM\0\x2A\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let is_red = |file: &[u8]| decode(file, 2).unwrap().chunks(3).map(|rgb| rgb[0] > rgb[2]).collect::<Vec<_>>();
    assert_eq!(is_red(&plain), [true, false, true, false]);
    assert_eq!(is_red(&[&plain[..2], exif, &plain[2..]].concat()), [true, true, false, false]);
}

#[test]
fn huge_or_broken_image_is_refused() {
    let whole = encode(halves(), ImageFormat::Png);
    let mut huge = whole.clone();
    huge[16..24].copy_from_slice(&[8001_u32.to_be_bytes(), 8000_u32.to_be_bytes()].concat());
    let checksum = crc32fast::hash(&huge[12..29]);
    huge[29..33].copy_from_slice(&checksum.to_be_bytes());
    assert!(decode(&huge, 8).unwrap_err().to_string().contains("8001x8000 pixels: the limit is 64000000"));
    for broken in [&whole[..whole.len() / 2], b"", b"<svg/>"] {
        assert!(decode(broken, 8).unwrap_err().to_string().contains("not a whole PNG"));
    }
}
