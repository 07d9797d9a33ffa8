//! Launch shapes that depend on the card. The first start of a model on a card times whole steps with each candidate,
//! and keeps the winners in a file in the user's cache folder.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{Context, Error, Result};

#[derive(Debug, Clone, Copy)]
pub enum Knob {
    /// `matvec` blocks on a multiprocessor, which share its 1024 threads.
    MatvecBlocks,
    /// How much of the next matrix a launch asks for as it ends.
    AheadKib,
    /// Items that each warp of `attend_decode` takes before the cells are split further.
    AttendPasses,
    /// The warps that `skinny` aims to give a multiprocessor.
    SkinnyWarps,
    /// The warps for each multiprocessor from which `gemm` takes over from `skinny`.
    GemmFrom,
    /// The warps of a `gemm` block, where the matrix has enough rows.
    GemmWarps,
}

/// The step that shows a knob's effect.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Trial {
    pub sequences: usize,
    pub rows: usize,
    pub depth: usize,
}

const DECODE: Trial = Trial { sequences: 1, rows: 1, depth: 400 };

/// In the order of [`Knob`]: its name, its candidates with the default first, and its trial.
const KNOBS: [(&str, &[usize], Trial); 6] = [
    ("matvec_blocks", &[1, 2], DECODE),
    ("ahead_kib", &[0, 2048, 6144, 12_288], DECODE),
    ("attend_passes", &[1, 2, 4], DECODE),
    ("skinny_warps", &[16, 8, 32], Trial { sequences: 8, ..DECODE }),
    ("gemm_from", &[2, 1, 4], Trial { sequences: 1, rows: 128, depth: 0 }),
    ("gemm_warps", &[8, 4], Trial { sequences: 1, rows: 512, depth: 0 }),
];

/// A candidate must save this share of the time, so that noise does not choose.
const MARGIN: f64 = 0.01;
/// On a device that takes longer for one token, the measurement would not be short.
const SLOWEST_TOKEN: Duration = Duration::from_millis(150);
/// Trials of one knob stop once they have taken this long.
const KNOB_BUDGET: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tuning([usize; KNOBS.len()]);

impl Default for Tuning {
    fn default() -> Self {
        Self(KNOBS.map(|knob| knob.1[0]))
    }
}

impl std::ops::Index<Knob> for Tuning {
    type Output = usize;

    fn index(&self, knob: Knob) -> &usize {
        &self.0[knob as usize]
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let settings = KNOBS.iter().zip(self.0).map(|(knob, value)| format!("{}={value}", knob.0));
        f.write_str(&settings.collect::<Vec<_>>().join(","))
    }
}

impl FromStr for Tuning {
    type Err = Error;

    /// `default`, or the settings that differ from it.
    fn from_str(text: &str) -> Result<Self> {
        let mut tuning = Self::default();
        for setting in text.split(',').map(str::trim).filter(|&setting| setting != "default") {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            let at = KNOBS.iter().position(|knob| knob.0 == name);
            let at = at.context(|| format!("there is no launch shape {name:?}: the default is {}", Self::default()))?;
            let value = value.parse().ok().filter(|value| KNOBS[at].1.contains(value));
            tuning.0[at] = value.context(|| format!("{name} must be one of {:?}", KNOBS[at].1))?;
        }
        Ok(tuning)
    }
}

impl Tuning {
    /// What `file` remembers, or else what `time` finds fastest, which is then remembered.
    pub fn recall_or_measure(file: Option<&Path>, time: impl FnMut(Self, Trial) -> Result<Duration>) -> Result<Self> {
        if let Some(known) = file.and_then(|file| std::fs::read_to_string(file).ok()?.parse().ok()) {
            return Ok(known);
        }
        let tuning = Self::measure(time)?;
        tracing::info!("launch shapes for this card: {tuning}");
        if let Some((file, folder)) = file.zip(file.and_then(Path::parent))
            && let Err(error) =
                std::fs::create_dir_all(folder).and_then(|()| std::fs::write(file, format!("{tuning}\n")))
        {
            tracing::warn!("cannot write {}, so the next start measures again: {error}", file.display());
        }
        Ok(tuning)
    }

    /// One knob after another. Candidates take turns, so that a clock that is still rising favours none.
    fn measure(mut time: impl FnMut(Self, Trial) -> Result<Duration>) -> Result<Self> {
        let mut best = Self::default();
        // The very first step also wakes the card.
        if time(best, DECODE)? > SLOWEST_TOKEN && time(best, DECODE)? > SLOWEST_TOKEN {
            return Ok(best);
        }
        for (at, &(_, candidates, trial)) in KNOBS.iter().enumerate() {
            let (mut shortest, mut spent) = (vec![Duration::MAX; candidates.len()], Duration::ZERO);
            for _ in 0..if trial.rows == 1 { 7 } else { 3 } {
                for (&candidate, shortest) in candidates.iter().zip(&mut shortest) {
                    best.0[at] = candidate;
                    let taken = time(best, trial)?;
                    (*shortest, spent) = (taken.min(*shortest), spent + taken);
                }
                if spent > KNOB_BUDGET {
                    break;
                }
            }
            shortest[0] = shortest[0].mul_f64(1.0 - MARGIN);
            best.0[at] = candidates[(0..candidates.len()).min_by_key(|&index| shortest[index]).unwrap_or(0)];
        }
        Ok(best)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A card that likes two blocks and 6 MiB, and gains too little from small GEMM blocks.
    fn card(tuning: Tuning, _: Trial) -> Result<Duration> {
        let gains = [
            (Knob::MatvecBlocks, 2, 50),
            (Knob::AheadKib, 6144, 90),
            (Knob::AheadKib, 2048, 30),
            (Knob::GemmWarps, 4, 3),
        ];
        let gained: u64 = gains.iter().filter(|gain| tuning[gain.0] == gain.1).map(|gain| gain.2).sum();
        Ok(Duration::from_micros(1000 - gained))
    }

    #[test]
    fn the_fastest_shapes_are_chosen_once_and_remembered() {
        let folder = tempfile::tempdir().unwrap();
        let (file, expected) = (folder.path().join("cuda/card"), "matvec_blocks=2,ahead_kib=6144".parse().unwrap());
        assert_eq!(Tuning::recall_or_measure(Some(&file), card).unwrap(), expected);
        assert_eq!(Tuning::recall_or_measure(Some(&file), |_, _| panic!("measured again")).unwrap(), expected);
        for damaged in ["", "matvec_blocks=0", "ahead_kib=61"] {
            std::fs::write(&file, damaged).unwrap();
            assert_eq!(Tuning::recall_or_measure(Some(&file), card).unwrap(), expected);
        }
    }

    #[test]
    fn a_slow_device_is_not_kept_waiting() {
        let mut steps = 0;
        let tuning = Tuning::measure(|_, _| {
            steps += 1;
            Ok(Duration::from_secs(1))
        });
        assert_eq!((tuning.unwrap(), steps), (Tuning::default(), 2));
    }
}
