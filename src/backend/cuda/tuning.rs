//! Launch shapes that depend on the card, and so are left to the tuner.

use super::driver::Card;
use crate::backend::tuning::{Setting, TrialStep, Tuning};
use crate::error::{Context, Result, ensure};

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
    /// The tokens in a tile of prefill. 128 takes `gemm_wide` in place of `gemm` where it serves.
    GemmTokens,
    /// The warps for each multiprocessor from which `gemm` takes over from `skinny`.
    GemmFrom,
    /// The warps of a `gemm` block, where the matrix has enough rows.
    GemmWarps,
    /// Whether a decode kernel starts while the one before it runs.
    DependentLaunch,
    /// Whether `gemm_wgmma` takes the place of `gemm` where it serves.
    Wgmma,
}

/// The tuner tries the knobs before this one. A comparison can miss a race in the others, so the user must ask for them.
const FIRST_OPT_IN: Knob = Knob::DependentLaunch;

/// In the order of [`Knob`]: its name, its candidates with the default first, and its trial.
const KNOBS: [(&str, &[usize], TrialStep); 9] = [
    ("matvec_blocks", &[1, 2], TrialStep::DECODE),
    ("ahead_kib", &[0, 2048, 6144, 12_288], TrialStep::DECODE),
    ("attend_passes", &[1, 2, 4], TrialStep::DECODE),
    ("skinny_warps", &[16, 8, 32], TrialStep { sequences: 16, ..TrialStep::DECODE }),
    ("gemm_tokens", &[64, 128], TrialStep::prefill(512)),
    ("gemm_from", &[2, 1, 4], TrialStep::prefill(128)),
    ("gemm_warps", &[8, 4], TrialStep::prefill(512)),
    ("dependent_launch", &[0, 1], TrialStep::DECODE),
    ("wgmma", &[0, 1], TrialStep::prefill(512)),
];

pub fn settings() -> Vec<Setting> {
    let setting = |(name, candidates, trial): (_, &[usize], _)| Setting {
        same_bits: false,
        name,
        candidates: candidates.iter().map(usize::to_string).collect(),
        trials: vec![trial],
    };
    KNOBS.into_iter().take(FIRST_OPT_IN as usize).map(setting).collect()
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LaunchShapes([usize; KNOBS.len()]);

impl Default for LaunchShapes {
    fn default() -> Self {
        Self(KNOBS.map(|knob| knob.1[0]))
    }
}

impl std::ops::Index<Knob> for LaunchShapes {
    type Output = usize;

    fn index(&self, knob: Knob) -> &usize {
        &self.0[knob as usize]
    }
}

impl LaunchShapes {
    /// The defaults, but for what `tuning` chooses.
    pub fn new(tuning: &Tuning) -> Result<Self> {
        let mut shapes = Self::default();
        for (name, value) in tuning.iter() {
            let unknown = || format!("there is no launch shape {name:?}: the default is {}", Self::default().tuning());
            let at = KNOBS.iter().position(|knob| knob.0 == name).context(unknown)?;
            let candidates = KNOBS[at].1;
            let value = value.parse().ok().filter(|value| candidates.contains(value));
            shapes.0[at] = value.context(|| format!("{name} must be one of {candidates:?}"))?;
        }
        Ok(shapes)
    }

    pub fn is_on(&self, knob: Knob) -> bool {
        self[knob] == 1
    }

    /// What a launch may take of a multiprocessor's `whole`. A dependent one leaves half for its successor.
    pub fn share_of(&self, whole: usize) -> usize {
        if self.is_on(Knob::DependentLaunch) { (whole / 2).max(1) } else { whole }
    }

    pub fn ensure_supported(&self, card: &Card) -> Result<()> {
        let (major, minor) = card.capability;
        let has = format!("{} has {major}.{minor}", card.name);
        ensure!(
            !self.is_on(Knob::DependentLaunch) || major >= 9,
            "dependent_launch needs compute capability 9.0 or later, and {has}"
        );
        ensure!(
            !self.is_on(Knob::Wgmma) || card.capability == (9, 0),
            "wgmma needs compute capability 9.0 (Hopper), and {has}"
        );
        Ok(())
    }

    pub fn tuning(&self) -> Tuning {
        KNOBS.iter().map(|knob| knob.0).zip(self.0).collect()
    }
}
