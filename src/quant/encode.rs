//! Making blocks: from values, for the converter and the cache, and at random, for tests and benchmarks.

use half::{bf16, f16};

use super::{DType, decode};
use crate::error::{Result, bail, ensure};

/// Appends `values` as F32, F16, BF16, Q8_0 or Q4_0.
pub fn encode(dtype: DType, values: &[f32], out: &mut Vec<u8>) -> Result<()> {
    let len = values.len();
    let block = dtype.block_len();
    ensure!(len.is_multiple_of(block), "{len} values are not a whole number of {dtype} blocks of {block}: use F16");
    out.reserve(dtype.row_bytes(len));
    let blocks = values.as_chunks::<32>().0;
    match dtype {
        DType::F32 => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        DType::F16 => out.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes())),
        DType::BF16 => out.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes())),
        DType::Q8_0 => {
            for block in blocks {
                let scale = extreme(block).abs() / 127.0;
                let inverse = inverse(scale);
                out.extend(f16::from_f32(scale).to_le_bytes());
                out.extend(block.map(|value| (value * inverse).round() as i8 as u8));
            }
        }
        DType::Q4_0 => out.extend(blocks.iter().flat_map(q4_0_block)),
        _ => bail!("segno reads {dtype} but cannot write it: convert to F16, then use llama-quantize"),
    }
    Ok(())
}

/// The first value of greatest magnitude.
fn extreme(block: &[f32]) -> f32 {
    block.iter().fold(0.0, |best: f32, &value| if value.abs() > best.abs() { value } else { best })
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

pub fn q4_0_block(values: &[f32; 32]) -> [u8; DType::Q4_0.block_bytes()] {
    // The extreme maps to -8, the one code with no opposite.
    let scale = extreme(values) / -8.0;
    let codes = values.map(|value| ((value * inverse(scale) + 8.5) as u8).min(15));
    let scale = f16::from_f32(scale).to_le_bytes();
    std::array::from_fn(|at| if at < 2 { scale[at] } else { codes[at - 2] | codes[at + 14] << 4 })
}

/// `len` random values of about the given RMS and a mean near zero. Every bit of a block is random but for the
/// exponents of its scales.
pub fn random(dtype: DType, len: usize, rms: f32, rng: &mut fastrand::Rng) -> Vec<u8> {
    if dtype.is_float() {
        let mut bytes = Vec::with_capacity(dtype.row_bytes(len));
        let mut values = [0.0; 256];
        for start in (0..len).step_by(values.len()) {
            let values = &mut values[..(len - start).min(256)];
            values.fill_with(|| (2.0 * rng.f32() - 1.0) * 3f32.sqrt() * rms);
            encode(dtype, values, &mut bytes).expect("floats encode at any length");
        }
        return bytes;
    }
    let mut sample = [0.0; 8192];
    decode(dtype, &random_blocks(dtype, sample.len(), 1.0, &mut fastrand::Rng::with_seed(0)), &mut sample);
    let unit = (sample.iter().map(|value| value * value).sum::<f32>() / sample.len() as f32).sqrt();
    random_blocks(dtype, len, rms / unit, rng)
}

fn random_blocks(dtype: DType, len: usize, scale: f32, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = vec![0; dtype.row_bytes(len)];
    rng.fill(&mut bytes);
    for block in bytes.chunks_exact_mut(dtype.block_bytes()) {
        let d = scale * (0.5 + rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
        let mut put = |at: usize, value: f32| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        // Where the codes are unsigned, the second scale takes away their mean.
        let (at, min) = match dtype {
            DType::Q4_1 => (0, Some(-7.5)),
            DType::Q5_1 => (0, Some(-15.5)),
            DType::Q2_K => (80, Some(1.5)),
            DType::Q4_K => (0, Some(7.5)),
            DType::Q5_K => (0, Some(15.5)),
            DType::Q3_K | DType::Q6_K | DType::TQ1_0 | DType::TQ2_0 => (dtype.block_bytes() - 2, None),
            DType::MXFP4 => {
                block[0] = (d.abs().log2().round() + 128.0) as u8;
                continue;
            }
            DType::NVFP4 => {
                let e4m3 = |scale: f32| ((f16::from_f32(scale / 256.0).to_bits() + 64) >> 7).min(0x7e) as u8;
                block[..4].fill_with(|| e4m3(scale * (0.5 + rng.f32())));
                continue;
            }
            DType::IQ1_M => {
                for i in 0..4 {
                    let nibble = (f16::from_f32(d).to_bits() >> (4 * i)) as u8;
                    block[49 + 2 * i] = block[49 + 2 * i] & 15 | nibble << 4;
                }
                continue;
            }
            _ => (0, None),
        };
        put(at, d);
        if let Some(ratio) = min {
            put(at + 2, d * ratio);
        }
    }
    bytes
}
