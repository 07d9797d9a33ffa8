//! The norm and rotation of a block's entry, and its write to the cache.

use super::rope_store::rotate;
use super::{Activations, Half, Pools, norm};
use crate::error::Result;
use crate::program::{AXES, Step, StoreBlocks};
use crate::quant;

pub fn run(op: &StoreBlocks, all: &Activations, step: &Step, pools: &mut Pools) -> Result<Vec<Vec<f32>>> {
    let layer = pools.spec.layers[op.layer];
    let mut out = Vec::new();
    for span in &step.spans {
        for (row, cell) in span.cells() {
            let first = (cell - cell % layer.block) as u32;
            let entry = rotate(&op.rope, norm::rms(op.norm.as_ref(), all.row(op.x, row)), [first; AXES]);
            if (cell + 1) % layer.entry_cells() == 0 {
                let (dtype, place) = pools.cell(span, op.layer, Half::K, 0, cell);
                let mut bytes = Vec::new();
                quant::encode(dtype, &entry, &mut bytes)?;
                place.copy_from_slice(&bytes);
            }
            out.push(entry);
        }
    }
    Ok(out)
}
