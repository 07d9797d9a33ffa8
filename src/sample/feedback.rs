//! The last step of the chain, the draw. Mirostat and adaptive-p steer it by what was drawn before.

use super::{
    Params, Stage,
    candidates::{Candidate, Candidates},
};

/// The state is a value, so a draw that a grammar rejects leaves no trace.
#[derive(Debug, Clone, Copy)]
pub enum Feedback {
    None,
    /// `mu` is the most surprise allowed, in bits (Basu et al., 2021).
    Mirostat {
        mu: f32,
    },
    /// The moving average of the chosen tokens' probabilities.
    Adaptive {
        average: f32,
    },
}

impl Feedback {
    pub fn new(params: &Params) -> Self {
        if params.mirostat > 0 {
            Self::Mirostat { mu: 2.0 * params.mirostat_tau }
        } else if params.adaptive_target >= 0.0 && params.samplers.contains(&Stage::AdaptiveP) {
            Self::Adaptive { average: params.adaptive_target }
        } else {
            Self::None
        }
    }

    /// The chosen candidate, and the state after it.
    pub fn draw(self, params: &Params, candidates: &mut Candidates, uniform: f64) -> Option<(Candidate, Self)> {
        match self {
            Self::None => Some((candidates.draw(uniform)?, self)),
            Self::Mirostat { mu } => {
                let keep = match params.mirostat {
                    1 => zipf_cutoff(candidates, mu),
                    _ => {
                        let least = (-mu).exp2();
                        candidates.softmax().iter().filter(|candidate| candidate.p >= least).count()
                    }
                };
                candidates.top_k(keep.max(1));
                let chosen = candidates.draw(uniform)?;
                let error = -chosen.p.log2() - params.mirostat_tau;
                Some((chosen, Self::Mirostat { mu: mu - params.mirostat_eta * error }))
            }
            Self::Adaptive { average } => {
                const WIDTH: f32 = 0.3;
                const SHARPNESS: f32 = 10.0;
                let target = (2.0 * params.adaptive_target - average).clamp(0.0, 1.0);
                let before = candidates.softmax().clone();
                for candidate in candidates.list() {
                    let distance = (candidate.p - target).abs() / WIDTH;
                    candidate.logit = -SHARPNESS * distance * distance / (1.0 + distance);
                }
                let chosen = candidates.draw(uniform)?;
                let p = before.iter().find(|candidate| candidate.token == chosen.token)?.p;
                Some((chosen, Self::Adaptive { average: p + params.adaptive_decay * (average - p) }))
            }
        }
    }
}

/// Fits Zipf's law to the best hundred tokens, and returns the top-k at which it gives `mu` bits of surprise.
fn zipf_cutoff(candidates: &mut Candidates, mu: f32) -> usize {
    let count = candidates.list().len() as f32;
    let mut cross = 0.0;
    let mut squares = 0.0;
    for (pair, rank) in candidates.best(100).windows(2).zip(1u8..) {
        let step = (1.0 + 1.0 / f32::from(rank)).ln();
        cross += step * (pair[0].logit - pair[1].logit);
        squares += step * step;
    }
    let exponent = cross / squares;
    let epsilon = exponent - 1.0;
    (epsilon * mu.exp2() / (1.0 - count.powf(-epsilon))).powf(exponent.recip()) as usize
}
