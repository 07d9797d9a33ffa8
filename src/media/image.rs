//! Images in prompts. An image stands in a prompt as a run of media tokens made from a hash of its pixels, so the
//! cache treats it like text, and it is encoded only when a step has to compute it.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::decode::decode;
use super::resize::{Filter, resize};
use crate::Token;
use crate::error::Result;
use crate::models::{Geometry, Sizing};
use crate::program::{AXES, Position};

#[derive(Clone)]
pub struct Image {
    pub(super) pixels: Arc<[u8]>,
    /// Its tokens across and down.
    pub(super) grid: [usize; 2],
    /// Whether its cells' positions are their rows and columns, and do not count on as text's do.
    is_on_grid: bool,
    tokens: Arc<[Token]>,
}

impl Image {
    /// What stands for the image in a prompt: its media tokens between their delimiters.
    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// What it takes in memory.
    pub fn bytes(&self) -> usize {
        self.pixels.len()
    }

    pub fn media(&self) -> &[Token] {
        &self.tokens[1..self.tokens.len() - 1]
    }
}

/// The part of an encoder that works on any thread.
pub struct ImageReader {
    pub(super) geometry: Geometry,
    pub(super) delimiters: [Token; 2],
    pub(super) is_on_grid: bool,
    /// Another projector makes other cells of the same pixels.
    pub(super) fingerprint: u128,
}

impl ImageReader {
    pub fn most_tokens(&self) -> usize {
        self.geometry.most_tokens()
    }

    pub fn read(&self, bytes: &[u8]) -> Result<Image> {
        let decoded = decode(bytes)?;
        let size = [decoded.width(), decoded.height()].map(|length| length as usize);
        let grid = self.geometry.grid(size)?;
        let mut hash = Sha256::new().chain_update(self.fingerprint.to_le_bytes());
        let mut filter = Filter::Bilinear;
        if !matches!(self.geometry.sizing, Sizing::Square(_)) {
            filter = Filter::Bicubic;
            // The same bytes may be an image of another shape.
            hash.update((grid[0] as u64).to_le_bytes());
        }
        let pixels = resize(filter, &decoded, size, grid.map(|tokens| tokens * self.geometry.side()));
        let digest = hash.chain_update(&pixels).finalize();
        let words = digest.as_chunks().0.iter().map(|&word| Token::media(u32::from_le_bytes(word)));
        let [start, end] = self.delimiters;
        let tokens = [start].into_iter().chain(words.cycle().take(grid[0] * grid[1])).chain([end]).collect();
        Ok(Image { pixels: pixels.into(), grid, is_on_grid: self.is_on_grid, tokens })
    }
}

/// A prompt's images in order, each with its cells.
pub struct PromptImages(Vec<(Range<usize>, Image)>);

impl PromptImages {
    /// A run of media tokens that none of `images` has is left out.
    pub fn new(prompt: &[Token], images: &[Image]) -> Self {
        let mut placed = Vec::new();
        let mut start = 0;
        for run in prompt.chunk_by(|a, b| a.is_media() && b.is_media()).take_while(|_| !images.is_empty()) {
            if let Some(image) = images.iter().find(|image| run[0].is_media() && image.media() == run) {
                placed.push((start..start + run.len(), image.clone()));
            }
            start += run.len();
        }
        Self(placed)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The image that has this cell.
    pub fn at(&self, cell: usize) -> Option<&(Range<usize>, Image)> {
        self.0.iter().find(|(cells, _)| cells.contains(&cell))
    }

    /// An image on a grid starts on every axis where text would, and takes as many positions as its longer side.
    pub fn position(&self, cell: usize) -> Position {
        let mut saved = 0;
        for (cells, image) in self.0.iter().filter(|(cells, image)| image.is_on_grid && cells.start <= cell) {
            let [across, down] = image.grid;
            if cells.contains(&cell) {
                let inside = cell - cells.start;
                return [0, inside / across, inside % across].map(|offset| (cells.start - saved + offset) as u32);
            }
            saved += cells.len() - across.max(down);
        }
        [(cell - saved) as u32; AXES]
    }
}
