//! How many rows of prompts go beside decoding sequences, whose clients wait for the whole step.
//!
//! A GPU computes a hundred more rows almost for nothing, and a CPU takes thirty times as long for them. So the number
//! follows the time that steps take. A prompt that has the device to itself is not affected.

use std::time::Duration;

use crate::sched::Mix;

/// A step with prompts may take as long as this many without.
const STEPS_IN_A_GAP: u32 = 4;
/// Streams pass their tokens on no more often than this anyway.
const UNNOTICED_GAP: Duration = Duration::from_millis(25);
const LEAST_ROWS: usize = 4;
const FIRST_ROWS: usize = 16;
/// After this many steps with prompts, one without shows what decoding takes now.
const STEPS_BETWEEN_TIMINGS: u32 = 64;

pub struct PrefillBudget {
    most_rows: usize,
    rows: usize,
    /// What a step takes that only decodes, unless that has to be timed.
    decode_time: Option<Duration>,
    steps_since_timing: u32,
}

impl PrefillBudget {
    pub fn new(most_rows: usize) -> Self {
        Self { most_rows, rows: FIRST_ROWS.min(most_rows), decode_time: None, steps_since_timing: 0 }
    }

    /// For the next step.
    pub fn rows(&self) -> usize {
        if self.decode_time.is_some() { self.rows } else { 0 }
    }

    pub fn note(&mut self, mix: Mix, time: Duration) {
        if mix.decoding == 0 {
            return;
        }
        if mix.prefill == 0 {
            // One step that something else has held up must not pass for the usual.
            self.decode_time = Some(self.decode_time.map_or(time, |known| time.min(known * 5 / 4)));
            self.steps_since_timing = 0;
            return;
        }
        let Some(decode_time) = self.decode_time else { return };
        let allowed = (decode_time * STEPS_IN_A_GAP).max(UNNOTICED_GAP) - decode_time;
        let fitting = (mix.prefill as f64 * allowed.div_duration_f64(time.saturating_sub(decode_time))) as usize;
        // A prompt's short last chunk says little about a full one.
        if mix.prefill >= self.rows || fitting < mix.prefill {
            self.rows = fitting.min(2 * self.rows).max(LEAST_ROWS).min(self.most_rows);
        }
        self.steps_since_timing += 1;
        if self.steps_since_timing == STEPS_BETWEEN_TIMINGS {
            self.decode_time = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step's milliseconds during a prefill of 2,500 tokens, on a device with these costs.
    fn gaps(decode_ms: f64, row_ms: impl Fn(usize) -> f64) -> Vec<f64> {
        let mut budget = PrefillBudget::new(128);
        let mut gaps = Vec::new();
        let mut position = 0;
        while position < 2500 {
            let prefill = budget.rows();
            let gap = decode_ms + prefill as f64 * row_ms(position);
            budget.note(Mix { decoding: 1, prefill }, Duration::from_secs_f64(gap / 1e3));
            gaps.push(gap);
            position += prefill;
        }
        gaps
    }

    #[test]
    fn slow_device_keeps_gaps_to_a_few_steps_and_spends_most_of_its_time_on_the_prompt() {
        let gaps = gaps(12.0, |position| 1.5 + position as f64 / 1000.0);
        assert!(gaps.iter().all(|&gap| gap < 4.2 * 12.0), "{gaps:?}");
        assert!(12.0 * (gaps.len() as f64) < 0.3 * gaps.iter().sum::<f64>(), "{gaps:?}");
    }

    #[test]
    fn fast_device_soon_takes_whole_chunks() {
        assert!(gaps(4.0, |_| 0.05).len() <= 2500 / 128 + 5);
    }
}
