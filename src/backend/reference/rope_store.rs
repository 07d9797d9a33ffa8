//! Q and K norms, rotation, and the cache write.

use super::{Activations, Half, Pools, norm};
use crate::error::Result;
use crate::program::{KvLayer, Pairing, Position, Rope, RopeStore, Step};
use crate::quant;

pub fn rotate(rope: &Rope, mut x: Vec<f32>, position: Position) -> Vec<f32> {
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (i, j) = match rope.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + rope.frequencies.len()),
        };
        let (sin, cos) = (position[rope.axis(pair)] as f32 * frequency).sin_cos();
        (x[i], x[j]) = (rope.magnitude * (x[i] * cos - x[j] * sin), rope.magnitude * (x[i] * sin + x[j] * cos));
    }
    x
}

pub fn run(op: &RopeStore, all: &Activations, step: &Step, pools: &mut Pools) -> Result<Vec<Vec<f32>>> {
    let KvLayer { kv_heads, head_dim, latent, .. } = pools.spec.layers[op.layer];
    let mut out = Vec::new();
    for (span, (row, cell)) in step.spans.iter().flat_map(|span| span.cells().map(move |at| (span, at))) {
        let position = step.positions[row];
        for head in 0..op.heads {
            let q = &all.row(op.q, row)[head * op.q_stride..][..head_dim];
            let factor = op.temperature.map_or(1.0, |temperature| temperature.at(position[0]));
            let rotated = rotate(&op.rope, norm::rms(op.q_norm.as_ref(), q), position);
            out.push(rotated.into_iter().map(|value| factor * value).collect());
        }
        let Some(store) = &op.store else { continue };
        for head in 0..kv_heads {
            let of = |view| &all.row(view, row)[head * head_dim..][..head_dim];
            let k = rotate(&op.rope, norm::rms(store.k_norm.as_ref(), of(store.k)), position);
            let v = norm::rms(store.v_norm.as_ref(), of(store.v));
            for (half, values) in [(Half::K, k), (Half::V, v)].into_iter().take(if latent { 1 } else { 2 }) {
                let (dtype, place) = pools.cell(span, op.layer, half, head, cell);
                let mut bytes = Vec::new();
                quant::encode(dtype, &values, &mut bytes)?;
                place.copy_from_slice(&bytes);
            }
        }
    }
    Ok(out)
}
