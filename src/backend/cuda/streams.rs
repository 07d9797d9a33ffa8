//! Launches for kernels/streams.cu.

use super::driver::module;
use super::lower::{Lowering, threads_for};
use super::params::arguments;
use crate::error::Result;
use crate::program::Streams;

impl Lowering<'_> {
    pub fn streams(&mut self, op: &Streams) -> Result<()> {
        let Self { layout, out, rows, .. } = *self;
        let (kernel, grid, threads, arguments) = match *op {
            Streams::Read { x, gates, floor, scale, .. } => {
                let run = gates.map_or(1, |gates| x.width / gates.width) as u32;
                let arguments = arguments![out, layout.view(x), layout.view(gates), run, floor, scale];
                ("read_streams", [rows, op.width().div_ceil(256), 1], threads_for(op.width(), 256), arguments)
            }
            Streams::Write { x, y, gates, mixing } => {
                let arguments =
                    arguments![out, layout.view(x), layout.view(y), layout.view(gates), layout.view(mixing)];
                ("write_streams", [rows, y.width.div_ceil(256), gates.width], threads_for(y.width, 256), arguments)
            }
            Streams::Balance { logits, count, rounds, eps } => {
                let arguments = arguments![out, layout.view(logits), count as u32, rounds as u32, eps];
                ("balance_streams", [rows, 1, 1], 32, arguments)
            }
            Streams::Offer { keys, queries, value } => {
                let arguments = arguments![out, layout.view(keys), layout.view(queries), layout.view(value)];
                ("offer_streams", [rows, keys.width / value.width, 1], threads_for(value.width, 1024), arguments)
            }
        };
        self.launch((module!("streams"), kernel), grid, threads, 0, arguments)
    }
}
