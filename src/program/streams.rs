//! The ops of a model that has several residual streams. A row holds them side by side, each as wide as a block's input.

use super::View;

/// The most streams that [`Streams::Balance`] takes.
pub const MAX_STREAMS: usize = 4;

#[derive(Debug, Clone)]
pub enum Streams {
    /// `scale * Σ (sigmoid(gate) + floor) x[s]`, with a gate for each stream or for each value. Without gates,
    /// `scale * Σ x[s]`.
    Read { x: View, gates: Option<View>, count: usize, floor: f32, scale: f32 },
    /// `out[s] = 2 sigmoid(gates[s]) y + Σ_j mixing[j][s] x[j]`. Without `mixing`, the sum is `x[s]`.
    Write { x: View, y: View, gates: View, mixing: Option<View> },
    /// Sinkhorn's iteration on `count` by `count` logits. It takes the softmax of each line and adds `eps`, and then
    /// divides columns and lines in turn by their sum plus `eps`, ending when it has divided the columns `rounds` times.
    Balance { logits: View, count: usize, rounds: usize, eps: f32 },
    /// `out[s] = sigmoid(sign(a) sqrt(|a|)) value`, where `a = keys[s]·queries[s] / sqrt(value.width)`.
    Offer { keys: View, queries: View, value: View },
}

impl Streams {
    pub fn width(&self) -> usize {
        match self {
            Self::Read { x, count, .. } => x.width / count,
            Self::Write { x, .. } | Self::Balance { logits: x, .. } | Self::Offer { keys: x, .. } => x.width,
        }
    }

    pub(super) fn views_mut(&mut self) -> Vec<Option<&mut View>> {
        match self {
            Self::Read { x, gates, .. } => vec![Some(x), gates.as_mut()],
            Self::Write { x, y, gates, mixing } => vec![Some(x), Some(y), Some(gates), mixing.as_mut()],
            Self::Balance { logits, .. } => vec![Some(logits)],
            Self::Offer { keys, queries, value } => vec![Some(keys), Some(queries), Some(value)],
        }
    }
}
