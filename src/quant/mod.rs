//! Tensor element types: their block layouts, and scalar decoding and encoding.

pub mod codebook;
mod encode;
#[cfg(test)]
mod tests;
mod unpack;

use std::fmt;

use half::{bf16, f16};

pub use encode::{encode, q4_0_block, random};
pub use unpack::{GROUP, Unpacked, e4m3_magnitude};

macro_rules! dtypes {
    ($($name:ident = $id:literal, $len:literal in $bytes:literal;)+) => {
        /// How a tensor's values are stored. A row is a whole number of blocks.
        #[allow(non_camel_case_types, reason = "the names are the formats' own")]
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum DType { $($name = $id),+ }

        impl DType {
            pub const ALL: &[DType] = &[$(Self::$name),+];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name)),+ }
            }

            /// Values in one block.
            pub const fn block_len(self) -> usize {
                match self { $(Self::$name => $len),+ }
            }

            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes),+ }
            }
        }
    };
}

dtypes! {
    F32 = 0, 1 in 4;
    F16 = 1, 1 in 2;
    BF16 = 30, 1 in 2;
    Q4_0 = 2, 32 in 18;
    Q4_1 = 3, 32 in 20;
    Q5_0 = 6, 32 in 22;
    Q5_1 = 7, 32 in 24;
    Q8_0 = 8, 32 in 34;
    Q2_K = 10, 256 in 84;
    Q3_K = 11, 256 in 110;
    Q4_K = 12, 256 in 144;
    Q5_K = 13, 256 in 176;
    Q6_K = 14, 256 in 210;
    IQ1_S = 19, 256 in 50;
    IQ1_M = 29, 256 in 56;
    IQ2_XXS = 16, 256 in 66;
    IQ2_XS = 17, 256 in 74;
    IQ2_S = 22, 256 in 82;
    IQ3_XXS = 18, 256 in 98;
    IQ3_S = 21, 256 in 110;
    IQ4_NL = 20, 32 in 18;
    IQ4_XS = 23, 256 in 136;
    TQ1_0 = 34, 256 in 54;
    TQ2_0 = 35, 256 in 66;
    MXFP4 = 39, 32 in 17;
    NVFP4 = 40, 64 in 36;
    Q1_0 = 41, 128 in 18;
    Q2_0 = 42, 64 in 18;
}

impl DType {
    /// The type's number in a GGUF file.
    pub const fn id(self) -> u32 {
        self as u32
    }

    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.id() == id)
    }

    /// Bytes that hold `cols` values, a whole number of blocks.
    pub const fn row_bytes(self, cols: usize) -> usize {
        cols / self.block_len() * self.block_bytes()
    }

    pub const fn is_float(self) -> bool {
        self.block_len() == 1
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Decodes whole blocks, exactly. `bytes` must hold just `out.len()` values.
pub fn decode(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    assert!(out.len().is_multiple_of(dtype.block_len()) && bytes.len() == dtype.row_bytes(out.len()));
    fn floats<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
        for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
            *out = convert(bytes);
        }
    }
    match dtype {
        DType::F32 => floats(bytes, out, f32::from_le_bytes),
        DType::F16 => floats(bytes, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
        DType::BF16 => floats(bytes, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        _ => {
            let mut block = Unpacked::default();
            for (bytes, out) in bytes.chunks_exact(dtype.block_bytes()).zip(out.chunks_exact_mut(dtype.block_len())) {
                block.read(dtype, bytes);
                for (g, (out, codes)) in out.chunks_exact_mut(GROUP).zip(block.codes.chunks_exact(GROUP)).enumerate() {
                    let scale = block.scales[g];
                    let min = block.mins[g];
                    for (out, &code) in out.iter_mut().zip(codes) {
                        *out = scale * f32::from(code) - min;
                    }
                }
            }
        }
    }
}
