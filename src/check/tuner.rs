//! Chooses among a device's candidates, at the shapes of the first layers of the model that it is to run.
//!
//! One setting is tried after another. A candidate's results are compared with the plain ones' before it is timed.

use std::fmt;
use std::time::{Duration, Instant};

use super::excerpt::randomise;
use super::random::{Random, fill_pools};
use super::row_difference;
use crate::Token;
use crate::backend::sequences::Sequences;
use crate::backend::tuning::{Setting, TrialStep, Tuning};
use crate::backend::{Backend, Device, Limits};
use crate::error::{Result, ensure};
use crate::program::{CacheType, Embed, Lookup, OpKind, Program, Step};

/// Several times a GPU's last cache, so that a trial reads its weights from memory as a whole model does.
const SAMPLE_BYTES: usize = 256 << 20;
/// Rounding errors grow from layer to layer, until no comparison would tell them from a fault.
pub const SAMPLE_LAYERS: usize = 8;
/// Rounding activations in another way moves the last of those layers by up to 4%.
const MOST_DIFFERENCE: f32 = 0.1;
/// A step of one row is compared on several tokens, since rounding may send any one of them to another expert.
const COMPARED_ROWS: usize = 5;
/// A candidate must save this share of the time, so that noise does not choose.
const MARGIN: f64 = 0.01;
/// On a device that takes longer for one token of the sample, tuning would hold up the start.
const SLOWEST_TOKEN: Duration = Duration::from_millis(150);
/// A setting's candidates are timed in turns, until there have been so many or they have taken so long.
const ROUNDS: usize = 15;
const SETTING_BUDGET: Duration = Duration::from_secs(1);

pub struct Outcome {
    pub setting: &'static str,
    pub candidate: String,
    /// Why it was dropped, if it was.
    pub result: Result<Measurement>,
}

pub struct Measurement {
    /// From the plain candidates' results, as a share of them.
    pub difference: f32,
    /// The shortest time of each trial.
    pub times: Vec<(TrialStep, Duration)>,
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let time = |(trial, time): &(TrialStep, Duration)| format!("{trial}: {:.1} µs", time.as_secs_f64() * 1e6);
        f.write_str(&self.times.iter().map(time).collect::<Vec<_>>().join(", "))
    }
}

/// The first layers, enough of them to outgrow a cache and to include attention, but at most `most`, with random weights.
fn sample(program: &Program, most: usize) -> Program {
    let first = program.ops.iter().map(|op| op.layer).min().unwrap_or(0);
    let mut bytes = 0;
    let mut attends = program.cache.layers.is_empty();
    let mut end = first;
    while end < first + most && (bytes < SAMPLE_BYTES || !attends) {
        for op in program.ops.iter().filter(|op| op.layer == end && !matches!(op.kind, OpKind::Embed(_))) {
            bytes += op.kind.weights().iter().map(|weight| weight.bytes()).sum::<usize>();
            attends |= matches!(op.kind, OpKind::Attend(_));
        }
        end += 1;
    }
    let mut sample = program.stages(|op| usize::from(op.layer >= end)).swap_remove(0).program;
    // Through trained weights, two sound ways of rounding end 8% apart. Random ones take the same time.
    let mut random = Random::new(0);
    for op in sample.ops.iter_mut().filter(|op| !matches!(op.kind, OpKind::Embed(_))) {
        randomise(&mut op.kind, &mut random);
    }
    sample
}

pub struct Tuner<'a> {
    device: &'a dyn Device,
    settings: &'a [Setting],
    sample: Program,
    limits: Limits,
    /// The sample under each tuning that is being tried; only one if the backend can be retuned.
    loaded: Vec<(Tuning, Box<dyn Backend>)>,
}

impl<'a> Tuner<'a> {
    pub fn new(device: &'a dyn Device, settings: &'a [Setting], program: &Program, layers: usize) -> Self {
        let sample = sample(program, layers);
        let trials = || settings.iter().flat_map(|setting| &setting.trials).chain([&TrialStep::DECODE]);
        let most = |size: fn(&TrialStep) -> usize| trials().map(size).fold(1, usize::max);
        // The last sequence is for prefill, which would overwrite what the others attend to.
        let count = most(|trial| trial.sequences) + 1;
        let sequences = Sequences::new(&sample.cache, count, most(|trial| trial.depth + trial.rows), 0);
        let rows = most(|trial| trial.sequences * trial.rows);
        let limits = sequences.limits(rows, count.max(COMPARED_ROWS), CacheType::F16);
        Self { device, settings, sample, limits, loaded: Vec::new() }
    }

    fn step(&self, trial: TrialStep, seed: u64) -> Step {
        let Self { sample, limits, .. } = self;
        let tables =
            sample.ops.iter().filter(|op| matches!(op.kind, OpKind::Embed(Embed { index: Lookup::Token, .. })));
        let vocabulary = tables.map(|op| op.kind.weights()[0].rows as u32).min().unwrap_or(1);
        let mut sequences = Sequences::new(&sample.cache, limits.max_spans, limits.max_cells, 0);
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut step = Step::default();
        let first = if trial.rows > 1 { limits.max_spans - trial.sequences } else { 0 };
        for sequence in first..first + trial.sequences {
            let tokens: Vec<_> = (0..trial.rows).map(|_| Token(rng.u32(..vocabulary))).collect();
            sequences.rewind(sequence, trial.depth);
            sequences.extend(&mut step, sequence, &tokens, trial.rows.min(COMPARED_ROWS));
        }
        step.make_up_inputs(sample, || rng.f32() - 0.5);
        step
    }

    fn backend(&mut self, tuning: &Tuning) -> Result<&mut dyn Backend> {
        let mut at = self.loaded.iter().position(|(known, _)| known == tuning);
        if at.is_none()
            && let Some((known, backend)) = self.loaded.first_mut()
            && backend.retune(tuning)?
        {
            *known = tuning.clone();
            at = Some(0);
        }
        if at.is_none() {
            let mut backend = self.device.tuned(tuning)?.load(&self.sample, &self.limits)?;
            fill_pools(&mut *backend, &self.sample, &self.limits, 3)?;
            self.loaded.push((tuning.clone(), backend));
        }
        let at = at.unwrap_or(self.loaded.len() - 1);
        Ok(&mut *self.loaded[at].1)
    }

    fn results(&mut self, tuning: &Tuning, trial: TrialStep) -> Result<Vec<f32>> {
        let mut results = Vec::new();
        for seed in 0..COMPARED_ROWS.div_ceil(trial.sequences * trial.rows) {
            let step = self.step(trial, seed as u64);
            results.extend_from_slice(self.backend(tuning)?.run(&step)?);
        }
        Ok(results)
    }

    /// On the device's own clock, or on the host's if it has none.
    fn time(&mut self, tuning: &Tuning, trial: TrialStep) -> Result<Duration> {
        let step = self.step(trial, 0);
        let whole = [0, self.sample.ops.len()];
        let backend = self.backend(tuning)?;
        if let Ok(times) = backend.profile(&step, &whole) {
            return Ok(times[0]);
        }
        let start = Instant::now();
        backend.run(&step)?;
        Ok(start.elapsed())
    }

    /// Whether tuning would take too long for a start.
    pub fn is_slow(&mut self) -> Result<bool> {
        let plain = Tuning::plain(self.settings);
        // The very first step also wakes the device.
        Ok(self.time(&plain, TrialStep::DECODE)? > SLOWEST_TOKEN
            && self.time(&plain, TrialStep::DECODE)? > SLOWEST_TOKEN)
    }

    /// The winners, and what became of every candidate. It fails only if the plain ones cannot run at all.
    pub fn run(mut self) -> Result<(Tuning, Vec<Outcome>)> {
        let mut best = Tuning::plain(self.settings);
        let mut plain: Vec<(TrialStep, Vec<f32>)> = Vec::new();
        for &trial in self.settings.iter().flat_map(|setting| &setting.trials) {
            if plain.iter().all(|known| known.0 != trial) {
                plain.push((trial, self.results(&best, trial)?));
            }
        }
        let mut outcomes = Vec::new();
        for setting in self.settings {
            let tried = self.try_candidates(setting, &best, &plain);
            if let Some(winner) = winner(&tried) {
                best = best.with(setting.name, winner);
            }
            outcomes.extend(tried);
            if self.loaded.len() > 1 {
                self.loaded.retain(|(tuning, _)| *tuning == best);
            }
        }
        Ok((best, outcomes))
    }

    fn try_candidates(&mut self, setting: &Setting, best: &Tuning, plain: &[(TrialStep, Vec<f32>)]) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        for candidate in &setting.candidates {
            let tuning = best.with(setting.name, candidate);
            let times = setting.trials.iter().map(|&trial| (trial, Duration::MAX)).collect();
            let difference = self.compare(&tuning, setting, plain);
            let result = difference.map(|difference| Measurement { difference, times });
            outcomes.push(Outcome { setting: setting.name, candidate: candidate.clone(), result });
        }
        // They take turns, so that a clock that is still rising favours none.
        let mut spent = Duration::ZERO;
        for _ in 0..ROUNDS {
            for Outcome { candidate, result, .. } in &mut outcomes {
                let Ok(measurement) = result else { continue };
                match self.time_again(&best.with(setting.name, candidate), measurement) {
                    Ok(taken) => spent += taken,
                    Err(error) => *result = Err(error),
                }
            }
            if spent > SETTING_BUDGET {
                break;
            }
        }
        outcomes
    }

    fn compare(&mut self, tuning: &Tuning, setting: &Setting, plain: &[(TrialStep, Vec<f32>)]) -> Result<f32> {
        let mut worst = 0.0_f32;
        for (trial, expected) in plain.iter().filter(|(trial, _)| setting.trials.contains(trial)) {
            let found = self.results(tuning, *trial)?;
            ensure!(
                !setting.same_bits || found == *expected,
                "in {trial} its results have other bits than the plain ones"
            );
            let difference = row_difference(&found, expected, self.sample.output_width());
            let percent = 100.0 * difference;
            ensure!(
                difference <= MOST_DIFFERENCE,
                "in {trial} its results differ from the plain ones by {percent:.1}%"
            );
            worst = worst.max(difference);
        }
        Ok(worst)
    }

    /// Gives the time that this took.
    fn time_again(&mut self, tuning: &Tuning, measurement: &mut Measurement) -> Result<Duration> {
        let mut taken = Duration::ZERO;
        for (trial, shortest) in &mut measurement.times {
            let time = self.time(tuning, *trial)?;
            *shortest = time.min(*shortest);
            taken += time;
        }
        Ok(taken)
    }
}

/// By the geometric mean of its times, so that each trial counts alike.
fn winner(outcomes: &[Outcome]) -> Option<&str> {
    let score = |index: usize| {
        let times = &outcomes[index].result.as_ref().ok()?.times;
        let logarithm = times.iter().map(|(_, time)| time.as_secs_f64().ln()).sum::<f64>() / times.len() as f64;
        Some((index, logarithm.exp() * if index == 0 { 1.0 - MARGIN } else { 1.0 }))
    };
    let (index, _) = (0..outcomes.len()).filter_map(score).min_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(&outcomes[index].candidate)
}
