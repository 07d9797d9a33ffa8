//! Images in prompts. An image stands in a prompt as a run of media tokens made from a hash of its pixels, so the
//! cache treats it like text, and it is encoded only when a step has to compute it.

use std::collections::VecDeque;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::Token;
use crate::backend::Device;
use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::models::{MEDIA, Model, Projector};
use crate::placement::Stateless;
use crate::program::{InputRows, RowBlock, Step};
use crate::storage::identity;
use crate::text::Tokenizer;

/// The embeddings of this many images stay on the device, for when the text before an image changes.
const REMEMBERED: usize = 16;

#[derive(Clone)]
pub struct Image {
    pixels: Arc<[u8]>,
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

/// The part that works on any thread.
pub struct ImageReader {
    size: usize,
    pub tokens: usize,
    delimiters: [Token; 2],
    /// Another projector makes other cells of the same pixels.
    fingerprint: u128,
}

impl ImageReader {
    pub fn read(&self, bytes: &[u8]) -> Result<Image> {
        let pixels = crate::media::decode(bytes, self.size)?;
        let digest = Sha256::new().chain_update(self.fingerprint.to_le_bytes()).chain_update(&pixels).finalize();
        let words = digest.as_chunks().0.iter().map(|&word| Token::media(u32::from_le_bytes(word)));
        let [start, end] = self.delimiters;
        let tokens = [start].into_iter().chain(words.cycle().take(self.tokens)).chain([end]).collect();
        Ok(Image { pixels: pixels.into(), tokens })
    }
}

pub struct Encoder {
    projector: Projector,
    encoder: Stateless,
    projection: Stateless,
    recent: VecDeque<(Vec<Token>, Arc<dyn RowBlock>)>,
    /// How many images have been encoded.
    pub encoded: u64,
}

impl Encoder {
    pub fn load(file: &Gguf, model: &Model, tokenizer: &Tokenizer, device: &dyn Device) -> Result<(Self, ImageReader)> {
        let projector = Projector::new(file)?;
        let own = projector.projection.output_width();
        let wanted = model.width;
        ensure!(own == wanted, "it makes embeddings of width {own}, and the model takes {wanted}: use the model's own");
        let [start, end] = Projector::DELIMITERS.map(|text| {
            tokenizer.special(text).context(|| format!("the model has no {text} token: use its own projector"))
        });
        let size = projector.image_size;
        let tokens = projector.tokens();
        let reader =
            ImageReader { size, tokens, delimiters: [start?, end?], fingerprint: identity::fingerprint(file, "clip") };
        Ok((Self::new(projector, device)?, reader))
    }

    fn new(projector: Projector, device: &dyn Device) -> Result<Self> {
        let encoder = Stateless::load(device, &projector.encoder, projector.patches())?;
        let projection = Stateless::load(device, &projector.projection, projector.tokens())?;
        Ok(Self { projector, encoder, projection, recent: VecDeque::new(), encoded: 0 })
    }

    fn embeddings(&mut self, image: &Image) -> Result<Arc<dyn RowBlock>> {
        let known = self.recent.iter().position(|(media, _)| media == image.media());
        let entry = match known.and_then(|index| self.recent.remove(index)) {
            Some(entry) => entry,
            None => {
                let features = self.encoder.run(self.projector.cut(&image.pixels))?;
                self.encoded += 1;
                (image.media().to_vec(), self.projection.run(self.projector.pool(&features.to_host()?))?)
            }
        };
        self.recent.truncate(REMEMBERED - 1);
        self.recent.push_front(entry);
        Ok(self.recent[0].1.clone())
    }

    /// Gives a step the rows of its media tokens. `image` finds the one with these media tokens.
    pub fn fill<'a>(&mut self, step: &mut Step, image: impl Fn(&[Token]) -> Option<&'a Image>) -> Result<()> {
        for span in step.spans.iter().filter(|span| span.bidirectional) {
            let image = image(&step.tokens[span.rows.clone()]).expect("a request brings the images of its prompt");
            step.inputs.push(InputRows { name: MEDIA, first_row: span.rows.start, rows: self.embeddings(image)? });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::select::DeviceId;
    use crate::testing::fixture;

    /// The real encoder's heads of 72 must be padded, and the test file's need not be, so here they are made to.
    #[test]
    fn padded_heads_give_the_embeddings_of_transformers() {
        let record: serde_json::Value =
            serde_json::from_slice(&std::fs::read(fixture("gemma3-vision.json")).unwrap()).unwrap();
        let expected: Vec<Vec<f32>> =
            serde_json::from_value(record["image_embeddings"]["image-b.png"].clone()).unwrap();
        let file = Gguf::open(&fixture("gemma3-mmproj.gguf")).unwrap();
        let device = DeviceId::Cpu.open(Some(1)).unwrap();
        let projector = Projector::with_heads_padded_to(&file, 80).unwrap();
        let is_padded =
            |op: &crate::program::Op| matches!(&op.kind, crate::program::OpKind::SelfAttend(op) if op.head_dim == 80);
        assert!(projector.encoder.ops.iter().any(is_padded));
        let pixels =
            crate::media::decode(&std::fs::read(fixture("image-b.png")).unwrap(), projector.image_size).unwrap();
        let image = Image { pixels: pixels.into(), tokens: [Token(0); 3].into() };
        let mut encoder = Encoder::new(projector, &*device).unwrap();
        let embeddings = encoder.embeddings(&image).unwrap().to_host().unwrap().into_owned();
        let errors = embeddings.iter().zip(expected.concat()).map(|(found, expected)| (found - expected).abs());
        let errors: Vec<_> = errors.collect();
        assert!(
            errors.len() == 36 * 128 && errors.iter().all(|&error| error < 0.01),
            "{:?}",
            errors.iter().copied().reduce(f32::max)
        );
    }
}
