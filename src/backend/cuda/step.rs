//! A step as the device sees it: a shape, which decides the launches, and one array of words, which they read.
//!
//! The words are the tokens, the positions, the output rows, for each group every row's place in the pool, the tiles,
//! and the page tables. Everything before the page tables is at an offset that the shape alone decides.

use super::params::Tile;
use crate::backend::Limits;
use crate::program::{Group, PAGE_CELLS, Rows, Span, Step};

/// A span of at most this many rows is one narrow tile, for the decode kernels. A longer one is cut into wide tiles.
pub const NARROW_ROWS: usize = 8;
pub const WIDE_ROWS: usize = 64;
const TILE_WORDS: usize = size_of::<Tile>() / 4;
const NO_STATE: u32 = u32::MAX;

/// The narrow or the wide tiles.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Tiles {
    pub count: usize,
    /// The most rows that one has.
    pub rows: usize,
    /// The most pages that one's sequence has, rounded up to a power of two so that it seldom changes.
    pub pages: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: usize,
    pub outputs: usize,
    groups: usize,
    pub narrow: Tiles,
    pub wide: Tiles,
    /// How many runs of each output's logits are picked, or 0 if all are sent.
    pub runs: usize,
}

fn is_narrow(span: &Span) -> bool {
    span.rows.len() <= NARROW_ROWS
}

/// The most wide tiles that a step within the limits has.
pub fn max_wide_tiles(limits: &Limits) -> usize {
    (limits.max_rows / (NARROW_ROWS + 1)).min(limits.max_rows / WIDE_ROWS + limits.max_spans)
}

/// The most words that a step within the limits has.
pub fn max_words(limits: &Limits) -> usize {
    let (groups, spans) = (limits.pages.len(), limits.max_spans);
    let tables = spans * groups * (1 + limits.max_cells.div_ceil(PAGE_CELLS));
    (2 + groups) * limits.max_rows + limits.max_outputs + TILE_WORDS * (spans + max_wide_tiles(limits)) + tables
}

impl Shape {
    pub fn of(step: &Step, groups: usize) -> Self {
        let [mut narrow, mut wide] = [Tiles::default(); 2];
        for span in &step.spans {
            let (tiles, rows) = (if is_narrow(span) { &mut narrow } else { &mut wide }, span.rows.len());
            tiles.count += rows.div_ceil(WIDE_ROWS);
            tiles.rows = tiles.rows.max(rows.min(WIDE_ROWS));
            tiles.pages = tiles.pages.max((span.start + rows).div_ceil(PAGE_CELLS).next_power_of_two());
        }
        Self { rows: step.tokens.len(), outputs: step.outputs.len(), groups, narrow, wide, runs: 0 }
    }

    /// The first `rows` tokens of each of some sequences, with an output for each sequence.
    pub fn short(groups: usize, sequences: usize, rows: usize) -> Self {
        let (narrow, wide) = (Tiles { count: sequences, rows, pages: 1 }, Tiles::default());
        Self { rows: sequences * rows, outputs: sequences, groups, narrow, wide, runs: 0 }
    }

    /// Whether every span has one row.
    pub fn only_decodes(&self) -> bool {
        self.rows == self.narrow.count
    }

    pub fn count(&self, rows: Rows) -> usize {
        if rows == Rows::All { self.rows } else { self.outputs }
    }

    pub fn positions_at(&self) -> usize {
        self.rows
    }

    pub fn outputs_at(&self) -> usize {
        2 * self.rows
    }

    pub fn places_at(&self, group: usize) -> usize {
        self.outputs_at() + self.outputs + group * self.rows
    }

    pub fn narrow_at(&self) -> usize {
        self.places_at(self.groups)
    }

    /// The wide tiles follow the narrow ones.
    pub fn wide_at(&self) -> usize {
        self.narrow_at() + TILE_WORDS * self.narrow.count
    }

    /// Replaces `words` with those of a step of this shape.
    pub fn encode(&self, step: &Step, groups: &[Group], words: &mut Vec<u32>) {
        words.clear();
        words.extend(step.tokens.iter().map(|token| token.0));
        words.extend(step.positions.iter().chain(&step.outputs));
        for (index, &group) in groups.iter().enumerate() {
            for span in &step.spans {
                let place = |cell| span.tables[index].page_of(cell).index() * PAGE_CELLS + cell % PAGE_CELLS;
                words.extend(
                    span.cells().map(|(_, cell)| if group == Group::Recurrent { 0 } else { place(cell) as u32 }),
                );
            }
        }
        let tables_at = self.wide_at() + TILE_WORDS * self.wide.count;
        for narrow in [true, false] {
            for (index, span) in step.spans.iter().enumerate().filter(|(_, span)| is_narrow(span) == narrow) {
                for before in (0..span.rows.len()).step_by(WIDE_ROWS) {
                    let tile = Tile {
                        first_row: (span.rows.start + before) as u32,
                        rows: WIDE_ROWS.min(span.rows.len() - before) as u32,
                        first_cell: (span.start + before) as u32,
                        common_cell: span.visible_end(0) as u32 - 1,
                        rows_before: before as u32,
                        span_rows: span.rows.len() as u32,
                        state_from: span.state.and_then(|slots| slots.from).map_or(NO_STATE, |page| page.0),
                        state_to: span.state.map_or(NO_STATE, |slots| slots.to.0),
                        tables: (tables_at + index * groups.len()) as u32,
                    };
                    words.extend(bytemuck::cast::<Tile, [u32; TILE_WORDS]>(tile));
                }
            }
        }
        let tables = step.spans.iter().flat_map(|span| &span.tables);
        let mut pages_at = tables_at + step.spans.len() * groups.len();
        for table in tables.clone() {
            words.push(pages_at.wrapping_sub(table.first) as u32);
            pages_at += table.pages.len();
        }
        words.extend(tables.flat_map(|table| &table.pages).map(|page| page.0));
    }
}
