//! Launches for kernels/ceilings.cu.

use super::driver::{Memory, Stream, module};
use super::params::arguments;
use crate::backend::{Ceilings, best_time};
use crate::error::Result;

/// The longest that `multiply` is made to run, in turns and in seconds.
const MOST_TURNS: usize = 1 << 14;
const LONG_ENOUGH: f64 = 2e-3;

pub fn measure(stream: &Stream, bytes: usize) -> Result<Ceilings> {
    let context = &stream.context;
    let blocks = 4 * stream.context.card.multiprocessors;
    let [to, from] = [Memory::new(context, bytes.max(4 * 256 * blocks))?, Memory::new(context, bytes)?];
    stream.fill(from.address, bytes, 1)?;
    let time = |name, blocks, arguments| {
        let launch = [context.prepare((module!("ceilings"), name), false, [blocks, 1, 1], 256, 0, arguments)?];
        best_time(|| Ok(stream.time(&launch, &[0, 1])?[0]))
    };
    let copying = time("copy", bytes / (16 * 256), arguments![to.address, from.address])?;
    let reading = time("read_only", bytes / (64 * 256), arguments![to.address, from.address])?;
    let mut turns = 1;
    loop {
        let seconds = time("multiply", blocks, arguments![to.address, turns as u32])?;
        if seconds >= LONG_ENOUGH || turns == MOST_TURNS {
            let operations = blocks * 8 * turns * 8 * (2 * 16 * 8 * 16);
            return Ok(Ceilings {
                bytes_per_second: bytes as f64 / reading.min(copying / 2.0),
                operations_per_second: operations as f64 / seconds,
                float_operations_per_second: operations as f64 / seconds,
            });
        }
        turns *= 4;
    }
}
