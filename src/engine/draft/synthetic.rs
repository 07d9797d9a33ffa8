//! Drafts that are accepted by chance, to measure what an acceptance rate would gain. The output is not the model's.

use crate::Token;
use crate::error::{Result, ensure};

#[derive(Debug, Clone)]
pub enum Synthetic {
    /// The mean tokens that a step with a full draft gives, the model's own included.
    Length(f64),
    /// For each length, the probability that at least so much of a draft is accepted.
    Rates(Vec<f64>),
}

impl Synthetic {
    /// For each place in the longest draft, the chance that it is accepted if all before it were.
    pub fn chances(&self, longest: usize) -> Result<Vec<f64>> {
        ensure!(longest > 0, "--spec-synth-len and --spec-synth-rates need drafts: give -md or --spec-type");
        match self {
            Self::Length(length) => {
                let most = longest as f64 + 1.0;
                ensure!((1.0..=most).contains(length), "--spec-synth-len must be from 1 to {most}");
                let mean = |chance: f64| (0..=longest as i32).map(|count| chance.powi(count)).sum::<f64>();
                let steps = (1..=50).map(|bit| 0.5_f64.powi(bit));
                let chance = steps.fold(0.0, |low, step| if mean(low + step) <= *length { low + step } else { low });
                Ok(vec![chance; longest])
            }
            Self::Rates(rates) => {
                let pairs = || [1.0].iter().chain(rates).zip(rates);
                ensure!(
                    rates.len() == longest && pairs().all(|(before, rate)| (0.0..=*before).contains(rate)),
                    "--spec-synth-rates needs {longest} probabilities, as --spec-draft-n-max says, that never rise"
                );
                Ok(pairs().map(|(&before, rate)| if before > 0.0 { rate / before } else { 0.0 }).collect())
            }
        }
    }
}

/// Makes a token all but certain. A grammar or a ban can still rule it out.
pub fn favour(logits: &mut [f32], token: Token) {
    logits[token.0 as usize] = logits.iter().copied().fold(0.0, f32::max) + 1e4;
}

#[test]
fn chances_give_the_rates_and_the_length() {
    assert_eq!(Synthetic::Rates(vec![0.5, 0.125, 0.0, 0.0]).chances(4).unwrap(), [0.5, 0.25, 0.0, 0.0]);
    // 1 + 1/2 + 1/4
    assert_eq!(Synthetic::Length(1.75).chances(2).unwrap(), [0.5, 0.5]);
    for rates in [vec![0.5], vec![0.5, 0.6], vec![1.1, 1.0], vec![0.5, f64::NAN]] {
        assert!(Synthetic::Rates(rates).chances(2).is_err());
    }
    assert!(Synthetic::Length(3.1).chances(2).is_err() && Synthetic::Length(1.0).chances(0).is_err());
}
