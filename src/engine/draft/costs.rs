//! What a step takes for each number of rows, learnt from the steps that are run anyway.
//!
//! Times drift with the length of the context and with whatever else the machine does. So a time is a `level`, which
//! follows every step, times a factor for the rows, which is learnt only where one step's rows differ from the last's.

use std::collections::BTreeMap;

/// A further row's share of a step, until something is known.
const USUAL_ROW: f64 = 0.1;
/// The most that one step's time counts as being off, as a logarithm.
const MOST_SURPRISE: f64 = 0.4;
const LEVEL_GAIN: f64 = 0.3;
const LEAST_FACTOR_GAIN: f64 = 0.15;
/// A factor that has not been seen for so many steps is given the benefit of the doubt, so that it is tried again.
const STALE_STEPS: u64 = 128;
const DOUBT: f64 = 0.9;

struct Factor {
    value: f64,
    samples: u32,
    last_step: u64,
}

#[derive(Default)]
pub struct StepCosts {
    level: f64,
    factors: BTreeMap<usize, Factor>,
    last_rows: usize,
    steps: u64,
}

impl StepCosts {
    pub fn knows(&self, rows: usize) -> bool {
        self.factors.contains_key(&rows)
    }

    /// It never falls as rows are added.
    pub fn seconds(&self, rows: usize) -> f64 {
        let larger = self.factors.range(rows..).map(|(_, factor)| factor.value);
        self.level * larger.fold(self.interpolate(rows), f64::min)
    }

    fn interpolate(&self, rows: usize) -> f64 {
        let point = |(&rows, factor): (&usize, &Factor)| (rows as f64, factor.value);
        let below = self.factors.range(..=rows).next_back().map(point);
        let above = self.factors.range(rows..).next().map(point);
        let rows = rows as f64;
        match (below, above) {
            (Some(below), Some(above)) if below.0 < above.0 => {
                below.1 + (above.1 - below.1) * (rows - below.0) / (above.0 - below.0)
            }
            (Some(below), _) => {
                let first = self.factors.iter().next().map_or(below, point);
                let slope =
                    if first.0 < below.0 { (below.1 - first.1) / (below.0 - first.0) } else { USUAL_ROW * below.1 };
                below.1 + slope.max(0.0) * (rows - below.0)
            }
            (None, Some(above)) => above.1 / (1.0 + USUAL_ROW * (above.0 - rows)),
            (None, None) => 1.0,
        }
    }

    pub fn note(&mut self, rows: usize, seconds: f64) {
        if self.factors.is_empty() {
            self.level = seconds;
        }
        self.steps += 1;
        let value = self.interpolate(rows);
        let factor = self.factors.entry(rows).or_insert(Factor { value, samples: 0, last_step: 0 });
        let error = (seconds.max(1e-9) / (self.level.max(1e-9) * factor.value)).ln();
        // The first step of a shape may also have had to prepare it, but then little is known to expect.
        let most = if factor.samples == 0 { 2.0 * MOST_SURPRISE } else { MOST_SURPRISE };
        let surprise = error.clamp(-most, most);
        let mut gain = 0.0;
        if rows != self.last_rows {
            factor.samples += 1;
            gain = (1.0 / f64::from(factor.samples)).max(LEAST_FACTOR_GAIN);
            factor.value *= (gain * surprise).exp();
        }
        factor.last_step = self.steps;
        self.level *= (LEVEL_GAIN * (1.0 - gain) * surprise).exp();
        self.last_rows = rows;

        let least = self.factors.values().next().map_or(1.0, |factor| factor.value);
        for factor in self.factors.values_mut().filter(|factor| factor.last_step + STALE_STEPS <= self.steps) {
            factor.value = least + (factor.value - least) * DOUBT;
            factor.last_step = self.steps;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four rows come almost for free, and each further one costs a quarter.
    fn shape(rows: usize) -> f64 {
        (1.0 + 0.05 * (rows - 1) as f64).max(0.25 * rows as f64)
    }

    #[test]
    fn ratios_are_learnt_through_noise_and_drift() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut costs = StepCosts::default();
        for step in 0..600 {
            let rows = [1, 1, 3, 8, 20][rng.usize(..5)];
            let hiccup = if rng.u8(..50) == 0 { 10.0 } else { 1.0 };
            costs.note(rows, 0.02 * (1.0 + step as f64 / 300.0) * shape(rows) * (0.9 + 0.2 * rng.f64()) * hiccup);
        }
        for rows in [3, 8, 14, 20] {
            let ratio = costs.seconds(rows) / costs.seconds(1) / shape(rows);
            assert!((0.85..1.15).contains(&ratio), "{rows}: {ratio}");
        }
    }

    #[test]
    fn a_size_that_was_once_slow_looks_worth_trying_again() {
        let mut costs = StepCosts::default();
        costs.note(1, 0.01);
        costs.note(4, 1.0);
        assert!(costs.seconds(4) > 2.5 * costs.seconds(1));
        for _ in 0..5000 {
            costs.note(1, 0.01);
        }
        assert!(costs.seconds(4) < 1.5 * costs.seconds(1));
    }
}
