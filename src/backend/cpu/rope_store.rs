//! Q and K norms, rotation, and the cache write, a task for each row.

use super::cells::encode;
use super::formats::PIECE;
use super::memory::{Input, Output, Scratch, Shared};
use super::pools::{KEYS, Layer, VALUES};
use super::simd::Simd;
use super::{Context, math};
use crate::program::{KvLayer, PAGE_CELLS, Pairing, Position, Rope, RopeStore};
use crate::quant::DType;

/// Each row's cosines, then sines, for each rotation in a program. Layers share a few, so a step computes few.
#[derive(Default)]
pub struct Angles {
    /// With whether the table is for the current step.
    tables: Vec<(Rope, bool, Scratch)>,
}

impl Angles {
    pub fn expire(&mut self) {
        for (_, fresh, _) in self.tables.iter_mut() {
            *fresh = false;
        }
    }

    fn table<S: Simd>(&mut self, cx: Context<S>, rope: &Rope) -> Input<'_> {
        let same = |known: &Rope| {
            known.magnitude == rope.magnitude && known.frequencies == rope.frequencies && known.axes == rope.axes
        };
        let index = self.tables.iter().position(|(known, ..)| same(known)).unwrap_or_else(|| {
            self.tables.push((rope.clone(), false, Scratch::default()));
            self.tables.len() - 1
        });
        let ((_, fresh, table), pairs, positions) =
            (&mut self.tables[index], rope.frequencies.len(), &cx.step.positions);
        let [table] = table.floats([cx.rows * 2 * pairs]);
        if !std::mem::replace(fresh, true) {
            cx.each_row(Output { values: Shared::new(table), width: 2 * pairs }, |row, out, _| {
                fill_angles(rope, positions[row], out);
            });
        }
        Input::dense(table, 2 * pairs)
    }
}

/// The cosines, then the sines.
pub fn fill_angles(rope: &Rope, position: Position, out: &mut [f32]) {
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (sin, cos) = (position[rope.axis(pair)] as f32 * frequency).sin_cos();
        out[pair] = rope.magnitude * cos;
        out[rope.frequencies.len() + pair] = rope.magnitude * sin;
    }
}

#[inline(always)]
pub fn rotate(x: &mut [f32], pairing: Pairing, angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turns = cosines.iter().zip(sines);
    let turn =
        |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    match pairing {
        Pairing::Adjacent => {
            for ([a, b], angle) in x.as_chunks_mut().0.iter_mut().zip(turns) {
                turn(a, b, angle);
            }
        }
        Pairing::Halves => {
            let (first, second) = x.split_at_mut(sines.len());
            for ((a, b), angle) in first.iter_mut().zip(second).zip(turns) {
                turn(a, b, angle);
            }
        }
    }
}

/// Spreads an encoded key over its cell's column of a page.
///
/// # Safety
/// Nothing else may use this cell of the page meanwhile.
#[inline(always)]
unsafe fn scatter(dtype: DType, key: &[u8], page: Shared<u8>, cell: usize) {
    let put = |at: usize, size: usize| {
        // SAFETY: these bytes belong to the cell.
        unsafe { page.write(at * PAGE_CELLS + cell * size, size) }.copy_from_slice(&key[at..at + size]);
    };
    if dtype.is_float() {
        for i in 0..key.len() / 2 {
            put(2 * i, 2);
        }
    } else {
        super::pools::key_fields(dtype, key.len() / dtype.block_bytes() * PIECE).for_each(|(at, size)| match size {
            1 => put(at, 1),
            _ => put(at, 2),
        });
    }
}

pub fn run<S: Simd>(cx: Context<S>, op: &RopeStore, layer: Layer, angles: &mut Angles, out: Output) {
    let s = cx.s;
    let step = cx.step;
    let q = cx.input(op.q);
    let angles = angles.table(cx, &op.rope);
    let positions = &cx.step.positions;
    let store = op.store.as_ref().map(|store| (store, cx.input(store.k), cx.input(store.v)));
    let KvLayer { kv_heads, head_dim, latent, .. } = layer.shape;
    let key_bytes = layer.dtypes[KEYS].row_bytes(head_dim);
    cx.each_row(
        out,
        #[inline(always)]
        |row, out, scratch| {
            for (head, out) in out.chunks_exact_mut(head_dim).enumerate() {
                math::copy_normalised(s, &q.row(row)[head * op.q_stride..][..head_dim], op.q_norm.as_ref(), out);
                rotate(out, op.rope.pairing, angles.row(row));
            }
            if let Some(temperature) = op.temperature {
                let factor = s.splat(temperature.at(positions[row][0]));
                update!(s, out, |_, q| q * factor);
            }
            let Some((store, k, v)) = store else { return };
            let (span, cell) = step.locate(row);
            let [x, key] = scratch.floats([head_dim; 2]);
            let key = &mut bytemuck::cast_slice_mut(key)[..key_bytes];
            for head in 0..kv_heads {
                math::copy_normalised(s, &k.row(row)[head * head_dim..][..head_dim], store.k_norm.as_ref(), x);
                rotate(x, op.rope.pairing, angles.row(row));
                encode(s, layer.dtypes[KEYS], x, key);
                if layer.is_transposed {
                    // SAFETY: each row has a cell of its own.
                    unsafe { scatter(layer.dtypes[KEYS], key, layer.head(span, KEYS, head, cell), cell % PAGE_CELLS) };
                } else {
                    // SAFETY: as above.
                    unsafe { layer.write(span, KEYS, head, cell) }.copy_from_slice(key);
                }
                if latent {
                    continue;
                }
                // SAFETY: as above.
                let value = unsafe { layer.write(span, VALUES, head, cell) };
                math::copy_normalised(s, &v.row(row)[head * head_dim..][..head_dim], store.v_norm.as_ref(), x);
                encode(s, layer.dtypes[VALUES], x, value);
            }
        },
    );
}
