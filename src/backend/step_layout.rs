//! A step as a GPU sees it: a shape, which decides the launches, and one array of words, which they read.
//!
//! | Words | Hold |
//! |---|---|
//! | 4 | The number of rows, of outputs and of runs to pick, and where the spans are listed |
//! | rows, 6 times | The token; the position on each axis; whether it is a media token; where its span's first tile is |
//! | outputs, twice | Its row; the token that it scores, or where its sampling is |
//! | rows, for each group | The row's place in the pool |
//! | 9 for each tile | The narrow tiles, the wide ones, and in a step of few rows one for each row |
//! | spans | Where the span's first tile is |
//! | spans times groups | Where the span's page table would list page 0 |
//! | The rest | The page tables, and then any samplings |
//!
//! Everything up to the list of spans is at an offset that the shape alone decides.

use super::Limits;
use super::readback::Readback;
use crate::error::{Result, ensure};
use crate::program::*;

/// The most rows in a step that can be rewound. Each takes the room of every layer's scan.
pub const MOST_KEPT_ROWS: usize = 16;

const HEADER_WORDS: usize = 4;
const ROW_WORDS: usize = 3 + AXES;

/// Up to [`WIDE_ROWS`] rows of one span. Its twin in kernels/common.cuh explains the fields.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Tile {
    first_row: u32,
    rows: u32,
    first_cell: u32,
    common_cell: u32,
    rows_before: u32,
    span_rows: u32,
    state_from: u32,
    state_to: u32,
    tables: u32,
}

/// A span of at most this many rows is one narrow tile, for the decode kernels. A longer one is cut into wide tiles.
pub const NARROW_ROWS: usize = 8;
pub const WIDE_ROWS: usize = 64;
/// In a step of at most this many rows, each row gets the very bits that it would have alone.
pub const FEW_ROWS: usize = NARROW_ROWS;
const TILE_WORDS: usize = size_of::<Tile>() / 4;
const SAMPLING_WORDS: usize = size_of::<Sampling>() / 4;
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
pub struct StepShape {
    pub rows: usize,
    groups: usize,
    pub narrow: Tiles,
    pub wide: Tiles,
    /// The narrow and wide tiles of [`Step::of_outputs`], if the program attends on those rows.
    output_tiles: [Tiles; 2],
    pub has_media: bool,
    pub readback: Readback,
    /// Whether it runs on the plan that can be rewound.
    pub is_kept: bool,
    /// How many of the program's ops it runs.
    pub ops: usize,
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
    let groups = limits.pages.len();
    let spans = limits.max_spans;
    let tables = spans * (1 + groups * (1 + limits.max_cells.div_ceil(PAGE_CELLS)));
    let fixed = HEADER_WORDS + (ROW_WORDS + groups) * limits.max_rows + (2 + SAMPLING_WORDS) * limits.max_outputs;
    fixed + TILE_WORDS * (spans + max_wide_tiles(limits) + FEW_ROWS) + tables
}

/// The same for [`Step::of_outputs`], where a program needs it.
pub fn max_output_words(program: &Program, limits: &Limits) -> usize {
    let of_outputs = Limits { max_rows: limits.max_outputs, max_spans: limits.max_outputs, ..limits.clone() };
    if program.has_attention_on_outputs() { max_words(&of_outputs) } else { 0 }
}

/// The narrow tiles and the wide ones.
fn tiles_of(step: &Step) -> [Tiles; 2] {
    let mut both = [Tiles::default(); 2];
    for span in &step.spans {
        let tiles = &mut both[usize::from(!is_narrow(span))];
        let rows = span.rows.len();
        tiles.count += rows.div_ceil(WIDE_ROWS);
        tiles.rows = tiles.rows.max(rows.min(WIDE_ROWS));
        tiles.pages = tiles.pages.max((span.start + rows).div_ceil(PAGE_CELLS).next_power_of_two());
    }
    both
}

impl StepShape {
    pub fn of(step: &Step, program: &Program) -> Self {
        let [narrow, wide] = tiles_of(step);
        let asks_for_nothing = step.outputs.is_empty() && step.hidden.is_empty();
        Self {
            rows: step.tokens.len(),
            groups: program.cache.groups.len(),
            narrow,
            wide,
            output_tiles: if program.has_attention_on_outputs() {
                tiles_of(&step.of_outputs())
            } else {
                Default::default()
            },
            has_media: step.tokens.iter().any(|token| token.is_media()),
            readback: Readback::of(step, program.output_width()),
            is_kept: is_kept(step, program),
            ops: program.stores_end.filter(|_| asks_for_nothing).unwrap_or(program.ops.len()),
        }
    }

    /// The first `rows` tokens of each of some sequences, all of them outputs.
    pub fn short(program: &Program, sequences: usize, rows: usize, readback: Readback) -> Self {
        let narrow = Tiles { count: sequences, rows, pages: 1 };
        let wide = Tiles::default();
        let output_tiles = if program.has_attention_on_outputs() { [narrow, wide] } else { Default::default() };
        let groups = program.cache.groups.len();
        Self {
            rows: sequences * rows,
            groups,
            narrow,
            wide,
            output_tiles,
            has_media: false,
            readback,
            is_kept: false,
            ops: program.ops.len(),
        }
    }

    /// That of [`Step::of_outputs`].
    pub fn of_outputs(&self) -> Self {
        let [narrow, wide] = self.output_tiles;
        Self { rows: self.readback.outputs, narrow, wide, readback: Readback::default(), ..*self }
    }

    /// For kernels whose launches do not depend on how long the decoding sequences are.
    pub fn forget_depth(&mut self) {
        self.narrow.pages = 1;
        self.output_tiles[0].pages = self.output_tiles[0].pages.min(1);
    }

    pub fn has_few_rows(&self) -> bool {
        self.rows <= FEW_ROWS
    }

    /// Whether every span has one row.
    pub fn only_decodes(&self) -> bool {
        self.rows == self.narrow.count
    }

    pub fn count(&self, rows: Rows) -> usize {
        if rows == Rows::All { self.rows } else { self.readback.outputs }
    }

    pub fn tokens_at(&self) -> usize {
        HEADER_WORDS
    }

    pub fn positions_at(&self, axis: usize) -> usize {
        HEADER_WORDS + (1 + axis) * self.rows
    }

    pub fn media_at(&self) -> usize {
        self.positions_at(AXES)
    }

    /// For each row, where its span's first tile is.
    pub fn first_tiles_at(&self) -> usize {
        self.media_at() + self.rows
    }

    pub fn outputs_at(&self) -> usize {
        HEADER_WORDS + ROW_WORDS * self.rows
    }

    pub fn scored_at(&self) -> usize {
        self.outputs_at() + self.readback.outputs
    }

    pub fn places_at(&self, group: usize) -> usize {
        self.scored_at() + self.readback.outputs + group * self.rows
    }

    pub fn narrow_at(&self) -> usize {
        self.places_at(self.groups)
    }

    /// The wide tiles follow the narrow ones.
    pub fn wide_at(&self) -> usize {
        self.narrow_at() + TILE_WORDS * self.narrow.count
    }

    /// Tiles of one row each, in the rows' order, where the step has few rows or only decodes.
    pub fn row_tiles_at(&self) -> usize {
        if self.only_decodes() { self.narrow_at() } else { self.wide_at() }
    }

    /// Whether the narrow tiles cannot serve as the rows' own. Such a step has no wide ones.
    fn lists_row_tiles(&self) -> bool {
        self.has_few_rows() && !self.only_decodes()
    }

    /// For each span, where its first tile is.
    fn first_tiles(&self, step: &Step) -> Vec<u32> {
        let mut next_narrow = self.narrow_at();
        let mut next_wide = self.wide_at();
        let first_tile = |span: &Span| {
            let next = if is_narrow(span) { &mut next_narrow } else { &mut next_wide };
            let first = *next;
            *next += TILE_WORDS * span.rows.len().div_ceil(WIDE_ROWS);
            first as u32
        };
        step.spans.iter().map(first_tile).collect()
    }

    /// Makes the tiles in a step's words say that its spans start at these rows.
    pub fn move_spans(&self, step: &Step, first_rows: &[usize], words: &mut [u32]) {
        for ((span, first_tile), first_row) in step.spans.iter().zip(self.first_tiles(step)).zip(first_rows) {
            let tiles = &mut words[first_tile as usize..][..TILE_WORDS * span.rows.len().div_ceil(WIDE_ROWS)];
            for tile in bytemuck::cast_slice_mut::<u32, Tile>(tiles) {
                tile.first_row = *first_row as u32 + tile.rows_before;
            }
        }
    }

    /// Replaces `words` with those of a step of this shape.
    pub fn encode(&self, step: &Step, groups: &[Group], words: &mut Vec<u32>) {
        let row_tiles = if self.lists_row_tiles() { self.rows } else { 0 };
        let spans_at = self.wide_at() + TILE_WORDS * (self.wide.count + row_tiles);
        let tables_at = spans_at + step.spans.len();
        let first_tiles = self.first_tiles(step);
        words.clear();
        words.extend([self.rows, self.readback.outputs, self.readback.runs, spans_at].map(|word| word as u32));
        words.extend(step.tokens.iter().map(|token| if token.is_media() { 0 } else { token.0 }));
        for axis in 0..AXES {
            words.extend(step.positions.iter().map(|position| position[axis]));
        }
        words.extend(step.tokens.iter().map(|token| u32::from(token.is_media())));
        for (span, &tile) in step.spans.iter().zip(&first_tiles) {
            words.extend(std::iter::repeat_n(tile, span.rows.len()));
        }
        words.extend(&step.outputs);
        words.extend((0..step.outputs.len()).map(|output| step.want(output).scored().map_or(0, |token| token.0)));
        for (index, &group) in groups.iter().enumerate() {
            for span in &step.spans {
                let place = |cell| span.tables[index].page_of(cell).index() * PAGE_CELLS + cell % PAGE_CELLS;
                words.extend(
                    span.cells().map(|(_, cell)| if group == Group::Recurrent { 0 } else { place(cell) as u32 }),
                );
            }
        }
        let mut push_tiles = |narrow: bool, most_rows: usize| {
            for (index, span) in step.spans.iter().enumerate().filter(|(_, span)| is_narrow(span) == narrow) {
                for before in (0..span.rows.len()).step_by(most_rows) {
                    let tile = Tile {
                        first_row: (span.rows.start + before) as u32,
                        rows: most_rows.min(span.rows.len() - before) as u32,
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
        };
        push_tiles(true, NARROW_ROWS);
        push_tiles(false, WIDE_ROWS);
        if self.lists_row_tiles() {
            push_tiles(true, 1);
        }
        words.extend(first_tiles);
        let tables = step.spans.iter().flat_map(|span| &span.tables);
        let mut pages_at = tables_at + step.spans.len() * groups.len();
        for table in tables.clone() {
            words.push(pages_at.wrapping_sub(table.first) as u32);
            pages_at += table.pages.len();
        }
        words.extend(tables.flat_map(|table| &table.pages).map(|page| page.0));
        for (output, sampling) in step.samplings.iter().enumerate() {
            words[self.scored_at() + output] = words.len() as u32;
            words.extend(bytemuck::cast::<Sampling, [u32; SAMPLING_WORDS]>(*sampling));
        }
    }
}

/// What keeps a step's kernels inside their memory. One that strays can end the device, and with it every sequence.
pub struct StepValidator {
    limits: Limits,
    /// The least number of rows among the tables that tokens are looked up in, and those for each axis of positions.
    tokens: usize,
    positions: [usize; AXES],
    /// How many outputs of the step before have left a token on the device.
    summaries: usize,
}

impl StepValidator {
    pub fn new(program: &Program, limits: &Limits) -> Self {
        let least_rows = |index: Lookup| {
            let rows = |op: &Op| match &op.kind {
                OpKind::Embed(op) if op.index == index => Some(op.table.rows),
                _ => None,
            };
            program.ops.iter().filter_map(rows).min().unwrap_or(usize::MAX)
        };
        let positions = std::array::from_fn(|axis| least_rows(Lookup::Position(axis)));
        Self { limits: limits.clone(), tokens: least_rows(Lookup::Token), positions, summaries: 0 }
    }

    /// To be called for each step in turn.
    pub fn check(&mut self, step: &Step, program: &Program) -> Result<()> {
        let limits = &self.limits;
        let rows = step.tokens.len();
        let fits = (1..=limits.max_rows).contains(&rows)
            && step.positions.len() == rows
            && step.outputs.len() <= limits.max_outputs
            && step.outputs.iter().all(|&row| (row as usize) < rows)
            && step.spans.len() <= limits.max_spans
            && step.spans.iter().all(|span| span.start + span.rows.len() <= limits.max_cells);
        ensure!(fits, "a step of {rows} rows is outside the limits that the model was loaded with");
        let is_drawable = |sampling: &Sampling| (1..=MOST_TOP_K).contains(&(sampling.top_k as usize));
        let draws_all = step.samplings.len() == step.outputs.len() && step.samplings.iter().all(is_drawable);
        ensure!(step.samplings.is_empty() || draws_all, "a step draws for all outputs, with top_k up to {MOST_TOP_K}");
        self.check_lookups(step, program.output_width())?;
        self.check_pages(step, &program.cache)?;
        for input in &step.inputs {
            let width = program.buffer(program.input(input.name)?).width;
            let fits = input.first_row * width + input.rows.floats() <= rows * width;
            ensure!(fits, "the input {:?} has rows that the step has not", input.name);
        }
        for hidden in &step.hidden {
            program.hidden_output(hidden.name)?;
            ensure!(!hidden.rows.is_empty() && hidden.rows.end <= rows, "the step has no rows {:?}", hidden.rows);
        }
        for chained in &step.chained {
            let is_known = chained.row < rows && chained.output < self.summaries;
            ensure!(is_known && program.output_width() <= self.tokens, "the step before wanted no such token");
        }
        self.summaries = if step.wants_summaries() { step.outputs.len() } else { 0 };
        Ok(())
    }

    fn check_lookups(&self, step: &Step, logits: usize) -> Result<()> {
        for token in step.tokens.iter().filter(|token| !token.is_media()) {
            ensure!((token.0 as usize) < self.tokens, "token {} is outside the vocabulary of {}", token.0, self.tokens);
        }
        for token in step.wants.iter().filter_map(|want| want.scored()) {
            ensure!((token.0 as usize) < logits, "token {} is outside the vocabulary of {logits}", token.0);
        }
        for (&position, rows) in step.positions.iter().flat_map(|position| position.iter().zip(self.positions)) {
            ensure!((position as usize) < rows, "position {position} is outside a table of {rows}");
        }
        Ok(())
    }

    fn check_pages(&self, step: &Step, cache: &CacheSpec) -> Result<()> {
        for span in &step.spans {
            let tables = span.tables.iter().enumerate();
            let highest = tables.filter_map(|(group, table)| Some((group, *table.pages.iter().max()?)));
            let state = span.state.map(|slots| slots.to.max(slots.from.unwrap_or(slots.to)));
            for (group, page) in highest.chain(cache.recurrent_group().zip(state)) {
                ensure!(
                    page.index() < self.limits.pages[group],
                    "page {} is outside the pool of group {group}",
                    page.0
                );
            }
        }
        Ok(())
    }
}

/// Whether a step runs on the plan that can be rewound.
pub fn is_kept(step: &Step, program: &Program) -> bool {
    !step.tentative.is_empty() && step.tokens.len() <= MOST_KEPT_ROWS && !program.cache.states.is_empty()
}
