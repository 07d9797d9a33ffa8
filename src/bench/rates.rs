//! Prefill and decode rates, measured as llama-bench measures them.

use std::ops::Range;
use std::time::Instant;

use crate::Token;
use crate::backend::Backend;
use crate::backend::sequences::Sequences;
use crate::error::Result;
use crate::program::{Step, Want};

/// As llama-bench names a test.
pub fn test_name(prompt: usize, generated: usize, depth: usize, sequences: usize) -> String {
    let mut name = match (prompt, generated) {
        (_, 0) => format!("pp{prompt}"),
        (0, _) => format!("tg{generated}"),
        _ => format!("pp{prompt}+tg{generated}"),
    };
    if sequences > 1 {
        name += &format!(" x {sequences}");
    }
    if depth > 0 {
        name += &format!(" @ d{depth}");
    }
    name
}

/// Feeds random tokens to a loaded model.
pub struct Feeder {
    pub backend: Box<dyn Backend>,
    pub top_k: usize,
    sequences: Sequences,
    vocabulary: u32,
    rng: fastrand::Rng,
}

impl Feeder {
    pub fn new(backend: Box<dyn Backend>, sequences: Sequences, vocabulary: usize) -> Self {
        Self { backend, top_k: 0, sequences, vocabulary: vocabulary as u32, rng: fastrand::Rng::with_seed(0) }
    }

    /// A step of `rows` for each of some sequences, which are first cut back to `depth`.
    pub fn step(&mut self, sequences: Range<usize>, depth: usize, rows: usize, outputs: usize) -> Step {
        let mut step = Step::default();
        for sequence in sequences {
            let tokens: Vec<_> = (0..rows).map(|_| Token(self.rng.u32(..self.vocabulary))).collect();
            self.sequences.rewind(sequence, depth);
            self.sequences.extend(&mut step, sequence, &tokens, outputs);
        }
        if self.top_k > 0 {
            step.want_of_all(Want::Shortlist(self.top_k));
        }
        step
    }

    /// Feeds tokens in steps of `rows`. Only decode steps and the last step of a prompt ask for logits.
    pub fn feed(&mut self, sequences: Range<usize>, depth: usize, count: usize, rows: usize) -> Result<()> {
        for done in (0..count).step_by(rows) {
            let outputs = usize::from(rows == 1 || done + rows >= count);
            let step = self.step(sequences.clone(), depth + done, rows.min(count - done), outputs);
            self.backend.run(&step)?;
        }
        Ok(())
    }

    /// Tokens a second in each of `runs` that start at `depth`, after one untimed step.
    pub fn time(&mut self, sequences: usize, depth: usize, count: usize, rows: usize, runs: u32) -> Result<Vec<f64>> {
        self.feed(0..sequences, depth, count.min(rows), rows)?;
        let mut rates = Vec::new();
        for _ in 0..runs {
            let start = Instant::now();
            self.feed(0..sequences, depth, count, rows)?;
            rates.push((sequences * count) as f64 / start.elapsed().as_secs_f64());
        }
        Ok(rates)
    }
}
