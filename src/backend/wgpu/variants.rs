//! Which optional features the shaders use. Each has a fallback.

use std::str::FromStr;

use wgpu::Features;

use crate::backend::tuning::{Setting, TrialStep, Tuning};
use crate::error::{Context, Error, Result};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Variants {
    pub subgroups: bool,
    pub f16: bool,
    pub packed_dot: bool,
    /// With `packed_dot`, a dispatch of its own rounds a product's activations, in place of each workgroup.
    pub round_once: bool,
    /// Prefill products run on the matrix units.
    pub cooperative: bool,
    /// Inner loops may be unrolled.
    pub unroll: bool,
    /// Products do not check their indices.
    pub unchecked: bool,
}

const PREFILL: TrialStep = TrialStep::prefill(128);

/// Each one's name, and the steps on which it has an effect. The tuner goes in this order, so a shader loses its checks
/// only after it has passed with them.
const VARIANTS: [(&str, &[TrialStep]); 7] = [
    ("subgroups", &[TrialStep::DECODE]),
    ("f16", &[PREFILL]),
    ("packed-dot", &[TrialStep::DECODE]),
    ("unroll", &[TrialStep::DECODE, PREFILL]),
    ("round-once", &[TrialStep::DECODE]),
    ("cooperative", &[PREFILL]),
    ("unchecked", &[TrialStep::DECODE, PREFILL]),
];

type Flags = [bool; VARIANTS.len()];

impl Variants {
    fn from_flags([subgroups, f16, packed_dot, unroll, round_once, cooperative, unchecked]: Flags) -> Self {
        Self { subgroups, f16, packed_dot, round_once, cooperative, unroll, unchecked }
    }

    fn flags(self) -> Flags {
        [self.subgroups, self.f16, self.packed_dot, self.unroll, self.round_once, self.cooperative, self.unchecked]
    }

    fn names(self) -> Vec<&'static str> {
        VARIANTS.iter().zip(self.flags()).filter(|(_, used)| *used).map(|(variant, _)| variant.0).collect()
    }

    /// All that a device with these features can use.
    pub fn possible(features: Features) -> Self {
        Self {
            subgroups: features.contains(Features::SUBGROUP),
            f16: features.contains(Features::SHADER_F16),
            packed_dot: true,
            round_once: true,
            cooperative: features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
            unroll: true,
            unchecked: true,
        }
    }

    pub fn within(self, possible: Self) -> Self {
        Self::from_flags(std::array::from_fn(|at| self.flags()[at] && possible.flags()[at]))
    }

    pub fn new(tuning: &Tuning) -> Self {
        Self::from_flags(VARIANTS.map(|(name, _)| tuning.get(name) == Some("on")))
    }

    pub fn tuning(self) -> Tuning {
        VARIANTS.iter().zip(self.flags()).map(|(variant, used)| (variant.0, if used { "on" } else { "off" })).collect()
    }

    /// A setting for each of these.
    pub fn settings(self) -> Vec<Setting> {
        let offered = VARIANTS.into_iter().filter(|variant| self.names().contains(&variant.0));
        let candidates = vec!["off".to_owned(), "on".to_owned()];
        offered
            .map(|(name, trials)| Setting {
                name,
                candidates: candidates.clone(),
                trials: trials.into(),
                same_bits: false,
            })
            .collect()
    }
}

impl FromStr for Variants {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let names = VARIANTS.map(|variant| variant.0);
        let mut flags = Flags::default();
        for name in list.split(',').map(str::trim).filter(|name| !["none", ""].contains(name)) {
            let unknown = || format!("SEGNO_WGPU_VARIANTS has {name:?}: use {} or none", names.join(", "));
            flags[names.iter().position(|&known| known == name).context(unknown)?] = true;
        }
        Ok(Self::from_flags(flags))
    }
}
