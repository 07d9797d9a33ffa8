//! A program that keeps nothing and takes rows of floats: an image's encoder, or the head after pooling.

use std::sync::Arc;

use super::memory::load;
use crate::Token;
use crate::backend::{Backend, Device, Limits};
use crate::error::Result;
use crate::models::{FEATURES, HIDDEN};
use crate::program::{CacheType, HiddenRows, Program, RowBlock, Step};

pub struct Stateless {
    backend: Box<dyn Backend>,
    /// The length of a row of its input.
    pub width: usize,
}

impl Stateless {
    pub fn load(device: &dyn Device, program: &Program, max_rows: usize) -> Result<Self> {
        let limits = Limits {
            max_rows,
            max_spans: 1,
            max_outputs: 1,
            max_cells: max_rows,
            pages: Vec::new(),
            cache_type: CacheType::F16,
            poison: false,
        };
        Ok(Self { backend: load(device, program, &limits)?, width: program.buffer(program.input(FEATURES)?).width })
    }

    /// Takes all the rows as one span. The result stays on the device.
    pub fn run(&mut self, features: Vec<f32>) -> Result<Arc<dyn RowBlock>> {
        let rows = features.len() / self.width;
        let mut step = Step::default();
        step.push(&vec![Token(0); rows], 0, Vec::new(), None, 0);
        step.set_input(FEATURES, features);
        step.hidden.push(HiddenRows { name: HIDDEN, rows: 0..rows });
        Ok(self.backend.compute(&step)?.hidden.remove(0))
    }
}
