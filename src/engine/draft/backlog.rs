//! The target's rows that a head has yet to turn into cells. They stay on the device that computed them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::follower::Computed;
use crate::Token;
use crate::program::{PartOfRows, RowBlock};

/// A head that is further behind than this loses the oldest rows, and makes their cells from zeros.
const MOST_ROWS: usize = 4096;

pub struct Backlog {
    /// In the order of their cells.
    runs: VecDeque<Computed>,
    /// The cells that the target has computed.
    pub end: usize,
    /// The token after those.
    pub next: Token,
}

impl Default for Backlog {
    fn default() -> Self {
        Self { runs: VecDeque::new(), end: 0, next: Token(0) }
    }
}

impl Backlog {
    /// Cells that the target has computed before are passed over.
    pub fn push(&mut self, rows: Computed, next: Token) {
        if rows.cells.end <= self.end {
            return;
        }
        self.end = rows.cells.end;
        self.next = next;
        self.runs.push_back(rows);
        self.forget(self.end.saturating_sub(MOST_ROWS));
    }

    /// Lets go of the runs that end within so many cells.
    pub fn forget(&mut self, cells: usize) {
        self.runs.retain(|run| run.cells.end > cells);
    }

    pub fn rows(&self) -> usize {
        self.runs.iter().map(|run| run.cells.len()).sum()
    }

    /// One tap's rows for some cells, in consecutive parts, each with its first cell. Where it has none, zeros stand in.
    pub fn parts(&self, tap: usize, width: usize, cells: Range<usize>) -> Vec<(usize, Arc<dyn RowBlock>)> {
        let mut parts = Vec::new();
        let mut at = cells.start;
        for run in &self.runs {
            let own = run.cells.start.max(at)..run.cells.end.min(cells.end);
            if own.is_empty() {
                continue;
            }
            if at < own.start {
                parts.push((at, zeros((own.start - at) * width)));
            }
            let floats = (own.start - run.cells.start) * width..(own.end - run.cells.start) * width;
            parts.push((own.start, Arc::new(PartOfRows { whole: run.taps[tap].clone(), floats })));
            at = own.end;
        }
        if at < cells.end {
            parts.push((at, zeros((cells.end - at) * width)));
        }
        parts
    }
}

pub fn zeros(floats: usize) -> Arc<dyn RowBlock> {
    Arc::new(vec![0.0; floats])
}

#[test]
fn gaps_are_zeros_and_rows_that_come_again_count_once() {
    use crate::sched::{RequestId, SequenceId};

    let mut backlog = Backlog::default();
    for cells in [2..4, 3..6, 5..6, 7..8] {
        // Each run has a rejected row too.
        let rows: Vec<f32> = cells.clone().map(|cell| cell as f32).chain([-1.0]).collect();
        let id = SequenceId { request: RequestId(0), index: 0 };
        backlog.push(Computed { id, cells, taps: vec![Arc::new(rows)], sampled: Token(0) }, Token(0));
    }
    let found: Vec<f32> =
        backlog.parts(0, 1, 1..9).iter().flat_map(|(_, part)| part.to_host().unwrap().into_owned()).collect();
    assert_eq!(found, [0.0, 2.0, 3.0, 4.0, 5.0, 0.0, 7.0, 0.0]);
}
