//! Which samplers a device can stand in for.

use super::feedback::Feedback;
use super::{Sampler, Stage, uniform};
use crate::program::{MOST_BANNED, MOST_TOP_K, Sampling};

/// The order in which a device applies them.
const DEVICE_CHAIN: [Stage; 4] = [Stage::TopK, Stage::TopP, Stage::MinP, Stage::Temperature];

impl Sampler {
    /// What draws the same token as this does after `later` more, if the chain is a common one. A grammar or a budget may
    /// still put another in its place.
    pub fn on_device(&self, later: usize) -> Option<Sampling> {
        let p = &self.params;
        let only_bans = self.biases.iter().all(|&(_, bias)| bias == f32::NEG_INFINITY);
        let is_plain = matches!(self.feedback, Feedback::None) && p.dynatemp_range <= 0.0 && p.min_keep <= 1;
        if !is_plain || !only_bans || self.biases.len() > MOST_BANNED || self.logits_needed(later).is_none() {
            return None;
        }
        let mut sampling = Sampling {
            top_k: u32::MAX,
            uniform: uniform(p.seed, [self.position + later as u64, 0, 0]) as f32,
            vocabulary: self.tokenizer.vocab_size() as u32,
            ..Sampling::GREEDY
        };
        for (place, (token, _)) in sampling.banned.iter_mut().zip(&self.biases) {
            *place = token.0;
        }
        let mut remaining = DEVICE_CHAIN.iter();
        for stage in p.samplers.iter().filter(|&&stage| self.has_effect(stage)) {
            remaining.find(|&known| known == stage)?;
            match stage {
                Stage::TopK => sampling.top_k = p.top_k as u32,
                Stage::TopP => sampling.top_p = p.top_p,
                Stage::MinP => sampling.min_p = p.min_p,
                _ if p.temperature > 0.0 => sampling.temperature = p.temperature,
                _ => sampling.top_k = 1,
            }
        }
        (sampling.top_k as usize <= MOST_TOP_K).then_some(sampling)
    }

    /// Before the draw itself.
    fn has_effect(&self, stage: Stage) -> bool {
        let p = &self.params;
        match stage {
            Stage::Penalties => self.history.penalises(),
            Stage::Dry => p.dry_multiplier != 0.0,
            Stage::TopNSigma => p.top_n_sigma > 0.0,
            Stage::TopK => p.top_k > 0,
            Stage::TypP => p.typical_p < 1.0,
            Stage::TopP => p.top_p < 1.0,
            Stage::MinP => p.min_p > 0.0,
            Stage::Xtc => p.xtc_probability > 0.0,
            Stage::Temperature | Stage::Infill => true,
            Stage::AdaptiveP => false,
        }
    }
}
