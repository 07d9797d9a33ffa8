//! Weights on the device: their layout, which shaders/source.wgsl describes, and the shader text that reads them.

use std::ops::Range;

use super::dispatch::{Compiler, Params, shader};
use super::gpu::{Gpu, WeightRun};
use crate::error::Result;
use crate::program::Weight;
use crate::quant::{DType, codebook};

/// A dispatch has at most 65,535 workgroups along an axis. One takes at least 16 rows of one of two runs, or 8 of each.
const MOST_ROWS: usize = 4 * 65_532;
const SUFFIXES: [&str; 2] = ["_a", "_b"];
/// Rows are repacked and sent in batches of about this size, so that the host holds little at a time.
const BATCH_BYTES: usize = 32 << 20;

/// The bytes of a block that do not fill a word. They are its scale.
fn odd_bytes(dtype: DType) -> Range<usize> {
    let size = dtype.block_bytes();
    match dtype {
        DType::F32 | DType::F16 | DType::BF16 => 0..0,
        DType::Q3_K | DType::Q6_K | DType::TQ1_0 | DType::TQ2_0 => size - 2..size,
        _ => 0..size % 4,
    }
}

fn row_bytes(dtype: DType, cols: usize) -> usize {
    dtype.row_bytes(cols.next_multiple_of(32)).next_multiple_of(16)
}

fn table(dtype: DType) -> Vec<i8> {
    match dtype {
        DType::IQ4_NL | DType::IQ4_XS => codebook::IQ4_VALUES.to_vec(),
        DType::MXFP4 | DType::NVFP4 => codebook::MXFP4_VALUES.to_vec(),
        DType::IQ1_S | DType::IQ1_M => [1, -1]
            .iter()
            .flat_map(|shift| codebook::IQ1_GRID.as_flattened().iter().map(move |q| 8 * q + shift))
            .collect(),
        _ => codebook::grid(dtype).to_vec(),
    }
}

fn repack(dtype: DType, row: &[u8], out: &mut Vec<u8>) {
    let odd = odd_bytes(dtype);
    if odd.is_empty() {
        return out.extend(row);
    }
    let body = if odd.start == 0 { odd.end..dtype.block_bytes() } else { 0..odd.start };
    for part in [body, odd] {
        for block in row.chunks(dtype.block_bytes()) {
            out.extend_from_slice(&block[part.clone()]);
        }
    }
}

/// One of a stack's matrices, as a run holds it.
pub fn pack_matrix(weight: &Weight, matrix: usize) -> Vec<u8> {
    let stride = row_bytes(weight.dtype, weight.cols);
    let mut packed = Vec::with_capacity(weight.rows * stride);
    for row in 0..weight.rows {
        repack(weight.dtype, weight.row(matrix, row), &mut packed);
        packed.resize((row + 1) * stride, 0);
    }
    packed
}

/// The byte of a run's buffer at which one of its rows starts.
pub fn row_start(weight: &Weight, row: usize) -> u64 {
    (table(weight.dtype).len() + row * row_bytes(weight.dtype, weight.cols)) as u64
}

/// The most rows of a weight that one binding takes, in whole matrices if it has several.
pub fn rows_per_run(gpu: &Gpu, weight: &Weight) -> usize {
    let fitting =
        (gpu.binding_bytes as usize).saturating_sub(table(weight.dtype).len()) / row_bytes(weight.dtype, weight.cols);
    if weight.matrices.len() > 1 { (fitting / weight.rows).max(1) * weight.rows } else { fitting.clamp(1, MOST_ROWS) }
}

impl Compiler<'_> {
    /// Uploads weights of one type and width one after another, in runs of `each` rows.
    pub fn upload(&mut self, weights: &[&Weight], each: usize) -> Result<Vec<WeightRun>> {
        let uploaded = self.gpu.weights.get(weights, each, || self.send(weights, each))?;
        self.uploads.push(uploaded.clone());
        if weights[0].is_vacant() {
            self.slots.runs.borrow_mut().insert(weights[0].name.clone(), uploaded.copy.clone());
        }
        Ok(uploaded.copy.clone())
    }

    fn send(&self, weights: &[&Weight], each: usize) -> Result<Vec<WeightRun>> {
        let Weight { dtype, cols, .. } = *weights[0];
        let (stride, total) =
            (row_bytes(dtype, cols), weights.iter().map(|weight| weight.rows * weight.matrices.len()).sum());
        let matrices = || weights.iter().flat_map(|weight| &weight.matrices);
        let mut rows = matrices().flat_map(|matrix| matrix.chunks(dtype.row_bytes(cols)));
        let mut runs = Vec::new();
        for first in (0..total).step_by(each) {
            let count = each.min(total - first);
            let mut batch = bytemuck::cast_vec::<i8, u8>(table(dtype));
            let buffer = self.gpu.buffer(batch.len() + count * stride);
            let mut sent = 0;
            for (index, row) in rows.by_ref().take(count).enumerate() {
                let end = batch.len() + stride;
                repack(dtype, row, &mut batch);
                batch.resize(end, 0);
                if end >= BATCH_BYTES || index + 1 == count {
                    self.gpu.queue.write_buffer(&buffer, sent, &batch);
                    self.gpu.finish()?;
                    sent += end as u64;
                    batch.clear();
                }
            }
            // Vacant weights have no rows to take the table along.
            if !batch.is_empty() {
                self.gpu.queue.write_buffer(&buffer, sent, &batch);
            }
            runs.push(WeightRun { dtype, buffer, rows: first..first + count });
        }
        for matrix in matrices() {
            matrix.release();
        }
        Ok(runs)
    }
}

/// Binds two runs as `a` and `b`, and gives the shader text that reads them.
pub fn read(gpu: &Gpu, mut params: Params, runs: [&WeightRun; 2], cols: usize) -> (Params, String) {
    let mut source = shader!(gpu, "weights").to_owned();
    for (WeightRun { dtype, .. }, suffix) in runs.into_iter().zip(SUFFIXES) {
        let kind = if dtype.is_float() { shader!(gpu, "source_floats") } else { shader!(gpu, "source_blocks") };
        source += &[shader!(gpu, "source"), kind, decoder(gpu, *dtype)].concat().replace("_X", suffix);
        params = params
            .int(&format!("row_words{suffix}"), row_bytes(*dtype, cols) / 4)
            .size(&format!("TABLE{suffix}"), table(*dtype).len() / 4)
            .size(&format!("BODY{suffix}"), dtype.block_bytes() / 4)
            .size(&format!("ODD{suffix}"), odd_bytes(*dtype).len())
            .size(&format!("CHUNKS{suffix}"), dtype.block_len() / 32);
    }
    params.weights = runs.map(|run| Some(run.buffer.clone()));
    (params.int("cols", cols), source)
}

/// The shader text with which `matvec` multiplies by those two runs.
pub fn products(gpu: &Gpu, runs: [&WeightRun; 2]) -> String {
    let text = |(run, suffix): (&WeightRun, &str)| {
        let kind = if run.dtype.is_float() { shader!(gpu, "matvec_floats") } else { shader!(gpu, "matvec_blocks") };
        kind.replace("_X", suffix)
    };
    runs.into_iter().zip(SUFFIXES).map(text).collect()
}

fn decoder(gpu: &Gpu, dtype: DType) -> &str {
    macro_rules! files {
        ($($name:ident)+) => {
            match dtype {
                DType::MXFP4 => decoder(gpu, DType::IQ4_NL),
                $(DType::$name => shader!(gpu, "blocks/", stringify!($name)),)+
            }
        };
    }
    files!(F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS TQ1_0 TQ2_0 NVFP4 Q1_0 Q2_0)
}
