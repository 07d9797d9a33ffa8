//! How much of a card's memory things take, which placement must know before it loads them.

use std::collections::HashSet;

use super::repack::Format;
use super::stack::Stack;
use crate::program::{Linear, OpKind, Program, Weight};

/// The driver maps memory in pages of this size. Allocations of up to half a page share pages.
const PAGE_BYTES: u64 = 2 << 20;
const ALIGNMENT: u64 = 512;

pub fn allocation_bytes(bytes: u64) -> u64 {
    bytes.next_multiple_of(if bytes > PAGE_BYTES / 2 { PAGE_BYTES } else { ALIGNMENT })
}

/// The weights of each of an op's allocations, and whether they are paired, as `Lowering::matmul` stacks them.
fn stacks(op: &OpKind) -> Vec<(Vec<&Weight>, bool)> {
    let weights = op.weights();
    let (stacked, gated) = match op {
        OpKind::Matmul(op) => (op.parts.len(), op.glu.is_some()),
        OpKind::Experts(op) if op.gate().is_some() => (2, true),
        _ => (0, false),
    };
    let runs = weights[..stacked].chunk_by(|a, b| a.dtype == b.dtype);
    let together = runs.map(|run| (run.to_vec(), gated && run.len() == 2));
    together.chain(weights[stacked..].iter().map(|&weight| (vec![weight], false))).collect()
}

pub fn weight_bytes(program: &Program) -> u64 {
    let mut seen = HashSet::new();
    let mut total = 0;
    for (weights, paired) in program.ops.iter().flat_map(|op| stacks(&op.kind)) {
        let names: Vec<&str> = weights.iter().map(|weight| weight.name.as_str()).collect();
        if seen.insert((names, paired)) {
            let linears: Vec<Linear> = weights.iter().map(|&weight| Linear::new(weight.clone())).collect();
            let parts: Vec<&Linear> = linears.iter().collect();
            let groups = weights[0].matrices.len() * Stack { parts: &parts, paired }.groups();
            let (slab_bytes, header_bytes) = Format::of(weights[0].dtype).group_bytes(weights[0].cols);
            total += allocation_bytes((groups * (slab_bytes + header_bytes)) as u64);
        }
    }
    total
}
