//! A fixed number of sequences that each own their pages: all that checks, benchmarks and perplexity need of a cache.

use super::Limits;
use crate::Token;
use crate::program::{CacheSpec, CacheType, Group, PAGE_CELLS, PageId, PageTable, StateSlots, Step};

pub struct Sequences {
    groups: Vec<Group>,
    max_cells: usize,
    /// For each sequence, the cells filled so far.
    lengths: Vec<usize>,
    /// For each sequence, its pages in every full or window group.
    pages: Vec<Vec<PageId>>,
    /// For each sequence, which of its two state slots is current.
    flipped: Vec<bool>,
}

impl Sequences {
    /// Pages are dealt out in an order that `seed` decides.
    pub fn new(cache: &CacheSpec, count: usize, max_cells: usize, seed: u64) -> Self {
        let each = max_cells.div_ceil(PAGE_CELLS);
        let mut all: Vec<PageId> = (0..(count * each) as u32).map(PageId).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut all);
        let pages = all.chunks(each).map(<[PageId]>::to_vec).collect();
        Self { groups: cache.groups.clone(), max_cells, lengths: vec![0; count], pages, flipped: vec![false; count] }
    }

    pub fn limits(&self, max_rows: usize, max_outputs: usize, cache_type: CacheType) -> Limits {
        let count = self.lengths.len();
        let each = |group: &Group| if *group == Group::Recurrent { 2 } else { self.pages[0].len() };
        let pages = self.groups.iter().map(|group| count * each(group)).collect();
        Limits {
            max_rows,
            max_spans: count,
            max_outputs,
            max_cells: self.max_cells,
            pages,
            cache_type,
            poison: false,
            deterministic: false,
            residency: Default::default(),
        }
    }

    /// Cuts a sequence back. Recurrent state cannot follow, so a length other than 0 serves only for timing.
    pub fn rewind(&mut self, sequence: usize, length: usize) {
        self.lengths[sequence] = length;
    }

    /// Makes a sequence's next tokens a span of `step`, asking for the logits of the last `outputs`.
    pub fn extend(&mut self, step: &mut Step, sequence: usize, tokens: &[Token], outputs: usize) {
        let start = self.lengths[sequence];
        self.lengths[sequence] += tokens.len();
        let table = |group: &Group| match group.pages_for(start..start + tokens.len()) {
            _ if *group == Group::Recurrent => PageTable::default(),
            range => PageTable { first: range.start, pages: self.pages[sequence][range].to_vec() },
        };
        let tables = self.groups.iter().map(table).collect();
        let slot = |flipped: bool| PageId(2 * sequence as u32 + u32::from(flipped));
        let from = (start > 0).then(|| slot(self.flipped[sequence]));
        // A server updates a state in place, except after a checkpoint. Both happen here too.
        self.flipped[sequence] ^= start % 2 == 1;
        let state = StateSlots { from, to: slot(self.flipped[sequence]) };
        step.push(tokens, start, tables, self.groups.contains(&Group::Recurrent).then_some(state), outputs);
    }
}
