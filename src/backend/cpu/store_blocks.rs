//! The norm and rotation of a block's entry, and its write to the cache, a task for each row.

use super::cells::encode;
use super::memory::Output;
use super::pools::{KEYS, Layer};
use super::rope_store::{fill_angles, rotate};
use super::simd::Simd;
use super::{Context, math};
use crate::program::{AXES, StoreBlocks};

pub fn run<S: Simd>(cx: Context<S>, op: &StoreBlocks, layer: Layer, out: Output) {
    let Context { s, step, .. } = cx;
    let x = cx.input(op.x);
    cx.each_row(
        out,
        #[inline(always)]
        |row, out, scratch| {
            let (span, cell) = step.locate(row);
            let angles = scratch.items(2 * op.rope.frequencies.len());
            fill_angles(&op.rope, [(cell - cell % layer.shape.block) as u32; AXES], angles);
            math::copy_normalised(s, x.row(row), op.norm.as_ref(), out);
            rotate(out, op.rope.pairing, angles);
            if (cell + 1) % layer.shape.entry_cells() == 0 {
                // SAFETY: one row ends the cells of this entry.
                encode(s, layer.dtypes[KEYS], out, unsafe { layer.write(span, KEYS, 0, cell) });
            }
        },
    );
}
