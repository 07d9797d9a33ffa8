//! The most that the CPU can do, for `segno bench kernels` to measure the kernels against.

use std::hint::black_box;
use std::time::Instant;

use super::memory;
use super::simd::Simd;
use super::team::Threads;
use crate::backend::{Ceilings, best_time};
use crate::error::Result;

const TASKS: usize = 256;
const TURNS: usize = 4096;

pub fn measure<S: Simd>(s: S, threads: &Threads, bytes: usize) -> Result<Ceilings> {
    let time = |task: &(dyn Fn(usize) + Sync)| {
        threads.enter(|team| {
            best_time(|| {
                let start = Instant::now();
                team.run(TASKS, &|index, _| task(index));
                Ok(start.elapsed())
            })
        })
    };
    let mut memory = memory::reserve(bytes, "the bandwidth test")?;
    memory.fill(1);
    // Several streams at once keep more misses in flight than one does.
    let (part, vector) = (bytes / TASKS / 8, 4 * S::LANES);
    let reading = time(&|task| {
        s.enable(
            #[inline(always)]
            || {
                let (own, mut sum) = (&memory[8 * part * task..][..8 * part], s.int(0));
                for at in (0..part).step_by(vector) {
                    eight!(stream => sum = sum ^ s.load_u32(&own[stream * part + at..]));
                }
                black_box(sum);
            },
        )
    })?;
    // Products of 4-bit codes and bytes, from registers.
    let multiplying = time(&|_| {
        s.enable(
            #[inline(always)]
            || {
                let (mut codes, mut total) = (black_box([s.int(0x0102_0304); 2]), s.int(0));
                let bytes = black_box([s.int(0x0506_0708); 4]);
                for _ in 0..TURNS {
                    let mut dots = [s.int(0); 8];
                    eight!(_step => {
                        dots = eight!(i => s.settle(s.dot(dots[i], codes[i % 2], bytes[i / 2])));
                        codes = black_box(codes);
                    });
                    eight!(i => total = total + s.widen(dots[i]));
                }
                black_box(total);
            },
        )
    })?;
    let operations = TASKS * TURNS * 64 * 2 * vector;
    Ok(Ceilings { bytes_per_second: bytes as f64 / reading, operations_per_second: operations as f64 / multiplying })
}
