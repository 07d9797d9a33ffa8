//! The LoRA adapters that a model was loaded with, and the scales at which a request takes them.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use xxhash_rust::xxh3::xxh3_64;

use crate::cache::Namespace;
use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::storage::identity::fingerprint;

/// Each costs every step its products, whatever its scale.
pub const MAX_ADAPTERS: usize = 64;
/// Beyond it, an adapter's activations would overflow f16.
const MAX_SCALE: f32 = 100.0;

/// A scale for each adapter.
#[derive(Debug, Clone, Default)]
pub struct AdapterScales {
    pub scales: Arc<[f32]>,
    pub namespace: Namespace,
}

/// One for all the replicas of a model.
#[derive(Default)]
pub struct AdapterSet {
    pub paths: Vec<PathBuf>,
    fingerprints: Vec<u128>,
    /// For requests that name none.
    defaults: Mutex<AdapterScales>,
}

impl AdapterSet {
    /// Each file with its path and its first scale.
    pub fn new<'a>(files: impl Iterator<Item = (&'a Gguf, &'a (PathBuf, f32))>) -> Result<Self> {
        let mut set = Self::default();
        let mut scales = Vec::new();
        for (id, (file, (path, scale))) in files.enumerate() {
            set.paths.push(path.clone());
            set.fingerprints.push(fingerprint(file, "adapter"));
            scales.push((id, *scale));
        }
        set.set_defaults(&scales)?;
        Ok(set)
    }

    pub fn defaults(&self) -> AdapterScales {
        self.defaults.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Adapters that are not named get 0. Running requests keep their scales.
    pub fn set_defaults(&self, named: &[(usize, f32)]) -> Result<()> {
        *self.defaults.lock().unwrap_or_else(PoisonError::into_inner) = self.only(named)?;
        Ok(())
    }

    /// What a request gets that names these ids and scales. If it names none, the defaults.
    pub fn choose(&self, named: &[(usize, f32)]) -> Result<AdapterScales> {
        if named.is_empty() { Ok(self.defaults()) } else { self.only(named) }
    }

    pub fn off(&self) -> AdapterScales {
        AdapterScales { scales: vec![0.0; self.paths.len()].into(), namespace: Namespace::BASE }
    }

    fn only(&self, named: &[(usize, f32)]) -> Result<AdapterScales> {
        let count = self.paths.len();
        let mut scales = vec![0.0; count];
        for &(id, scale) in named {
            ensure!(scale.abs() <= MAX_SCALE, "lora: a scale must be from -{MAX_SCALE} to {MAX_SCALE}");
            *scales.get_mut(id).context(|| format!("lora: there is no adapter {id}: --lora has loaded {count}"))? =
                scale;
        }
        Ok(AdapterScales { namespace: self.namespace(&scales), scales: scales.into() })
    }

    /// It does not depend on the adapters' order, nor on those that are off. Stored files depend on how it is made.
    fn namespace(&self, scales: &[f32]) -> Namespace {
        let term =
            |(fingerprint, scale): (&u128, &f32)| [&fingerprint.to_le_bytes()[..], &scale.to_le_bytes()].concat();
        let mut terms: Vec<_> =
            self.fingerprints.iter().zip(scales).filter(|(_, scale)| **scale != 0.0).map(term).collect();
        terms.sort();
        if terms.is_empty() { Namespace::BASE } else { Namespace(xxh3_64(&terms.concat()).max(1)) }
    }
}
