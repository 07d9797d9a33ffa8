//! Look-ups in, and products with, a weight.
//!
//! A product has two rounds of tasks: one for each activation row, which normalises and quantises it, then one for
//! each tile of rows and panel of weights, which multiplies them and applies bias, GLU and residual.

use super::formats::PIECE;
use super::memory::{Input, Output, Scratch, Shared};
use super::panels::{Pack, Packed};
use super::rounding::{Quantised, Rounding};
use super::simd::Simd;
use super::{Context, floats, math, product};
use crate::program::{Embed, Glu, LOGIT_BLOCK, Linear, Lookup, Matmul, Rms, table_row};
use crate::quant::{self, DType};

/// About the most rows in a tile, whose sums must stay in the L1 cache and whose activations in the L2.
const TILE_ROWS: usize = 90;
/// The most parts that a product has.
const PARTS: usize = 4;

pub fn embed<S: Simd>(cx: Context<S>, op: &Embed, out: Output) {
    let step = cx.step;
    let table = &op.table;
    let packed = cx.weights.find(table);
    let media = op.media.map(|view| cx.input(view));
    let buffers = cx.buffers;
    let lookups = cx.rows * op.lookups();
    let index_of = |lookup: usize| {
        let row = lookup / op.lookups();
        match op.index {
            Lookup::Token if step.tokens[row].is_media() => 0,
            Lookup::Token => step.tokens[row].0 as usize,
            Lookup::Position(axis) => step.positions[row][axis] as usize,
            Lookup::Listed(list) => {
                table_row(buffers.input(list).row(row).as_chunks().0[lookup % op.lookups()], table.rows)
            }
        }
    };
    cx.weights.request_rows(table, (0..lookups).map(index_of));
    // A task for each of the table's rows, so that those which must come from the disk are waited for together.
    cx.with_rows(lookups).each_row(Output { width: table.cols, ..out }, |lookup, out, scratch| {
        let row = lookup / op.lookups();
        if let Some(media) = media.filter(|_| step.tokens[row].is_media()) {
            return out.copy_from_slice(media.row(row));
        }
        let index = index_of(lookup);
        let bytes = match &packed {
            Some((pack, packed)) => {
                let bytes = scratch.items(table.dtype.row_bytes(table.cols));
                pack.row(packed, index, bytes);
                bytes
            }
            None => table.row(0, index),
        };
        quant::decode(table.dtype, bytes, out);
        for value in out.iter_mut() {
            *value *= op.scale;
        }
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
    /// One for each form that the parts need.
    activations: [Scratch; PARTS],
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
    /// The blocks of [`LOGIT_BLOCK`] columns to compute, in rising order, if not all.
    pub blocks: Option<&'a [usize]>,
}

impl<'a> Product<'a> {
    pub fn plain(x: Input<'a>) -> Self {
        Self { x, sources: None, norm: None, glu: None, scale: 1.0, residual: None, blocks: None }
    }
}

#[derive(Clone, Copy)]
struct PackedLinear<'a> {
    /// `None` for experts that stay in the file.
    pack: Option<&'a Pack>,
    packed: Packed,
    linear: &'a Linear,
    form: Form,
}

/// What a weight's type needs of its activations.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    /// `[row][float_stride]`
    Floats,
    Bf16,
    /// `[tile][piece][row]`
    Bytes(Rounding),
}

impl Form {
    fn of(dtype: DType) -> Self {
        match dtype {
            DType::BF16 => Self::Bf16,
            _ if dtype.is_float() => Self::Floats,
            _ => Self::Bytes(product::rounding(dtype)),
        }
    }

    /// The room for a row.
    fn floats(self, cols: usize) -> usize {
        match self {
            Self::Floats | Self::Bf16 => float_stride(cols),
            Self::Bytes(_) => cols / PIECE * QUANTISED_FLOATS,
        }
    }
}

const QUANTISED_FLOATS: usize = size_of::<Quantised>() / size_of::<f32>();

/// Rows a power of two apart would compete for the same sets of the L1 cache.
fn float_stride(cols: usize) -> usize {
    cols.next_multiple_of(16) + 16
}

pub fn run<S: Simd>(cx: Context<S>, op: &Matmul, gives_logits: bool, batch: &mut Batch, out: Output) {
    batch.arrange([cx.rows]);
    let x = cx.input(op.x);
    let residual = op.residual.map(|view| cx.input(view));
    let blocks = cx.step.logit_blocks.as_deref().filter(|_| gives_logits && op.parts.len() == 1);
    let product = Product { x, sources: None, norm: op.norm.as_ref(), glu: op.glu, scale: op.scale, residual, blocks };
    if blocks.is_some() {
        cx.each_row(out, |_, out, _| out.fill(f32::NEG_INFINITY));
    }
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
        let s = cx.s;
        let weights = cx.weights;
        let mut linears = linears.map(|linear| {
            let (pack, packed) = weights.find(&linear.weight).unzip();
            let packed = packed.unwrap_or_else(|| Packed::new(&linear.weight, S::LANES));
            PackedLinear { pack, packed, linear, form: Form::of(packed.dtype) }
        });
        let mut parts = [linears.next().expect("a product has a part"); PARTS];
        let count = 1 + linears.enumerate().map(|(i, part)| parts[i + 1] = part).count();
        let parts = &parts[..count];
        let (tiles, x) = self.prepare(cx, parts, batch);

        let in_file = parts.iter().filter(|part| part.pack.is_none());
        let room = in_file.map(|part| part.packed.panel_bytes().div_ceil(4)).max().unwrap_or(0);
        let side_by_side = if self.glu.is_some() { &parts[..1] } else { parts };
        let all_panels: usize = side_by_side.iter().map(|part| part.packed.panels).sum();
        const { assert!(LOGIT_BLOCK.is_multiple_of(S::PANEL_ROWS)) };
        assert!(self.blocks.is_none_or(|blocks| blocks.is_sorted_by(|a, b| a < b)));
        let in_block = LOGIT_BLOCK / S::PANEL_ROWS;
        let panels = self.blocks.map_or(all_panels, |blocks| blocks.len() * in_block);
        cx.each(
            tiles.len() * panels,
            #[inline(always)]
            |task, scratch| {
                let tile = tiles[task / panels];
                let mut panel = task % panels;
                if let Some(blocks) = self.blocks {
                    panel = blocks[panel / in_block] * in_block + panel % in_block;
                }
                // The last block may be short.
                if panel >= all_panels {
                    return;
                }
                let mut part = 0;
                let mut column = 0;
                while panel >= parts[part].packed.panels {
                    panel -= parts[part].packed.panels;
                    column += parts[part].packed.rows;
                    part += 1;
                }
                let [sums, ups, room] = scratch.floats([tile.rows * S::PANEL_ROWS, tile.rows * S::PANEL_ROWS, room]);
                parts[part].multiply(s, panel, tile, x[part], sums, room);
                if let Some(kind) = self.glu {
                    parts[1].multiply(s, panel, tile, x[1], ups, room);
                    update!(s, sums, |i, gate| math::glu(s, kind, gate, s.load(&ups[i..])));
                }
                let width = S::PANEL_ROWS.min(parts[part].packed.rows - panel * S::PANEL_ROWS);
                let column = column + panel * S::PANEL_ROWS;
                let scale = s.splat(self.scale);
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

    /// The tiles, and each part's activations.
    fn prepare<'a, S: Simd>(
        &self,
        cx: Context<S>,
        parts: &[PackedLinear],
        batch: &'a mut Batch,
    ) -> (&'a [Tile], [Input<'a>; PARTS]) {
        let s = cx.s;
        let cols = self.x.width;
        let tiles = &batch.tiles[..];
        let rows = tiles.last().map_or(0, |tile| tile.first + tile.rows);
        // Parts that need the same form share the first one's.
        let first_with = |form: Form| parts.iter().position(|part| part.form == form).unwrap_or_default();
        let mut forms: [Option<(Form, Shared<f32>)>; PARTS] = [None; PARTS];
        for (index, (part, room)) in parts.iter().zip(&mut batch.activations).enumerate() {
            if first_with(part.form) == index {
                forms[index] = Some((part.form, Shared::new(room.items(rows * part.form.floats(cols)))));
            }
        }
        cx.each_light(
            rows,
            cols,
            #[inline(always)]
            |row, scratch| {
                let tile = tiles[tiles.partition_point(|tile| tile.first <= row) - 1];
                let mut x = self.x.row(self.sources.map_or(row, |sources| sources[row]));
                if self.norm.is_some() {
                    let copy = scratch.items(cols);
                    math::copy_normalised(s, x, self.norm, copy);
                    x = copy;
                }
                for &(form, room) in forms.iter().flatten() {
                    let stride = form.floats(cols);
                    let Form::Bytes(rounding) = form else {
                        // SAFETY: each row is in one task.
                        let to = unsafe { room.write(row * stride, cols.next_multiple_of(2)) };
                        to[..cols].copy_from_slice(x);
                        to[cols..].fill(0.0);
                        if form == Form::Bf16 {
                            floats::prepare_for_bf16(s, to);
                        }
                        continue;
                    };
                    for (piece, values) in x.as_chunks().0.iter().enumerate() {
                        let place = tile.first * stride + (piece * tile.rows + row - tile.first) * QUANTISED_FLOATS;
                        // SAFETY: each row has its own place in each piece.
                        let to = unsafe { room.write(place, QUANTISED_FLOATS) };
                        bytemuck::cast_slice_mut::<f32, Quantised>(to)[0].set(s, values, rounding);
                    }
                }
            },
        );
        let input = |part: &PackedLinear| {
            let (form, room) = forms[first_with(part.form)].expect("the first part with each form has it");
            let stride = form.floats(cols);
            // SAFETY: the tasks that wrote it are done.
            Input { values: unsafe { room.read(0, rows * stride) }, stride, width: cols }
        };
        (tiles, std::array::from_fn(|index| input(&parts[index.min(parts.len() - 1)])))
    }
}

impl PackedLinear<'_> {
    /// `sums = scales * (panel · x) + bias`
    #[inline(always)]
    fn multiply<S: Simd>(&self, s: S, panel: usize, tile: Tile, x: Input, sums: &mut [f32], room: &mut [f32]) {
        let Packed { dtype, rows, .. } = self.packed;
        let weights = match self.pack {
            Some(pack) => pack.panel(&self.packed, tile.expert, panel),
            None => {
                self.packed.gather(&self.linear.weight, tile.expert, panel, S::LANES, bytemuck::cast_slice_mut(room))
            }
        };
        let values = &x.values[tile.first * x.stride..][..tile.rows * x.stride];
        match self.form {
            Form::Bytes(_) => product::multiply(s, dtype, weights, bytemuck::cast_slice(values), sums),
            Form::Floats | Form::Bf16 => floats::multiply(s, dtype, weights, Input { values, ..x }, sums),
        }
        let first = tile.expert * rows + panel * S::PANEL_ROWS;
        if let Some(scales) = &self.linear.scales {
            for sums in sums.chunks_exact_mut(S::PANEL_ROWS) {
                for (sum, scale) in sums.iter_mut().zip(&scales[first..]) {
                    *sum *= scale;
                }
            }
        }
        if let Some(bias) = &self.linear.bias {
            for sums in sums.chunks_exact_mut(S::PANEL_ROWS) {
                for (sum, bias) in sums.iter_mut().zip(&bias[first..]) {
                    *sum += bias;
                }
            }
        }
    }
}
