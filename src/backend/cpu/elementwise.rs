//! The ops that treat every column alike, a task for each row.

use super::memory::Output;
use super::simd::Simd;
use super::{Context, math};
use crate::program::{Elementwise, View};

pub fn run<S: Simd>(cx: Context<S>, op: &Elementwise, out: Output) {
    let s = cx.s;
    let buffers = cx.buffers;
    cx.each_row(
        out,
        #[inline(always)]
        |row, out, _| {
            let of = |view| buffers.input(view).row(row);
            match *op {
                Elementwise::Glu { glu, gate, up } => {
                    let gate = of(gate);
                    let up = of(up);
                    update!(s, out, |i, _| math::glu(s, glu, s.load_some(&gate[i..]), s.load_some(&up[i..])));
                }
                Elementwise::GatedAdd { base, x, gate } => {
                    let base = of(base);
                    let x = of(x);
                    let share = math::gated(s, s.splat(1.0), s.splat(of(gate)[0]));
                    update!(s, out, |i, _| s.fma(s.load_some(&x[i..]), share, s.load_some(&base[i..])));
                }
                Elementwise::Concat { left, right } => {
                    out[..left.width].copy_from_slice(of(left));
                    out[left.width..].copy_from_slice(of(right));
                }
                Elementwise::Activate { x, activation } => {
                    out.copy_from_slice(of(x));
                    math::activate(s, activation, out);
                }
                Elementwise::Add { left, right } => {
                    let left = of(left);
                    let right = of(right);
                    update!(s, out, |i, _| s.load_some(&left[i..]) + s.load_some(&right[i..]));
                }
                Elementwise::Multiply { x, factors } => multiply(s, of(x), of(factors), out),
                Elementwise::Clamp { x, low, high } => {
                    let x = of(x);
                    update!(s, out, |i, _| math::clamp(s, s.load_some(&x[i..]), low, high));
                }
                Elementwise::Pick { left, right, ref columns } => pick(of(left), of(right), columns, out),
                Elementwise::SoftCap { x, cap } => {
                    let x = of(x);
                    update!(s, out, |i, _| math::soft_cap(s, s.load_some(&x[i..]), cap));
                }
            }
        },
    );
}

#[inline(always)]
fn multiply<S: Simd>(s: S, x: &[f32], factors: &[f32], out: &mut [f32]) {
    if factors.len() == x.len() {
        update!(s, out, |i, _| s.load_some(&x[i..]) * s.load_some(&factors[i..]));
        return;
    }
    let run = x.len() / factors.len();
    for ((out, x), &factor) in out.chunks_mut(run).zip(x.chunks(run)).zip(factors) {
        update!(s, out, |i, _| s.load_some(&x[i..]) * s.splat(factor));
    }
}

#[inline(always)]
fn pick(left: &[f32], right: &[f32], columns: &[f32], out: &mut [f32]) {
    for (out, &column) in out.iter_mut().zip(columns) {
        *out = match usize::try_from(column as i32) {
            Ok(column) if column < left.len() => left[column],
            Ok(column) => right[column - left.len()],
            Err(_) => 0.0,
        };
    }
}

pub fn gather_rows<S: Simd>(cx: Context<S>, x: View, out: Output) {
    let x = cx.input(x);
    let outputs = &cx.step.outputs;
    cx.each_row(out, |row, out, _| out.copy_from_slice(x.row(outputs[row] as usize)));
}
