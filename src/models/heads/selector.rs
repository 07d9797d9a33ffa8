//! DFlash2's selector, which chooses among each row's likeliest tokens by how well they follow the one before.

use super::STATE;
use crate::Token;
use crate::error::Result;
use crate::models::blocks::net::Net;
use crate::program::{View, Weight};
use crate::quant;

#[derive(Clone)]
pub struct Selector {
    /// How many of a row's likeliest tokens it chooses among.
    pub candidates: usize,
    predecessors: Weight,
    successors: Weight,
}

impl Selector {
    /// Adds the output [`STATE`], which has each row's gate.
    pub(super) fn new(net: &mut Net, x: View, vocabulary: usize) -> Result<Self> {
        let rank = net.size("selector_rank")?;
        let gate = net.project(x, None, vec![net.linear("selector_hidden", net.width, Some(rank))?]);
        net.ops.expose(STATE, gate);
        Ok(Self {
            candidates: net.size("selector_top_k")?,
            predecessors: net.linear("selector_predecessor", rank, Some(vocabulary))?.weight,
            successors: net.linear("selector_successor", rank, Some(vocabulary))?.weight,
        })
    }

    /// Adds to each candidate's logit what it gains by following `previous`.
    pub fn score(&self, previous: Token, gate: &[f32], candidates: &mut [(Token, f32)]) {
        let row = |table: &Weight, token: Token| {
            let mut values = vec![0.0; table.cols];
            quant::decode(table.dtype, table.row(0, token.0 as usize), &mut values);
            values
        };
        let wanted: Vec<f32> = row(&self.predecessors, previous).iter().zip(gate).map(|(a, b)| a * b).collect();
        for (token, score) in candidates {
            *score += row(&self.successors, *token).iter().zip(&wanted).map(|(a, b)| a * b).sum::<f32>();
        }
    }
}
