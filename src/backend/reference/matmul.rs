//! Look-ups in, and products with, a weight.

use super::elementwise::glu;
use super::{Activations, decode, dot, norm};
use crate::program::{Embed, HeadMatmul, Linear, Lookup, Matmul, Step, table_row};
use crate::quant::DType;

pub fn embed(op: &Embed, all: &Activations, step: &Step, row: usize) -> Vec<f32> {
    let token = step.tokens[row];
    if let Some(media) = op.media.filter(|_| token.is_media()) {
        return all.row(media, row).to_vec();
    }
    let table = &op.table;
    let indices = match op.index {
        Lookup::Token if token.is_media() => vec![0],
        Lookup::Token => vec![token.0 as usize],
        Lookup::Position(axis) => vec![step.positions[row][axis] as usize],
        Lookup::Listed(list) => {
            all.row(list, row).as_chunks().0.iter().map(|&digits| table_row(digits, table.rows)).collect()
        }
    };
    let values = indices.into_iter().flat_map(|index| decode(table.dtype, table.row(0, index), table.cols));
    values.map(|x| op.scale * x).collect()
}

/// One expert's matrix, scales and bias applied to each of `inputs`.
pub fn linear(part: &Linear, all: &Activations, expert: usize, inputs: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let weight = &part.weight;
    let mut inputs = inputs.to_vec();
    if all.rounds_to_bf16 && weight.dtype == DType::BF16 {
        for x in inputs.iter_mut().flatten() {
            *x = half::bf16::from_f32(*x).to_f32();
        }
    }
    let mut outputs = vec![Vec::new(); inputs.len()];
    for row in 0..weight.rows {
        let values = decode(weight.dtype, weight.row(expert, row), weight.cols);
        let scale = part.scales.as_ref().map_or(1.0, |scales| scales[expert * weight.rows + row]);
        let bias = part.bias.as_ref().map_or(0.0, |bias| bias[expert * weight.rows + row]);
        for (out, x) in outputs.iter_mut().zip(&inputs) {
            out.push(scale * dot(&values, x) + bias);
        }
    }
    outputs
}

pub fn run(op: &Matmul, all: &Activations, rows: usize) -> Vec<Vec<f32>> {
    if rows == 0 {
        return Vec::new();
    }
    let inputs: Vec<_> = (0..rows).map(|row| norm::rms(op.norm.as_ref(), all.row(op.x, row))).collect();
    let parts: Vec<_> = op.parts.iter().map(|part| linear(part, all, 0, &inputs)).collect();
    let combine = |row: usize| match op.glu {
        Some(kind) => glu(kind, &parts[0][row], &parts[1][row]),
        None => parts.iter().flat_map(|part| &part[row]).copied().collect(),
    };
    (0..rows).map(|row| all.add(combine(row), op.scale, op.residual, row)).collect()
}

pub fn by_head(op: &HeadMatmul, all: &Activations, rows: usize) -> Vec<Vec<f32>> {
    let of_head = |head: usize| {
        let x = op.x.columns(head * op.stride() + op.first, op.stack.weight.cols);
        linear(&op.stack, all, head, &(0..rows).map(|row| all.row(x, row).to_vec()).collect::<Vec<_>>())
    };
    let heads: Vec<_> = (0..op.heads()).map(of_head).collect();
    (0..rows).map(|row| heads.iter().flat_map(|head| &head[row]).copied().collect()).collect()
}
