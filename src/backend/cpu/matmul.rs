//! Look-ups in, and products with, a weight.
//!
//! A product has two rounds of tasks: one for each activation row, which normalises and quantises it, then one for
//! each tile of rows and panel of weights, which multiplies them and applies bias, GLU and residual.

use super::formats::is_wide;
use super::memory::{Input, Output, Scratch, Shared};
use super::panels::{Pack, Packed};
use super::product::{self, SLAB, Slab};
use super::simd::Simd;
use super::{Context, math};
use crate::program::{Embed, Glu, Linear, Lookup, Matmul, Rms};
use crate::quant::{self, DType};

/// About the most rows in a tile, whose sums and activations must stay in the L2 cache.
const TILE_ROWS: usize = 128;

pub fn embed<S: Simd>(cx: Context<S>, op: &Embed, out: Output) {
    let step = cx.step;
    let table = &op.table;
    let packed = cx.weights.find(table);
    let media = op.media.map(|view| cx.input(view));
    cx.each_row(out, |row, out, scratch| {
        if let Some(media) = media.filter(|_| step.tokens[row].is_media()) {
            return out.copy_from_slice(media.row(row));
        }
        let index = match op.index {
            Lookup::Token => step.tokens[row].0 as usize,
            Lookup::Position(axis) => step.positions[row][axis] as usize,
        };
        let bytes = match &packed {
            Some((pack, packed)) => {
                let bytes = scratch.items(table.dtype.row_bytes(table.cols));
                pack.row(packed, index, bytes);
                bytes
            }
            None => table.row(0, index),
        };
        quant::decode(table.dtype, bytes, out);
        out.iter_mut().for_each(|value| *value *= op.scale);
    });
}

/// Consecutive rows of a product that share an expert.
#[derive(Clone, Copy)]
struct Tile {
    expert: usize,
    first: usize,
    rows: usize,
}

/// The rows of a product, in tiles, and room for their activations.
#[derive(Default)]
pub struct Batch {
    tiles: Vec<Tile>,
    quantised: Scratch,
    floats: Scratch,
}

impl Batch {
    /// Starts over with so many rows for each expert in turn.
    pub fn arrange(&mut self, counts: impl IntoIterator<Item = usize>) {
        self.tiles.clear();
        let mut first = 0;
        for (expert, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
            let size = count.div_ceil(count.div_ceil(TILE_ROWS)).next_multiple_of(6);
            let tile = |at: usize| Tile { expert, first: first + at, rows: size.min(count - at) };
            self.tiles.extend((0..count).step_by(size).map(tile));
            first += count;
        }
    }
}

/// [`Matmul`] over a [`Batch`].
pub struct Product<'a> {
    pub x: Input<'a>,
    /// The row of `x` for each row of the batch, if not the same.
    pub sources: Option<&'a [usize]>,
    pub norm: Option<&'a Rms>,
    pub glu: Option<Glu>,
    pub scale: f32,
    pub residual: Option<Input<'a>>,
}

#[derive(Clone, Copy)]
struct PackedLinear<'a> {
    pack: &'a Pack,
    packed: Packed,
    bias: Option<&'a [f32]>,
}

/// A batch's activations in the forms that its weights need; the other is empty.
#[derive(Clone, Copy)]
struct Activations<'a> {
    quantised: &'a [Slab],
    floats: &'a [f32],
    cols: usize,
}

/// Rows a power of two apart would compete for the same sets of the L1 cache.
fn float_stride(cols: usize) -> usize {
    cols + 16
}

pub fn run<S: Simd>(cx: Context<S>, op: &Matmul, batch: &mut Batch, out: Output) {
    batch.arrange([cx.rows]);
    let (x, residual) = (cx.input(op.x), op.residual.map(|view| cx.input(view)));
    let product = Product { x, sources: None, norm: op.norm.as_ref(), glu: op.glu, scale: op.scale, residual };
    product.run(cx, op.parts.iter(), batch, out);
}

impl Product<'_> {
    pub fn run<'a, S: Simd>(
        &self,
        cx: Context<S>,
        linears: impl Iterator<Item = &'a Linear>,
        batch: &mut Batch,
        out: Output,
    ) {
        let (s, weights) = (cx.s, cx.weights);
        let mut linears = linears.map(|linear| {
            let (pack, packed) = weights.find(&linear.weight).expect("every multiplied weight is packed");
            PackedLinear { pack, packed, bias: linear.bias.as_deref() }
        });
        let mut parts = [linears.next().expect("a product has a part"); 4];
        let count = 1 + linears.enumerate().map(|(i, part)| parts[i + 1] = part).count();
        let parts = &parts[..count];
        let (tiles, x) = self.prepare(cx, parts, batch);

        let side_by_side = if self.glu.is_some() { &parts[..1] } else { parts };
        let panels: usize = side_by_side.iter().map(|part| part.packed.panels).sum();
        cx.each(
            tiles.len() * panels,
            #[inline(always)]
            |task, scratch| {
                let (tile, mut panel, mut part, mut column) = (tiles[task / panels], task % panels, 0, 0);
                while panel >= parts[part].packed.panels {
                    panel -= parts[part].packed.panels;
                    column += parts[part].packed.rows;
                    part += 1;
                }
                let [scratch, sums, ups] =
                    scratch.floats([product::scratch::<S>(), tile.rows * S::PANEL_ROWS, tile.rows * S::PANEL_ROWS]);
                parts[part].multiply(s, panel, tile, x, (sums, scratch));
                if let Some(kind) = self.glu {
                    parts[1].multiply(s, panel, tile, x, (ups, scratch));
                    update!(s, sums, |i, gate| math::glu(s, kind, gate, s.load(&ups[i..])));
                }
                let width = S::PANEL_ROWS.min(parts[part].packed.rows - panel * S::PANEL_ROWS);
                let (column, scale) = (column + panel * S::PANEL_ROWS, s.splat(self.scale));
                for (row, sums) in (tile.first..).zip(sums.chunks_exact(S::PANEL_ROWS)) {
                    // SAFETY: one task has this tile and panel.
                    let out = unsafe { out.part(row, column, width) };
                    match self.residual {
                        Some(residual) => {
                            let residual = &residual.row(row)[column..];
                            update!(s, out, |i, _| s.fma(s.load(&sums[i..]), scale, s.load_some(&residual[i..])));
                        }
                        None => update!(s, out, |i, _| s.load(&sums[i..]) * scale),
                    }
                }
            },
        );
    }

    fn prepare<'a, S: Simd>(
        &self,
        cx: Context<S>,
        parts: &[PackedLinear],
        batch: &'a mut Batch,
    ) -> (&'a [Tile], Activations<'a>) {
        let (s, cols, tiles) = (cx.s, self.x.width, &batch.tiles[..]);
        let rows = tiles.last().map_or(0, |tile| tile.first + tile.rows);
        let any = |test: fn(DType) -> bool| parts.iter().any(|part| test(part.packed.dtype));
        let slabs = if any(|dtype| !dtype.is_float()) { cols.div_ceil(SLAB) } else { 0 };
        let (wide, keeps_floats) = (any(is_wide), any(DType::is_float));
        let quantised = batch.quantised.items::<Slab>(rows * slabs);
        let floats = batch.floats.items(if keeps_floats { rows * float_stride(cols) } else { 0 });
        let (to_quantised, to_floats) = (Shared::new(quantised), Shared::new(floats));
        cx.each_light(
            rows,
            cols,
            #[inline(always)]
            |row, scratch| {
                let tile = tiles[tiles.partition_point(|tile| tile.first <= row) - 1];
                let mut x = self.x.row(self.sources.map_or(row, |sources| sources[row]));
                if self.norm.is_some() || keeps_floats {
                    let copy = match keeps_floats {
                        // SAFETY: each row is in one task.
                        true => unsafe { to_floats.write(row * float_stride(cols), cols) },
                        false => scratch.items(cols),
                    };
                    math::copy_normalised(s, x, self.norm, copy);
                    x = copy;
                }
                for (slab, x) in x.chunks(SLAB).take(slabs).enumerate() {
                    let place = tile.first * slabs + slab * tile.rows + row - tile.first;
                    // SAFETY: each row has its own place in each slab.
                    let pieces = unsafe { &mut to_quantised.write(place, 1)[0] };
                    for (piece, values) in pieces.iter_mut().zip(x.as_chunks().0) {
                        piece.set(s, values, wide);
                    }
                }
            },
        );
        (tiles, Activations { quantised, floats, cols })
    }
}

impl PackedLinear<'_> {
    /// `sums = panel · x + bias`
    #[inline(always)]
    fn multiply<S: Simd>(
        &self,
        s: S,
        panel: usize,
        tile: Tile,
        x: Activations,
        (sums, scratch): (&mut [f32], &mut [f32]),
    ) {
        let (Packed { dtype, rows, .. }, bytes) = (self.packed, self.pack.panel(&self.packed, tile.expert, panel));
        let of_tile = |blocks: usize| tile.first * blocks..(tile.first + tile.rows) * blocks;
        if dtype.is_float() {
            let stride = float_stride(x.cols);
            product::floats(s, dtype, bytes, Input { values: &x.floats[of_tile(stride)], stride, width: x.cols }, sums);
        } else {
            product::quantised(s, dtype, bytes, &x.quantised[of_tile(x.cols.div_ceil(SLAB))], sums, scratch);
        }
        if let Some(bias) = self.bias {
            let bias = &bias[tile.expert * rows..][..rows][panel * S::PANEL_ROWS..];
            for sums in sums.chunks_exact_mut(S::PANEL_ROWS) {
                sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
            }
        }
    }
}
