//! What stored state must agree with before it is used: the model, its settings and the cache's types.

use xxhash_rust::xxh3::Xxh3;

use crate::gguf::Gguf;
use crate::models::Model;
use crate::program::{CacheSpec, CacheType};

/// A tensor up to this size is hashed whole.
const WHOLE_BYTES: usize = 4 << 20;
/// Of a larger one, this many evenly spaced runs. Training changes all of a tensor, and start-up stays short.
const SAMPLES: usize = 32;
const SAMPLE_BYTES: usize = 4096;

#[derive(Debug, Clone)]
pub struct Identity {
    /// A hash of the weights and of the architecture's metadata, overrides included. Stored files depend on how it
    /// is made, so that cannot change within a format version.
    pub fingerprint: u128,
    pub types: CacheType,
    pub spec: CacheSpec,
}

impl Identity {
    pub fn new(gguf: &Gguf, model: &Model, types: CacheType) -> Self {
        Self { fingerprint: fingerprint(gguf, &model.architecture), types, spec: model.program.cache.clone() }
    }

    pub fn page_bytes(&self, group: usize) -> usize {
        self.spec.page_bytes(group, self.types)
    }

    /// `K-V`, as `-ctk` and `-ctv` spell them.
    pub fn type_names(&self) -> String {
        format!("{}-{}", self.types.k, self.types.v).to_lowercase()
    }
}

pub fn fingerprint(gguf: &Gguf, architecture: &str) -> u128 {
    let mut hash = Xxh3::new();
    let prefix = format!("{architecture}.");
    let mut settings: Vec<_> = gguf.metadata().filter(|(key, _)| key.starts_with(&prefix)).collect();
    settings.sort_by_key(|(key, _)| *key);
    for (key, _) in settings {
        hash.update(key.as_bytes());
        if let Ok(numbers) = gguf.req::<Vec<f32>>(key) {
            for number in numbers.iter() {
                hash.update(&number.to_le_bytes());
            }
        } else if let Ok(flags) = gguf.req::<Vec<bool>>(key) {
            for &flag in flags.iter() {
                hash.update(&[flag.into()]);
            }
        } else if let Ok(texts) = gguf.req::<Vec<String>>(key) {
            for text in texts.iter() {
                hash.update(text.as_bytes());
            }
        }
    }
    let mut tensors: Vec<_> = gguf.tensors().iter().collect();
    tensors.sort_by_key(|tensor| &tensor.name);
    for tensor in tensors {
        let data = &tensor.data;
        hash.update(tensor.name.as_bytes());
        hash.update(&(data.len() as u64).to_le_bytes());
        if data.len() <= WHOLE_BYTES {
            hash.update(data);
        } else {
            for run in data.chunks_exact(data.len() / SAMPLES) {
                hash.update(&run[..SAMPLE_BYTES]);
            }
        }
        data.release();
    }
    hash.digest128()
}
