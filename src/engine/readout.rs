//! What a request reads of its prompt while that is computed: each token's score, or hidden states to pool.
//!
//! Each step's share is reduced at once, so the memory taken does not depend on the vocabulary or on the step.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::Token;
use crate::backend::{Results, Summary};
use crate::error::Result;
use crate::models::{HIDDEN, Pooling};
use crate::program::{HiddenRows, Span, Step, Want};
use crate::sample::{Probs, Sampled};
use crate::sched::Watched;

/// It is set before the request's first token and before its end.
pub type Delivery<T> = Arc<OnceLock<Vec<T>>>;

pub struct Readout {
    /// The cells that are yet to be read.
    cells: Range<usize>,
    kind: Kind,
}

enum Kind {
    Scores { tokens: Vec<Token>, top: usize, scores: Vec<Sampled>, delivery: Delivery<Sampled> },
    Hidden { pool: Pool, delivery: Delivery<f32> },
}

/// Where a step's results have a readout's share.
pub struct Share {
    cells: Range<usize>,
    /// Its first output, or its place among the hidden rows.
    index: usize,
}

impl Readout {
    /// Scores the tokens of `prompt` from `first`, which is not 0, each with the `top` likeliest in its place.
    pub fn scores(prompt: &[Token], first: usize, top: usize, delivery: Delivery<Sampled>) -> Self {
        let kind = Kind::Scores { tokens: prompt[first..].to_vec(), top, scores: Vec::new(), delivery };
        Self { cells: first - 1..prompt.len() - 1, kind }
    }

    pub fn hidden(pooling: Pooling, length: usize, delivery: Delivery<f32>) -> Self {
        let pool = Pool::new(pooling, length);
        Self { cells: pool.cells(), kind: Kind::Hidden { pool, delivery } }
    }

    pub fn watched(&self) -> Watched {
        Watched { cells: self.cells.clone(), scored: matches!(self.kind, Kind::Scores { .. }) }
    }

    /// Asks the step for what this span has of the cells. `step.wants` is as long as `step.outputs`.
    pub fn ask(&self, step: &mut Step, span: usize) -> Option<Share> {
        let Span { ref rows, start, .. } = step.spans[span];
        let cells = self.cells.start..self.cells.end.min(start + rows.len());
        if cells.is_empty() {
            return None;
        }
        let first_row = rows.start + cells.start - start;
        let rows = first_row..first_row + cells.len();
        let Kind::Scores { tokens, top, scores, .. } = &self.kind else {
            step.hidden.push(HiddenRows { name: HIDDEN, rows });
            return Some(Share { cells, index: step.hidden.len() - 1 });
        };
        let index = step.outputs.len();
        for (row, &token) in rows.zip(&tokens[scores.len()..]) {
            step.outputs.push(row as u32);
            step.wants.push(Want::Score { token, shortlist: *top });
        }
        Some(Share { cells, index })
    }

    /// `width` is the length of a row of logits, and `known` the number of tokens that the tokenizer has.
    pub fn read(&mut self, Share { cells, index }: Share, results: &Results, width: usize, known: usize) -> Result<()> {
        self.cells.start = cells.end;
        let is_whole = self.cells.is_empty();
        match &mut self.kind {
            Kind::Scores { tokens, top, scores, delivery } => {
                for output in index..index + cells.len() {
                    let logits = &results.logits[output * width..][..width.min(known)];
                    scores.push(scored(tokens[scores.len()], logits, results.summaries[output], *top));
                }
                if is_whole {
                    delivery.get_or_init(|| std::mem::take(scores));
                }
            }
            Kind::Hidden { pool, delivery } => {
                pool.add(&results.hidden[index].to_host()?, cells.len());
                if is_whole {
                    delivery.get_or_init(|| pool.take());
                }
            }
        }
        Ok(())
    }
}

fn scored(token: Token, logits: &[f32], summary: Summary, count: usize) -> Sampled {
    let mut top = largest(logits, count);
    for (_, value) in &mut top {
        *value -= summary.log_total;
    }
    // Clients tell whether a token was the likeliest by comparing the two, so both come from one subtraction.
    let chosen = top.iter().find(|(other, _)| *other == token).map_or(summary.score, |&(_, value)| value);
    Sampled { token, probs: Some(Probs { chosen, top }) }
}

/// The largest first, a tie going to the lower token.
fn largest(logits: &[f32], count: usize) -> Vec<(Token, f32)> {
    let mut kept = Vec::new();
    if count == 0 {
        return kept;
    }
    let prune = |kept: &mut Vec<(Token, f32)>| {
        kept.sort_by(|a, b| b.1.total_cmp(&a.1));
        kept.truncate(count);
    };
    let mut least = f32::NEG_INFINITY;
    for (&logit, token) in logits.iter().zip((0..).map(Token)) {
        if logit > least {
            kept.push((token, logit));
            if kept.len() == 2 * count {
                prune(&mut kept);
                least = kept[count - 1].1;
            }
        }
    }
    prune(&mut kept);
    kept
}

/// Pools one input's hidden states as they come.
pub struct Pool {
    pooling: Pooling,
    length: usize,
    values: Vec<f32>,
}

impl Pool {
    pub fn new(pooling: Pooling, length: usize) -> Self {
        Self { pooling, length, values: Vec::new() }
    }

    /// Those whose states it needs.
    pub fn cells(&self) -> Range<usize> {
        match self.pooling {
            Pooling::None | Pooling::Mean => 0..self.length,
            Pooling::Cls | Pooling::Rank => 0..1,
            Pooling::Last => self.length - 1..self.length,
        }
    }

    /// Takes the states of the next `rows` of its cells.
    pub fn add(&mut self, states: &[f32], rows: usize) {
        if self.pooling != Pooling::Mean {
            return self.values.extend(states);
        }
        let width = states.len() / rows;
        let share = (self.length as f32).recip();
        self.values.resize(width, 0.0);
        for state in states.chunks(width) {
            for (mean, value) in self.values.iter_mut().zip(state) {
                *mean += share * value;
            }
        }
    }

    pub fn take(&mut self) -> Vec<f32> {
        std::mem::take(&mut self.values)
    }
}

#[test]
fn largest_logits_are_those_of_a_full_sort() {
    let mut rng = fastrand::Rng::with_seed(1);
    let logits: Vec<f32> = (0..500).map(|_| f32::from(rng.i8(-20..20))).collect();
    let mut sorted: Vec<_> = (0..).map(Token).zip(logits.iter().copied()).collect();
    sorted.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    for count in [0, 1, 7, 499, 600] {
        assert_eq!(largest(&logits, count), sorted[..count.min(500)]);
    }
}
