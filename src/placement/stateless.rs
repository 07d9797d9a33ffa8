//! A program that keeps nothing and takes rows of floats: an image's encoder, or the head after pooling.

use std::sync::Arc;

use super::memory::load;
use crate::Token;
use crate::backend::{Backend, Device, Limits};
use crate::error::Result;
use crate::models::{FEATURES, HIDDEN};
use crate::program::{AXES, CacheType, HiddenRows, Position, Program, RowBlock, Step};

pub struct Stateless {
    backend: Box<dyn Backend>,
    /// The length of a row of its input.
    pub width: usize,
    pub max_rows: usize,
}

impl Stateless {
    pub fn load(device: &dyn Device, program: &Program, max_rows: usize) -> Result<Self> {
        Self::load_for_spans(device, program, max_rows, 1)
    }

    pub fn load_for_spans(device: &dyn Device, program: &Program, max_rows: usize, max_spans: usize) -> Result<Self> {
        let limits = Limits {
            max_rows,
            max_spans,
            max_outputs: 1,
            max_cells: max_rows,
            pages: Vec::new(),
            cache_type: CacheType::F16,
            poison: false,
            deterministic: false,
            residency: Default::default(),
        };
        Ok(Self {
            backend: load(device, program, &limits)?,
            width: program.buffer(program.input(FEATURES)?).width,
            max_rows,
        })
    }

    /// Takes all the rows as one span. The result stays on the device.
    pub fn run(&mut self, features: Vec<f32>) -> Result<Arc<dyn RowBlock>> {
        let rows = features.len() / self.width;
        self.run_spans(features, &vec![[0; AXES]; rows], &[rows])
    }

    /// The same for spans of these lengths.
    pub fn run_spans(
        &mut self,
        features: Vec<f32>,
        positions: &[Position],
        spans: &[usize],
    ) -> Result<Arc<dyn RowBlock>> {
        let rows = positions.len();
        let mut step = Step::default();
        for &length in spans {
            step.push(&vec![Token(0); length], 0, Vec::new(), None, 0);
        }
        step.positions = positions.to_vec();
        step.set_input(FEATURES, features);
        step.hidden.push(HiddenRows { name: HIDDEN, rows: 0..rows });
        Ok(self.backend.compute(&step)?.hidden.remove(0))
    }
}
