//! The common samplers in a form that a device can run, so that the next step need not wait for the host.

use crate::Token;

pub const MOST_TOP_K: usize = 128;
pub const MOST_BANNED: usize = 10;

/// Top-k, top-p, min-p and temperature in that order, and then a draw. Its twins are in kernels/draw.cu and
/// shaders/draw.wgsl.
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Sampling {
    /// From 1 to [`MOST_TOP_K`].
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// Above 0.
    pub temperature: f32,
    /// The cumulative probability that the drawn token is the first to pass.
    pub uniform: f32,
    /// No token from this one on is drawn.
    pub vocabulary: u32,
    /// Nor are these. Unused places hold `u32::MAX`.
    pub banned: [u32; MOST_BANNED],
}

impl Sampling {
    pub const GREEDY: Self = Self {
        top_k: 1,
        top_p: 1.0,
        min_p: 0.0,
        temperature: 1.0,
        uniform: 0.0,
        vocabulary: u32::MAX,
        banned: [u32::MAX; MOST_BANNED],
    };

    /// What a kernel is to draw: token 0 if none is left.
    pub fn token(&self, logits: &[f32]) -> Token {
        let is_allowed = |token: &u32| logits[*token as usize] > f32::NEG_INFINITY && !self.banned.contains(token);
        let mut best: Vec<u32> = (0..self.vocabulary.min(logits.len() as u32)).filter(is_allowed).collect();
        best.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        best.truncate(self.top_k as usize);
        let Some(&first) = best.first() else { return Token(0) };
        let weight = |token: u32, temperature: f32| {
            f64::from((logits[token as usize] - logits[first as usize]) / temperature).exp()
        };

        let total: f64 = best.iter().map(|&token| weight(token, 1.0)).sum();
        let mut before = 0.0;
        best.retain(|&token| {
            let is_in_head = self.top_p >= 1.0 || before < f64::from(self.top_p) * total;
            before += weight(token, 1.0);
            token == first || (is_in_head && weight(token, 1.0) >= f64::from(self.min_p))
        });

        let total: f64 = best.iter().map(|&token| weight(token, self.temperature)).sum();
        let mut sum = 0.0;
        for &token in &best {
            sum += weight(token, self.temperature);
            if sum > f64::from(self.uniform) * total {
                return Token(token);
            }
        }
        Token(best[best.len() - 1])
    }
}
