//! Random inputs and weights for a case's program.

use crate::program::*;
use crate::quant::{self, DType};

/// The number of different rows that an input has.
pub const TOKENS: usize = 53;

pub struct Random {
    pub ops: Builder,
    rng: fastrand::Rng,
    weights: usize,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { ops: Builder::default(), rng: fastrand::Rng::with_seed(seed), weights: 0 }
    }

    pub fn vector(&mut self, length: usize, low: f32, high: f32) -> Vector {
        (0..length).map(|_| low + (high - low) * self.rng.f32()).collect()
    }

    pub fn rms(&mut self, width: usize) -> Rms {
        Rms { weight: self.vector(width, 0.5, 1.5), eps: 0.01 }
    }

    fn named(&mut self, dtype: DType, rows: usize, cols: usize, matrices: Vec<Vec<u8>>) -> Weight {
        self.weights += 1;
        let matrices = matrices.into_iter().map(Into::into).collect();
        Weight { name: format!("random.{}", self.weights), dtype, rows, cols, matrices }
    }

    /// Matrices whose products are about as large as their inputs.
    pub fn linear(&mut self, dtype: DType, experts: usize, rows: usize, cols: usize, bias: bool) -> Linear {
        let rms = (cols as f32).sqrt().recip();
        let matrices = (0..experts).map(|_| quant::random(dtype, rows * cols, rms, &mut self.rng)).collect();
        let bias = bias.then(|| self.vector(experts * rows, -1.0, 1.0));
        Linear { weight: self.named(dtype, rows, cols, matrices), bias }
    }

    /// An input whose row for each token is given by `value(rng, column)`.
    pub fn table(&mut self, width: usize, mut value: impl FnMut(&mut fastrand::Rng, usize) -> f32) -> View {
        let bytes = (0..TOKENS * width).flat_map(|index| value(&mut self.rng, index % width).to_le_bytes()).collect();
        let table = self.named(DType::F32, TOKENS, width, vec![bytes]);
        self.ops.push(OpKind::Embed(Embed { table, scale: 1.0 }))
    }

    /// Uniform values with a root mean square of about 1, filling a buffer.
    pub fn input(&mut self, width: usize) -> View {
        self.table(width, |rng, _| 3.5 * (rng.f32() - 0.5))
    }

    /// As `input`, but at an odd offset in a wider buffer whose other columns are NaN.
    pub fn inset(&mut self, width: usize) -> View {
        let value = |rng: &mut fastrand::Rng, column: usize| match column.checked_sub(3) {
            Some(inside) if inside < width => 3.5 * (rng.f32() - 0.5),
            _ => f32::NAN,
        };
        self.table(width + 5, value).columns(3, width)
    }
}
