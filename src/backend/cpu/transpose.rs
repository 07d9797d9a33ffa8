//! Transposes four rows of four 32-bit fields, in the instructions that every processor of its kind has.

pub type Square = [[u8; 16]; 4];

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn transpose(rows: Square) -> Square {
    use std::arch::x86_64::*;

    let [a, b, c, d]: [__m128i; 4] = bytemuck::cast(rows);
    // SAFETY: SSE2 is part of x86-64.
    bytemuck::cast(unsafe {
        let low = [_mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d)];
        let high = [_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d)];
        [
            _mm_unpacklo_epi64(low[0], low[1]),
            _mm_unpackhi_epi64(low[0], low[1]),
            _mm_unpacklo_epi64(high[0], high[1]),
            _mm_unpackhi_epi64(high[0], high[1]),
        ]
    })
}

/// The compiler finds the permutations.
#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub fn transpose(rows: Square) -> Square {
    let rows: [[u32; 4]; 4] = bytemuck::cast(rows);
    let columns: [[u32; 4]; 4] = std::array::from_fn(|column| std::array::from_fn(|row| rows[row][column]));
    bytemuck::cast(columns)
}
