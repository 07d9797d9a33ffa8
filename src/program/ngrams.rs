//! The op that hashes a row's last few tokens to rows of a table.

use super::{Vector, View};

pub const MAX_NGRAM: usize = 4;
pub const MAX_NGRAM_HEADS: usize = 64;
/// A float cannot hold every row of a large table, so a row is two: how often this goes into it, and the rest.
pub const DIGIT: u32 = 1 << 16;

/// Head `h` hashes the last `n = 2 + h / (heads / (order - 1))` tokens, where `t[0]` is the row's own:
/// `offsets[h] + (t[0] multipliers[0] ^ … ^ t[n - 1] multipliers[n - 1]) % sizes[h]`. It takes two columns of `out`.
///
/// `boundary` stands in for the tokens before it, and for those before the first. The state is the `order - 1` earlier
/// tokens, latest first, each plus one. Zero stands for `boundary`.
#[derive(Debug, Clone)]
pub struct Ngrams {
    /// One column.
    pub tokens: View,
    /// From 2 to [`MAX_NGRAM`] of them.
    pub multipliers: Integers,
    /// For each head. A size is positive, and with its offset stays below 2³¹.
    pub sizes: Integers,
    pub offsets: Integers,
    pub boundary: u32,
    /// Index into `CacheSpec::states`.
    pub state: usize,
}

impl Ngrams {
    pub fn order(&self) -> usize {
        self.multipliers.count()
    }

    pub fn heads(&self) -> usize {
        self.sizes.count()
    }

    pub fn heads_per_order(&self) -> usize {
        self.heads() / (self.order() - 1)
    }
}

/// The row of a table that two columns name. Any floats name one.
pub fn table_row([high, low]: [f32; 2], rows: usize) -> usize {
    (high as u32).wrapping_mul(DIGIT).wrapping_add(low as u32) as usize % rows
}

/// 64-bit integers as a kernel gets them: four floats each, which are its [`DIGIT`]s from the lowest.
#[derive(Debug, Clone)]
pub struct Integers(pub Vector);

impl Integers {
    pub fn new(values: &[u64]) -> Self {
        Self(values.iter().flat_map(|value| [0, 16, 32, 48].map(|shift| f32::from((value >> shift) as u16))).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len() / 4
    }

    pub fn get(&self, index: usize) -> u64 {
        self.0[4 * index..][..4].iter().rev().fold(0, |value, &digit| value << 16 | digit as u64)
    }
}
