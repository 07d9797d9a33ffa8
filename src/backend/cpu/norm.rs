//! RMS normalisation and LayerNorm, a task for each row.

use super::memory::Output;
use super::simd::Simd;
use super::{Context, math};
use crate::program::{Gating, Norm};

pub fn run<S: Simd>(cx: Context<S>, op: &Norm, out: Output) {
    let s = cx.s;
    let x = cx.input(op.x);
    let residual = op.residual.map(|view| cx.input(view));
    let gate = op.gate.map(|(when, view)| (when, cx.input(view)));
    cx.each_row(
        out,
        #[inline(always)]
        |row, out, _| {
            out.copy_from_slice(x.row(row));
            if let Some((Gating::Before, gate)) = gate {
                update!(s, out, |i, y| y * math::silu(s, s.load_some(&gate.row(row)[i..])));
            }
            for (y, weight) in out.chunks_mut(op.group).zip(op.rms.weight.chunks(op.group)) {
                if op.centred {
                    math::centre(s, y);
                }
                math::normalise(s, y, weight, op.rms.eps);
            }
            if let Some(bias) = &op.bias {
                update!(s, out, |i, y| y + s.load_some(&bias[i..]));
            }
            if let Some((Gating::After, gate)) = gate {
                update!(s, out, |i, y| y * math::silu(s, s.load_some(&gate.row(row)[i..])));
            }
            if let Some(residual) = residual {
                update!(s, out, |i, y| y + s.load_some(&residual.row(row)[i..]));
            }
            update!(s, out, |_, y| y * s.splat(op.scale));
        },
    );
}
