//! Keys and values to and from the cache's types. `pools` describes the pages.

use half::{bf16, f16};

use super::formats::PIECE;
use super::gemm::Gemm;
use super::rounding;
use super::simd::{MAX_LANES, Simd, prefetch};
use crate::program::PAGE_CELLS;
use crate::quant::{self, DType};

/// Encodes one head.
#[inline(always)]
pub fn encode<S: Simd>(s: S, dtype: DType, values: &[f32], out: &mut [u8]) {
    let blocks = values.as_chunks::<PIECE>().0.iter();
    match dtype {
        DType::F16 => {
            for (values, out) in values.chunks_exact(S::LANES).zip(out.chunks_exact_mut(2 * S::LANES)) {
                s.store_f16(out, s.load(values));
            }
        }
        DType::BF16 => {
            for (&value, out) in values.iter().zip(out.as_chunks_mut().0) {
                *out = bf16::from_f32(value).to_le_bytes();
            }
        }
        DType::Q8_0 => {
            for (values, out) in blocks.zip(out.chunks_exact_mut(Q8_BYTES)) {
                let (scale, _) = rounding::round_to_bytes(s, values, false, &mut out[2..]);
                out[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
            }
        }
        _ => {
            for (values, out) in blocks.zip(out.as_chunks_mut().0) {
                *out = quant::q4_0_block(values);
            }
        }
    }
}

const Q8_BYTES: usize = DType::Q8_0.block_bytes();
const Q4_BYTES: usize = DType::Q4_0.block_bytes();

#[inline(always)]
fn decode_floats<S: Simd>(s: S, dtype: DType, page: &[u8], next: &[u8], out: &mut [f32]) {
    update!(s, out, |i, _| {
        prefetch::<2>(next.as_ptr().wrapping_add(2 * i));
        if dtype == DType::F16 { s.load_f16(&page[2 * i..]) } else { s.with_bits(s.load_u16(&page[2 * i..]) << 16) }
    });
}

/// The signed codes in the low or the high nibbles of a vector's worth of bytes.
#[inline(always)]
fn nibbles<S: Simd>(s: S, bytes: &[u8], half: usize) -> S::F {
    s.to_float((s.load_i8(bytes) >> (4 * half)) & s.int(15)) - s.splat(8.0)
}

/// A head's page of keys as `[head_dim][cell]`. The page `next` is prefetched meanwhile.
#[inline(always)]
pub fn decode_keys<S: Simd>(s: S, dtype: DType, page: &[u8], next: &[u8], out: &mut [f32]) {
    if dtype.is_float() {
        return decode_floats(s, dtype, page, next, out);
    }
    let size = dtype.block_bytes();
    let blocks = page.chunks_exact(size * PAGE_CELLS).zip(out.chunks_exact_mut(PIECE * PAGE_CELLS));
    for (index, (block, out)) in blocks.enumerate() {
        let (scales, bytes) = block.split_at(2 * PAGE_CELLS);
        for (dim, out) in out.chunks_exact_mut(PAGE_CELLS).enumerate() {
            prefetch::<2>(next.as_ptr().wrapping_add((index * PIECE + dim) * size));
            if dtype == DType::Q8_0 {
                let bytes = &bytes[dim * PAGE_CELLS..][..PAGE_CELLS];
                update!(s, out, |i, _| s.to_float(s.load_i8(&bytes[i..])) * s.load_f16(&scales[2 * i..]));
            } else {
                let bytes = &bytes[dim % 16 * PAGE_CELLS..][..PAGE_CELLS];
                update!(s, out, |i, _| nibbles(s, &bytes[i..], dim / 16) * s.load_f16(&scales[2 * i..]));
            }
        }
    }
}

/// A latent layer's page, which is laid out as keys are, as `[cell][head_dim]`.
#[inline(always)]
pub fn decode_latents<S: Simd>(s: S, dtype: DType, page: &[u8], by_dimension: &mut [f32], out: &mut [f32]) {
    decode_keys(s, dtype, page, page, by_dimension);
    let head_dim = by_dimension.len() / PAGE_CELLS;
    // A square at a time, so that a line of either side is used up while it is near.
    for (square, dims) in by_dimension.as_chunks::<PAGE_CELLS>().0.as_chunks::<16>().0.iter().enumerate() {
        for cell in 0..PAGE_CELLS {
            out[cell * head_dim + 16 * square..][..16].copy_from_slice(&dims.each_ref().map(|cells| cells[cell]));
        }
    }
}

/// A head's page of values as `[cell][head_dim]`. The page `next` is prefetched meanwhile.
#[inline(always)]
pub fn decode_values<S: Simd>(s: S, dtype: DType, page: &[u8], next: &[u8], out: &mut [f32]) {
    let scale = |block: &[u8]| [[block[0], block[1]]; MAX_LANES];
    match dtype {
        DType::Q8_0 => {
            for (index, (block, out)) in page.chunks_exact(Q8_BYTES).zip(out.chunks_exact_mut(PIECE)).enumerate() {
                prefetch::<2>(next.as_ptr().wrapping_add(index * Q8_BYTES));
                let scale = s.load_f16(scale(block).as_flattened());
                update!(s, out, |i, _| s.to_float(s.load_i8(&block[2 + i..])) * scale);
            }
        }
        DType::Q4_0 => {
            for (index, (block, out)) in page.chunks_exact(Q4_BYTES).zip(out.chunks_exact_mut(PIECE)).enumerate() {
                prefetch::<2>(next.as_ptr().wrapping_add(index * Q4_BYTES));
                let scale = s.load_f16(scale(block).as_flattened());
                update!(s, out, |i, _| nibbles(s, &block[2 + i % 16..], i / 16) * scale);
            }
        }
        _ => decode_floats(s, dtype, page, next, out),
    }
}

/// Scores decoded keys, up to a page's worth at a time, with the queries along the lanes.
pub struct Scorer<'a> {
    /// `[head_dim][width]`
    queries: &'a [f32],
    scores: &'a mut [f32],
    width: usize,
}

impl<'a> Scorer<'a> {
    /// The room that it needs.
    pub fn floats(queries: usize, head_dim: usize) -> usize {
        queries.next_multiple_of(MAX_LANES) * (head_dim + PAGE_CELLS)
    }

    #[inline(always)]
    pub fn new<'q>(queries: impl Iterator<Item = &'q [f32]>, head_dim: usize, room: &'a mut [f32]) -> Self {
        let width = room.len() / (head_dim + PAGE_CELLS);
        let (transposed, scores) = room.split_at_mut(head_dim * width);
        transposed.fill(0.0);
        for (index, query) in queries.enumerate() {
            for (line, &value) in transposed.chunks_exact_mut(width).zip(query) {
                line[index] = value;
            }
        }
        Self { queries: transposed, scores, width }
    }

    /// For each key, its product with each query.
    #[inline(always)]
    pub fn score<S: Simd>(&mut self, s: S, keys: &[f32]) -> impl Iterator<Item = &[f32]> {
        let Self { queries, width, .. } = *self;
        let head_dim = queries.len() / width;
        let count = keys.len() / head_dim;
        Gemm::new(count, head_dim, width).run(s, (keys, head_dim), (queries, width), (self.scores, width));
        self.scores.chunks_exact(width).take(count)
    }
}
