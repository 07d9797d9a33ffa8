//! Which optional features the shaders use. Each has a fallback.

use std::str::FromStr;

use crate::backend::tuning::{Setting, TrialStep, Tuning};
use crate::error::{Context, Error, Result};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Variants {
    pub subgroups: bool,
    pub f16: bool,
    pub packed_dot: bool,
    /// Inner loops may be unrolled.
    pub unroll: bool,
}

const PREFILL: TrialStep = TrialStep::prefill(128);

/// Each one's name, and the steps on which it has an effect.
const VARIANTS: [(&str, &[TrialStep]); 4] = [
    ("subgroups", &[TrialStep::DECODE]),
    ("f16", &[PREFILL]),
    ("packed-dot", &[TrialStep::DECODE]),
    ("unroll", &[TrialStep::DECODE, PREFILL]),
];

impl Variants {
    fn from_flags([subgroups, f16, packed_dot, unroll]: [bool; 4]) -> Self {
        Self { subgroups, f16, packed_dot, unroll }
    }

    fn flags(self) -> [bool; 4] {
        [self.subgroups, self.f16, self.packed_dot, self.unroll]
    }

    fn names(self) -> Vec<&'static str> {
        VARIANTS.iter().zip(self.flags()).filter(|(_, used)| *used).map(|(variant, _)| variant.0).collect()
    }

    /// All that a device with these features can use.
    pub fn possible(features: wgpu::Features) -> Self {
        Self {
            subgroups: features.contains(wgpu::Features::SUBGROUP),
            f16: features.contains(wgpu::Features::SHADER_F16),
            packed_dot: true,
            unroll: true,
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
        let mut flags = [false; VARIANTS.len()];
        for name in list.split(',').map(str::trim).filter(|name| !["none", ""].contains(name)) {
            let unknown =
                || format!("SEGNO_WGPU_VARIANTS has {name:?}: use subgroups, f16, packed-dot, unroll or none");
            flags[VARIANTS.iter().position(|variant| variant.0 == name).context(unknown)?] = true;
        }
        Ok(Self::from_flags(flags))
    }
}
