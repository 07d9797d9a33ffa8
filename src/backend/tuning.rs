//! What a device lets the tuner choose, and what was chosen.

use std::fmt;
use std::str::FromStr;

use crate::error::{Context, Error, Result};

/// A step that shows a setting's effect: `rows` tokens of each sequence, after `depth` cells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TrialStep {
    pub sequences: usize,
    pub rows: usize,
    pub depth: usize,
}

impl TrialStep {
    /// At an odd depth a recurrent state moves to its other slot, so the step can be repeated.
    pub const DECODE: Self = Self { sequences: 1, rows: 1, depth: 401 };

    pub const fn prefill(rows: usize) -> Self {
        Self { sequences: 1, rows, depth: 0 }
    }
}

impl fmt::Display for TrialStep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.rows, self.sequences) {
            (1, 1) => write!(f, "decode"),
            (1, sequences) => write!(f, "decode of {sequences}"),
            (rows, _) => write!(f, "prefill of {rows}"),
        }
    }
}

/// One choice among ways to compute the same thing.
#[derive(Debug, Clone)]
pub struct Setting {
    pub name: &'static str,
    /// The plain one comes first.
    pub candidates: Vec<String>,
    pub trials: Vec<TrialStep>,
    /// Whether a candidate is dropped if it changes any bit of a result.
    pub same_bits: bool,
}

/// A candidate for each of some settings, written `name=candidate,...`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tuning(Vec<(String, String)>);

impl Tuning {
    pub fn plain(settings: &[Setting]) -> Self {
        settings.iter().map(|setting| (setting.name, &setting.candidates[0])).collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|choice| choice.0 == name).map(|choice| choice.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, candidate)| (name.as_str(), candidate.as_str()))
    }

    /// The same, but for one of its settings.
    pub fn with(&self, setting: &str, candidate: &str) -> Self {
        self.iter().map(|(name, known)| (name, if name == setting { candidate } else { known })).collect()
    }
}

impl<N: ToString, C: ToString> FromIterator<(N, C)> for Tuning {
    fn from_iter<I: IntoIterator<Item = (N, C)>>(choices: I) -> Self {
        Self(choices.into_iter().map(|(name, candidate)| (name.to_string(), candidate.to_string())).collect())
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let choices: Vec<_> = self.iter().map(|(name, candidate)| format!("{name}={candidate}")).collect();
        f.write_str(&choices.join(","))
    }
}

impl FromStr for Tuning {
    type Err = Error;

    /// `default` chooses nothing.
    fn from_str(text: &str) -> Result<Self> {
        let choices = text.split(',').map(str::trim).filter(|&choice| choice != "default");
        choices.map(|choice| choice.split_once('=').context(|| format!("write {choice:?} as NAME=VALUE"))).collect()
    }
}
