//! Random inputs and weights for a case's program.

use crate::backend::{Backend, Limits};
use crate::error::Result;
use crate::gguf::Bytes;
use crate::program::*;
use crate::quant::{self, DType};

/// The number of different rows that an input has, unless `Random::tokens` is changed.
pub const TOKENS: usize = 53;

pub struct Random {
    pub ops: Builder,
    pub rng: fastrand::Rng,
    pub tokens: usize,
    weights: usize,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { ops: Builder::default(), rng: fastrand::Rng::with_seed(seed), tokens: TOKENS, weights: 0 }
    }

    pub fn vector(&mut self, length: usize, low: f32, high: f32) -> Vector {
        (0..length).map(|_| low + (high - low) * self.rng.f32()).collect()
    }

    pub fn rms(&mut self, width: usize) -> Rms {
        Rms { weight: self.vector(width, 0.5, 1.5), eps: 0.01 }
    }

    pub fn named(&mut self, dtype: DType, rows: usize, cols: usize, matrices: Vec<Bytes>) -> Weight {
        self.weights += 1;
        Weight { name: format!("random.{}", self.weights), dtype, rows, cols, matrices }
    }

    /// Matrices whose products are about as large as their inputs.
    pub fn linear(&mut self, dtype: DType, experts: usize, rows: usize, cols: usize, bias: bool) -> Linear {
        let rms = (cols as f32).sqrt().recip();
        let matrices = (0..experts).map(|_| quant::random(dtype, rows * cols, rms, &mut self.rng).into()).collect();
        let bias = bias.then(|| self.vector(experts * rows, -1.0, 1.0));
        // NVFP4's blocks have too small a range to do without scales.
        let scales = (dtype == DType::NVFP4).then(|| self.vector(experts * rows, 0.5, 1.5));
        Linear { weight: self.named(dtype, rows, cols, matrices), scales, bias }
    }

    /// An input whose row for each token is given by `value(rng, column)`.
    pub fn table(&mut self, width: usize, mut value: impl FnMut(&mut fastrand::Rng, usize) -> f32) -> View {
        let values: Vec<f32> = (0..self.tokens * width).map(|index| value(&mut self.rng, index % width)).collect();
        let table = self.named(DType::F32, self.tokens, width, vec![bytemuck::cast_slice(&values).to_vec().into()]);
        self.ops.push(OpKind::Embed(Embed::new(table, 1.0)))
    }

    /// Uniform values with a root mean square of about 1, filling a buffer.
    pub fn input(&mut self, width: usize) -> View {
        self.table(width, |rng, _| 3.5 * (rng.f32() - 0.5))
    }

    /// Whole numbers below `end`.
    pub fn indices(&mut self, width: usize, end: usize) -> View {
        self.table(width, |rng, _| rng.usize(..end) as f32)
    }

    /// As `input`, but each row repeats after `period` columns. It draws the same numbers whatever the width.
    pub fn repeating(&mut self, width: usize, period: usize) -> View {
        let periods = self.vector(self.tokens * period, -1.75, 1.75);
        let mut values = periods.chunks(period).flat_map(|row| row.iter().cycle().take(width));
        self.table(width, |_, _| *values.next().expect("there is a value for each place"))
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

/// Fills every page with values of about 1, the same on any device. Pages repeat after `distinct` of them.
pub fn fill_pools(backend: &mut dyn Backend, program: &Program, limits: &Limits, distinct: usize) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    for (group, &count) in limits.pages.iter().enumerate() {
        let page = |_| random_page(&program.cache, group, limits.cache_type, &mut rng);
        let pages = (0..count.min(distinct)).map(page).collect::<Result<Vec<_>>>()?;
        for (page, bytes) in (0..count as u32).zip(pages.iter().cycle()) {
            backend.write_pages(group, &[PageId(page)], bytes)?;
        }
    }
    Ok(())
}

fn random_page(cache: &CacheSpec, group: usize, types: CacheType, rng: &mut fastrand::Rng) -> Result<Vec<u8>> {
    let mut parts = Vec::new();
    for (index, _) in cache.layers.iter().enumerate().filter(|(_, layer)| layer.group == group) {
        parts.extend(cache.stored(index, types).map(|(bytes, dtype)| (dtype, bytes.len())));
    }
    if parts.is_empty() {
        parts.push((DType::F32, cache.page_bytes(group, types)));
    }
    let mut page = Vec::new();
    for (dtype, bytes) in parts {
        let length = bytes / dtype.block_bytes() * dtype.block_len();
        let values: Vec<f32> = (0..length).map(|_| 3.5 * (rng.f32() - 0.5)).collect();
        quant::encode(dtype, &values, &mut page)?;
    }
    Ok(page)
}
