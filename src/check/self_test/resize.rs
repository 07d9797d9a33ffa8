//! Makes an excerpt's matrices smaller. Only their sizes change here: their data is drawn later.

use super::Size;
use crate::check::excerpt::{Excerpt, PERIOD};
use crate::program::{Experts, Matmul, OpKind};

/// Every type's block divides it.
const BLOCK: usize = 256;
/// The reference takes about half a second over five rows whose experts have so many weights.
const CHOSEN_WEIGHTS: usize = 40 << 20;

/// The fewest rows that hold one period, and after which the next part stands where it did in the residual's period.
fn one_period(rows: usize) -> usize {
    rows.min(PERIOD + rows % PERIOD)
}

/// About `most`, and as far past a whole block as `length` is.
fn shorten(length: usize, most: usize) -> usize {
    length.min((most / BLOCK).max(1) * BLOCK + length % BLOCK)
}

/// `room` is the most bytes that the weights should take.
pub fn fit(excerpt: &mut Excerpt, size: Size, room: usize) {
    // The ops before the last keep the sizes that it reads.
    if let Some(op) = excerpt.ops.last_mut() {
        let bytes: usize = op.kind.weights().iter().map(|weight| weight.bytes()).sum();
        let is_plain = has_only_parts(&op.kind);
        match &mut op.kind {
            OpKind::Matmul(op) if is_plain && size == Size::Small => set_rows(op, one_period),
            OpKind::Matmul(op) if is_plain => {
                // A power of two, so that the case is still the same when a little more or less is free.
                let divisor = bytes.div_ceil(room.max(1)).next_power_of_two();
                set_rows(op, |rows| rows.div_ceil(divisor));
            }
            OpKind::Experts(op) => fit_experts(op, size, bytes, room),
            _ => {}
        }
    }
}

/// Whether an op is a product whose parts are all the weights that it has. Any other keeps its size.
fn has_only_parts(op: &OpKind) -> bool {
    matches!(op, OpKind::Matmul(product) if product.parts.len() == op.weights().len())
}

fn set_rows(op: &mut Matmul, rows: impl Fn(usize) -> usize) {
    for part in &mut op.parts {
        part.weight.rows = rows(part.weight.rows);
    }
    let width = side_by_side(op).iter().sum();
    if let Some(residual) = &mut op.residual {
        residual.width = width;
    }
}

/// The widths of the runs of columns that make up a product's output.
fn side_by_side(op: &Matmul) -> Vec<usize> {
    let parts = if op.glu.is_some() { &op.parts[..1] } else { &op.parts };
    parts.iter().map(|part| part.weight.rows).collect()
}

/// A product's columns repeat, so the reference need compute only one period of each part. This gives that smaller
/// excerpt, and for each column of the whole, the column of it that has the same value.
pub fn first_periods(excerpt: &Excerpt) -> Option<(Excerpt, Vec<usize>)> {
    let OpKind::Matmul(op) = Some(excerpt.last()).filter(|op| has_only_parts(op))? else { return None };
    let mut columns = Vec::new();
    let mut start = 0;
    for rows in side_by_side(op) {
        columns.extend((0..rows).map(|row| start + row % PERIOD));
        start += one_period(rows);
    }
    let mut narrow = excerpt.clone();
    fit(&mut narrow, Size::Small, 0);
    Some((narrow, columns))
}

/// The number of experts stays, since it decides how rows are sorted among them.
fn fit_experts(op: &mut Experts, size: Size, bytes: usize, room: usize) {
    let mut hidden = op.up.weight.rows;
    let chosen = 3 * op.top_k() * hidden * op.x.width;
    let divisor = bytes.div_ceil(room.max(1)).max(chosen.div_ceil(CHOSEN_WEIGHTS)).next_power_of_two();
    if size == Size::Full && (divisor == 1 || hidden / divisor >= BLOCK / 2) {
        hidden = shorten(hidden, hidden / divisor);
    } else {
        hidden = shorten(hidden, BLOCK);
        op.x.width = shorten(op.x.width, BLOCK);
        op.down.weight.rows = one_period(op.down.weight.rows);
    }
    op.down.weight.cols = hidden;
    let width = op.x.width;
    for stack in op.stacks_mut().into_iter().rev().skip(1) {
        stack.weight.rows = hidden;
        stack.weight.cols = width;
    }
    if let Some(residual) = &mut op.residual {
        residual.width = op.down.weight.rows;
    }
}

/// A small one is still wide enough for a GPU to pick 40 logits of it.
pub fn vocabulary(width: usize, size: Size) -> usize {
    if size == Size::Full { width } else { shorten(width, 25_000) }
}
