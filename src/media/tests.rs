use std::io::Cursor;

use image::{DynamicImage, GrayAlphaImage, GrayImage, ImageFormat, Rgb, RgbImage};

use super::resize::{Filter, resize};
use super::{Encoder, ImageReader};
use crate::Token;
use crate::backend::select::DeviceId;
use crate::error::Result;
use crate::gguf::{Gguf, Tensor, Value, Writer};
use crate::models::{Geometry, Projector, Sizing, TokenLimits};
use crate::testing::{fixture, references};

fn decode_with(filter: Filter, file: &[u8], size: [usize; 2]) -> Result<Vec<u8>> {
    let image = super::decode::decode(file)?;
    Ok(resize(filter, &image, [image.width() as usize, image.height() as usize], size))
}

fn decode(file: &[u8], side: usize) -> Result<Vec<u8>> {
    decode_with(Filter::Bilinear, file, [side; 2])
}

fn pattern(width: u32, height: u32) -> Vec<u8> {
    let pixel = |x: u32, y: u32| Rgb([0, 1, 2].map(|colour| (x * x * 7 + y * 13 + x * y + colour * 85) as u8));
    encode(RgbImage::from_fn(width, height, pixel), ImageFormat::Png)
}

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
        (333, 400, 336, 0x3C54F72C),
        (3, 1001, 336, 0xE7EE803B),
    ] {
        assert_eq!(crc32fast::hash(&decode(&pattern(width, height), size).unwrap()), expected, "{width}x{height}");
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

/// The sizes and checksums are of what `Qwen2VLImageProcessorPil` and `Gemma4ImageProcessorPil` resize to.
#[test]
fn images_of_any_shape_are_resized_as_transformers_does_it() {
    let geometry = |merge, sizing| Geometry {
        patch: 16,
        merge,
        sizing,
        window: None,
        longest_side: 1024,
        levels: [(0.0, 1.0); 3],
    };
    let qwen = geometry(2, Sizing::Rounded([8, 280]));
    let gemma = geometry(3, Sizing::Filled([70, 280]));
    for (geometry, [width, height], grid, checksum) in [
        (&qwen, [1, 1], [3, 3], 0xCB57D5CB),
        (&qwen, [37, 53], [3, 4], 0xDC82D0AB),
        (&qwen, [336, 80], [10, 2], 0xB5871C9F),
        (&qwen, [641, 479], [19, 14], 0x64AF169E),
        (&qwen, [1999, 33], [62, 1], 0x84913A7E),
        (&gemma, [1, 1], [16, 16], 0x4E46A83F),
        (&gemma, [37, 53], [13, 20], 0x6F67B1A3),
        (&gemma, [1001, 977], [16, 16], 0x0686E630),
        (&gemma, [2, 701], [1, 280], 0xC1F337A6),
        (&gemma, [1999, 5], [280, 1], 0x0D86AE83),
    ] {
        assert_eq!(geometry.grid([width, height]).unwrap(), grid, "{width}x{height}");
        let size = grid.map(|tokens| tokens * geometry.side());
        let pixels = decode_with(Filter::Bicubic, &pattern(width as u32, height as u32), size).unwrap();
        assert_eq!(crc32fast::hash(&pixels), checksum, "{width}x{height}");
    }
    assert!(qwen.grid([2001, 10]).unwrap_err().to_string().contains("at most 200 times"));

    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let most = rng.usize(1..400);
        let limits = [rng.usize(1..=most), most];
        let size = [(); 2].map(|()| 2_f64.powf(12.0 * rng.f64()) as usize);
        for sizing in [Sizing::Rounded(limits), Sizing::Filled(limits)] {
            let Ok([across, down]) = geometry(3, sizing).grid(size) else { continue };
            assert!((1..=most).contains(&(across * down)) && 3 * across.max(down) <= 1024, "{sizing:?} {size:?}");
        }
    }
}

/// Of image-b.png.
fn embeddings(file: &Gguf) -> Vec<f32> {
    let projector = Projector::new(file, TokenLimits { least: None, most: Some(30) }).unwrap();
    let geometry = projector.geometry.clone();
    let reader = ImageReader { geometry, delimiters: [Token(0); 2], is_on_grid: false, fingerprint: 0 };
    let image = reader.read(&std::fs::read(fixture("image-b.png")).unwrap()).unwrap();
    Encoder::new(projector, &*DeviceId::Cpu.open(Some(1)).unwrap()).unwrap().encode(&image).unwrap()
}

/// A file of this architecture with a projector's sizes and tensors inside, under other names.
fn with_tower(architecture: &str, projector: &Gguf, mut tensors: Vec<Tensor>, renames: &[(&str, &str)]) -> Gguf {
    let mut writer = Writer::new();
    writer.set("general.architecture", architecture);
    writer.set(&format!("{architecture}.context_length"), 8192_u32);
    writer.set(&format!("{architecture}.block_count"), 1_u32);
    writer.set(&format!("{architecture}.vision.deepstack_visual_indexes"), Value::from(vec![1_u32, 0]));
    for (key, value) in
        projector.metadata().filter(|(key, _)| key.starts_with("clip.vision.") && !key.contains("image_m"))
    {
        writer.set(&key.replace("clip", architecture), value.clone());
    }
    for tensor in &mut tensors {
        tensor.name = renames.iter().fold(tensor.name.clone(), |name, (from, to)| name.replace(from, to));
        writer.declare(&tensor.name, tensor.dtype, &tensor.dims).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    writer.save(file.path(), |data| tensors.iter().try_for_each(|tensor| data.write(&tensor.data))).unwrap();
    Gguf::open(file.path()).unwrap()
}

#[test]
fn a_tower_in_ollamas_file_gives_what_its_projector_gives() {
    let siglip = Gguf::open(&fixture("gemma3-mmproj.gguf")).unwrap();
    let renames = [("_embd", "_embedding"), (".ln", ".layer_norm"), ("post_ln", "post_layernorm"), ("mm.", "mm.mm_")];
    let renames =
        [&renames[..], &[("attn_out", "attn_output"), ("ffn_up", "mlp.fc1"), ("ffn_down", "mlp.fc2")]].concat();
    assert!(embeddings(&with_tower("gemma3", &siglip, siglip.tensors().to_vec(), &renames)) == embeddings(&siglip));

    let Some(folder) = references("vision") else { return };
    let qwen = Gguf::open(&folder.join("qwen3vl-mmproj.gguf")).unwrap();
    let mut tensors = qwen.tensors().to_vec();
    let frames: Vec<Tensor> = tensors.extract_if(.., |tensor| tensor.name.starts_with("v.patch_embd.weight")).collect();
    let [first, second] = [0, 1].map(|frame| frames[frame].floats());
    let both: Vec<f32> = first.chunks(256).zip(second.chunks(256)).flat_map(|(a, b)| [a, b].concat()).collect();
    let data = bytemuck::cast_slice(&both).to_vec().into();
    let dims = vec![16, 16, 2, both.len() / 512];
    tensors.push(Tensor { name: "v.patch_embd.weight".into(), dtype: crate::quant::DType::F32, dims, data });
    let renames = [
        ("patch_embd", "patch_embed"),
        ("position_embd", "pos_embed"),
        ("v.post_ln", "v.merger.norm"),
        (".ln", ".norm"),
        (".fc", ".linear_fc"),
        ("ffn_up", "mlp.linear_fc1"),
        ("ffn_down", "mlp.linear_fc2"),
        ("mm.0", "v.merger.linear_fc1"),
        ("mm.2", "v.merger.linear_fc2"),
        ("deepstack.0", "deepstack_merger.1"),
        ("deepstack.1", "deepstack_merger.0"),
    ];
    assert!(embeddings(&with_tower("qwen3vl", &qwen, tensors, &renames)) == embeddings(&qwen));
}

#[test]
fn siglip_gives_the_embeddings_of_transformers() {
    let record: serde_json::Value =
        serde_json::from_slice(&std::fs::read(fixture("gemma3-vision.json")).unwrap()).unwrap();
    let expected: Vec<Vec<f32>> = serde_json::from_value(record["image_embeddings"]["image-b.png"].clone()).unwrap();
    let embeddings = embeddings(&Gguf::open(&fixture("gemma3-mmproj.gguf")).unwrap());
    let errors = embeddings.iter().zip(expected.concat()).map(|(found, expected)| (found - expected).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap();
    assert!(embeddings.len() == 36 * 128 && worst < 0.01, "{worst}");
}
