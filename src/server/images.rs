//! The images of one request, as each dialect sends them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use super::Service;
use super::http::json::Field;
use super::memory::{Pool, RequestMemory, Reservation};
use crate::Token;
use crate::error::{Context, ErrorKind, Result, ensure};
use crate::media::Image;
use crate::text::inserts;

const MAX_IMAGES: usize = 256;
/// In all the images of a request. A few kilobytes of PNG can take a second to decode.
const MAX_PIXELS: u64 = 512_000_000;
/// The most that a pixel takes while it is decoded: four channels of 16 bits, and then of 8.
const PIXEL_COST: u64 = 12;
const NO_FETCHING: &str =
    "this server fetches no URL, and no file without --media-path: send the image itself, in base64 or as a data URL";

pub struct Images {
    service: Arc<Service>,
    read: RefCell<Vec<Image>>,
    pixels: Cell<u64>,
    /// Those of the images as the encoder takes them.
    bytes: Cell<usize>,
    /// The request's memory, and the part of it that its body takes while images are read.
    work: Arc<Reservation>,
    body_bytes: usize,
    decoding: Arc<Pool>,
    most_pixels: u64,
}

impl Images {
    pub fn new(service: Arc<Service>, work: Arc<Reservation>, memory: &RequestMemory) -> Self {
        Self {
            service,
            read: RefCell::default(),
            pixels: Cell::new(0),
            bytes: Cell::new(0),
            body_bytes: work.bytes() / 4,
            work,
            decoding: memory.decoding.clone(),
            most_pixels: memory.work.largest() as u64 / PIXEL_COST,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// The memory of the whole request.
    pub fn reservation(&self) -> &Arc<Reservation> {
        &self.work
    }

    pub fn are_supported(&self) -> bool {
        self.service.engines.first().takes_images()
    }

    /// Decodes base64, a data URL or a file in the media folder, and returns the image's tokens.
    pub fn add(&self, field: &Field) -> Result<Vec<Token>> {
        let text = field.req::<&str>()?;
        let mut read = self.read.borrow_mut();
        ensure!(read.len() < MAX_IMAGES, "a request holds at most {MAX_IMAGES} images");
        let local = self.service.features.media_folder.as_ref().zip(text.strip_prefix("file://"));
        let file = local.map_or_else(|| bytes(text), |(folder, path)| folder.read(path));
        let image = file.and_then(|file| self.decode(&file));
        let image =
            image.map_err(|error| if error.kind() == ErrorKind::Unavailable { error } else { field.invalid(error) })?;
        let tokens = image.tokens().to_vec();
        read.push(image);
        Ok(tokens)
    }

    fn decode(&self, file: &[u8]) -> Result<Image> {
        // What is wrong with a single image is for its decoder to say.
        let pixels = crate::media::pixels(file).unwrap_or(0);
        self.pixels.update(|earlier| earlier + pixels);
        ensure!(self.pixels.get() <= MAX_PIXELS, "a request's images have at most {MAX_PIXELS} pixels together");
        ensure!(pixels <= self.most_pixels, "this server has memory for images of {} pixels", self.most_pixels);
        let room = self.decoding.reserve();
        pollster::block_on(room.await_room((pixels * PIXEL_COST) as usize));
        let image = self.service.engines.first().read_image(file)?;
        self.bytes.update(|earlier| earlier + image.bytes());
        self.work.try_grow_to(self.body_bytes + self.bytes.get())?;
        Ok(image)
    }

    /// The text that stands for an image part of a message, in any dialect.
    pub fn add_part(&self, part: &Field) -> Result<String> {
        let url = part.get("image_url");
        let source = part.get("source");
        let places = [url.get("url"), url, source.get("data"), source.get("url")];
        self.add_marked(&places.into_iter().find(|place| !place.is_null()).ok_or_else(|| part.invalid(NO_FETCHING))?)
    }

    /// As [`Self::add`], but returns the text that stands for the image.
    pub fn add_marked(&self, field: &Field) -> Result<String> {
        self.add(field)?;
        Ok(inserts::marker(self.read.borrow().len() - 1))
    }

    /// Each image's tokens, in the order of their markers.
    pub fn inserts(&self) -> Vec<Vec<Token>> {
        self.read.borrow().iter().map(|image| image.tokens().to_vec()).collect()
    }

    pub fn take(&self) -> Vec<Image> {
        self.read.take()
    }
}

/// Takes both alphabets, with or without padding and line breaks.
fn bytes(text: &str) -> Result<Vec<u8>> {
    let text = text.trim_start();
    let is_data_url = text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    let encoded =
        if is_data_url { text.split_once(";base64,").context(|| "the data URL is not in base64")?.1 } else { text };
    ensure!(is_data_url || !text.contains("://"), "{NO_FETCHING}");
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    let digits = encoded.trim_end().trim_end_matches('=').bytes().filter(|byte| !byte.is_ascii_whitespace());
    STANDARD_NO_PAD.decode(digits.map(standard).collect::<Vec<_>>()).context(|| "the image is not valid base64")
}
