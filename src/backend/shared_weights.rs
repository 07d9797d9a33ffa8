//! The weights on a GPU belong to the device. Programs that use the same one share it, and it goes with the last.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::error::Result;
use crate::program::{Weight, WeightId};

/// Some weights in a device's own layout.
pub struct Uploaded<T> {
    pub copy: T,
    /// Their ids stay their own for as long as they are held here.
    _sources: Vec<Weight>,
}

/// Weights that are laid out together, and a number that tells their possible layouts apart.
type Key = (Vec<WeightId>, usize);

pub struct SharedWeights<T>(Mutex<HashMap<Key, Weak<Uploaded<T>>>>);

impl<T> Default for SharedWeights<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> SharedWeights<T> {
    pub fn get(
        &self,
        weights: &[&Weight],
        layout: usize,
        upload: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<Uploaded<T>>> {
        let key = (weights.iter().map(|weight| weight.id()).collect(), layout);
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(uploaded) = known.get(&key).and_then(Weak::upgrade) {
            return Ok(uploaded);
        }
        let uploaded = Arc::new(Uploaded { copy: upload()?, _sources: weights.iter().copied().cloned().collect() });
        known.retain(|_, other| other.strong_count() > 0);
        known.insert(key, Arc::downgrade(&uploaded));
        Ok(uploaded)
    }
}
