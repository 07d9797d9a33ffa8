//! Runs a whole model against recorded log-probabilities: `NAME.gguf` against the `NAME.json` beside it.

use std::path::Path;

use crate::Token;
use crate::backend::sequences::Sequences;
use crate::backend::{Backend, Device, Limits};
use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::models::{Model, choose_rope_factors};
use crate::program::{CacheType, Step};

/// How a prompt is divided into steps.
#[derive(Debug, Clone, Copy)]
pub enum Feed {
    Whole,
    OddChunks,
    TokenByToken,
    /// In chunks, between two other sequences.
    Batched,
}

impl Feed {
    pub const ALL: [Self; 4] = [Self::Whole, Self::OddChunks, Self::TokenByToken, Self::Batched];

    fn chunks(self) -> &'static [usize] {
        match self {
            Self::Whole => &[usize::MAX],
            Self::OddChunks => &[37, 1, 67, 5, 19],
            Self::TokenByToken => &[1],
            Self::Batched => &[61, 1, 1, 43],
        }
    }
}

#[derive(serde::Deserialize)]
pub struct Recorded {
    pub tokens: Vec<Token>,
    pub positions: Vec<usize>,
    /// For each of `positions`, the log-probabilities of the token after it.
    #[serde(default)]
    pub logprobs: Vec<Vec<f32>>,
    /// In their place, only the likeliest tokens and theirs.
    #[serde(default)]
    top_ids: Vec<Vec<usize>>,
    #[serde(default)]
    top_logprobs: Vec<Vec<f32>>,
    /// How many positions may be off, in a model where rounding can change which experts run.
    #[serde(default)]
    may_miss: usize,
    /// The bound on the error in each position's ten likeliest tokens.
    pub tolerance: f32,
}

/// A model loaded on a device, with room for one prompt and two neighbours.
pub struct Trial {
    backend: Box<dyn Backend>,
    sequences: Sequences,
    vocabulary: usize,
}

impl Trial {
    pub fn new(device: &dyn Device, path: &Path, length: usize, outputs: usize) -> Result<Self> {
        let mut gguf = Gguf::open(path)?;
        choose_rope_factors(&mut gguf, length)?;
        let program = Model::new(&gguf)?.program;
        let sequences = Sequences::new(&program.cache, 3, length, 1);
        let limits = Limits { poison: true, ..sequences.limits(length + 8, outputs + 1, CacheType::F16) };
        Ok(Self { backend: device.load(&program, &limits)?, sequences, vocabulary: program.output_width() })
    }

    /// The log-probabilities after each of `positions`, which ascend.
    pub fn logprobs(&mut self, tokens: &[Token], positions: &[usize], feed: Feed) -> Result<Vec<Vec<f32>>> {
        for sequence in 0..3 {
            self.sequences.rewind(sequence, 0);
        }
        let mut rest = tokens;
        let mut chunks = feed.chunks().iter().cycle();
        let mut found = Vec::new();
        while let Some((chunk, after)) =
            chunks.next().filter(|_| !rest.is_empty()).map(|&n| rest.split_at(n.min(rest.len())))
        {
            let start = tokens.len() - rest.len();
            let mut step = Step::default();
            let neighbours = usize::from(matches!(feed, Feed::Batched));
            if neighbours > 0 {
                self.sequences.extend(&mut step, 0, &tokens[tokens.len() - chunk.len().min(7)..], 1);
            }
            let wanted = positions.iter().filter(|&&position| (start..start + chunk.len()).contains(&position));
            step.outputs.extend(wanted.map(|position| (step.tokens.len() + position - start) as u32));
            self.sequences.extend(&mut step, 1, chunk, 0);
            if neighbours > 0 {
                self.sequences.extend(&mut step, 2, &chunk[..1], 0);
            }
            found.extend(self.backend.run(&step)?.chunks(self.vocabulary).skip(neighbours).map(log_softmax));
            rest = after;
        }
        Ok(found)
    }
}

pub fn log_softmax(logits: &[f32]) -> Vec<f32> {
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
    logits.iter().map(|logit| logit - max - total.ln() as f32).collect()
}

impl Recorded {
    pub fn beside(model: &Path) -> Result<Self> {
        let path = model.with_extension("json");
        let text = std::fs::read(&path).context(|| format!("cannot read {}", path.display()))?;
        serde_json::from_slice(&text).context(|| format!("{} holds no recorded log-probabilities", path.display()))
    }

    /// For each position, its ten likeliest tokens with their log-probabilities.
    fn likeliest(&self) -> Vec<Vec<(usize, f32)>> {
        let best = |logprobs: &Vec<f32>| {
            let mut all: Vec<_> = logprobs.iter().copied().enumerate().collect();
            all.sort_by(|a, b| b.1.total_cmp(&a.1));
            all.truncate(10);
            all
        };
        let listed = self.top_ids.iter().zip(&self.top_logprobs);
        let listed = listed.map(|(ids, logprobs)| ids.iter().copied().zip(logprobs.iter().copied()).collect());
        self.logprobs.iter().map(best).chain(listed).collect()
    }

    /// The worst error as a share of the tolerance, or why the model fails.
    pub fn run(&self, trial: &mut Trial, feed: Feed) -> Result<f32> {
        let likeliest = self.likeliest();
        let mut named = self.tokens.iter().map(|token| token.0 as usize).chain(self.top_ids.concat());
        let whole = self.logprobs.iter().all(|row| row.len() == trial.vocabulary);
        ensure!(whole && named.all(|token| token < trial.vocabulary), "the record is of another model's vocabulary");
        let found = trial.logprobs(&self.tokens, &self.positions, feed)?;
        ensure!(found.len() == likeliest.len(), "{} outputs for {} positions", found.len(), likeliest.len());
        let mut worst = 0.0_f32;
        let mut missed = 0;
        for ((found, likeliest), position) in found.iter().zip(likeliest).zip(&self.positions) {
            let share = |&(token, expected): &(usize, f32)| (found[token] - expected).abs() / self.tolerance;
            let Some(&furthest) = likeliest.iter().max_by(|a, b| share(a).total_cmp(&share(b))) else { continue };
            if share(&furthest) <= 1.0 {
                worst = worst.max(share(&furthest));
                continue;
            }
            missed += 1;
            let (token, expected) = furthest;
            let may_miss = missed <= self.may_miss && found[token].is_finite();
            ensure!(may_miss, "position {position}: log-probability {} where {expected} is expected", found[token]);
        }
        Ok(worst)
    }
}

/// Every model in a folder that has a record beside it.
pub fn recorded_models(folder: &Path) -> Result<Vec<std::path::PathBuf>> {
    let entries = std::fs::read_dir(folder).context(|| format!("cannot list {}", folder.display()))?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|kind| kind == "gguf") && path.with_extension("json").exists());
    paths.sort();
    ensure!(!paths.is_empty(), "{} has no NAME.gguf with a NAME.json beside it", folder.display());
    Ok(paths)
}
