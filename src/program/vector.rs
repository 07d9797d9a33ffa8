//! A small f32 parameter: a norm's weights, a bias, a table of frequencies.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

/// Cheap to clone. `Debug` gives only its length, so that an op's `Debug` describes its shape and not its data.
#[derive(Clone, Default, PartialEq)]
pub struct Vector(Arc<[f32]>);

impl Deref for Vector {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.0
    }
}

impl From<Vec<f32>> for Vector {
    fn from(values: Vec<f32>) -> Self {
        Self(values.into())
    }
}

impl FromIterator<f32> for Vector {
    fn from_iter<I: IntoIterator<Item = f32>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl fmt::Debug for Vector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[f32; {}]", self.len())
    }
}
