//! The most that the CPU can do, for `segno bench kernels` to measure the kernels against.

use std::hint::black_box;
use std::time::Instant;

use super::memory::{self, Shared};
use super::simd::{FAR_AHEAD, Simd, prefetch};
use super::team::Threads;
use crate::backend::{Ceilings, best_time};
use crate::error::Result;

const TASKS: usize = 256;
const LINE: usize = 64;
/// Rounds of multiplying in a task.
const TURNS: usize = 1 << 14;
/// A chain waits up to six cycles for its last result, while two multipliers stand ready in each.
const CHAINS: usize = 12;

macro_rules! chains {
    ($i:ident => $item:expr) => { each!($i in [0 1 2 3 4 5 6 7 8 9 10 11] => $item) };
}

/// The shortest time for all tasks.
fn time(threads: &Threads, task: &(dyn Fn(usize) + Sync)) -> Result<f64> {
    threads.enter(|team| {
        best_time(|| {
            let start = Instant::now();
            team.run(TASKS, &|index, _| task(index));
            Ok(start.elapsed())
        })
    })
}

pub fn measure<S: Simd>(s: S, threads: &Threads, bytes: usize) -> Result<Ceilings> {
    let vectors = (TASKS * TURNS * 4 * CHAINS) as f64;
    let bytes_time = time(threads, &|_| s.extended().map_or_else(|| multiply_bytes(s), multiply_bytes))?;
    Ok(Ceilings {
        bytes_per_second: bandwidth(threads, bytes)?,
        operations_per_second: vectors * (2 * 4 * S::LANES) as f64 / bytes_time,
        float_operations_per_second: vectors * (2 * S::LANES) as f64 / time(threads, &|_| multiply_floats(s))?,
    })
}

/// What a core can draw depends on how many streams it reads and how it asks ahead, and differently on each processor.
/// So this takes the best of several ways, among them that of the decode kernels.
fn bandwidth(threads: &Threads, bytes: usize) -> Result<f64> {
    let mut memory = memory::reserve(bytes, "the bandwidth test")?;
    memory.fill(1);
    let mut best = 0.0_f64;
    for streams in [1, 2, 4, 8] {
        // As with the weights, a thread's next task goes on where its streams stand, and streams lie in different
        // sets of the L1 cache.
        let spacing = bytes / streams - 1024;
        let length = spacing / TASKS / LINE * LINE;
        for ahead in [[0, 0], [1024, 0], [0, FAR_AHEAD], [1024, 1024 + FAR_AHEAD], [2048, 2048 + FAR_AHEAD]] {
            let seconds = time(threads, &|task| read(&memory[task * length..], streams, spacing, length, ahead))?;
            best = best.max((TASKS * streams * length) as f64 / seconds);
        }
    }
    let (from, to) = memory.split_at_mut(bytes / 2);
    let length = from.len() / TASKS;
    let to = Shared::new(to);
    let copy = |task: usize| {
        // SAFETY: each task has its own part.
        unsafe { to.write(task * length, length) }.copy_from_slice(&from[task * length..][..length]);
    };
    Ok(best.max((2 * TASKS * length) as f64 / time(threads, &copy)?))
}

/// Brings in every line of some streams, by reading a word of each. It asks so far ahead for the L1 and the L2 cache.
fn read(memory: &[u8], streams: usize, spacing: usize, length: usize, [near, far]: [usize; 2]) {
    let words: &[u64] = bytemuck::cast_slice(&memory[..(streams - 1) * spacing + length]);
    let mut sum = 0;
    let mut first = 0;
    while first < length / 8 {
        let mut at = first;
        while at < words.len() {
            let here = words.as_ptr().wrapping_add(at).cast::<u8>();
            if far > 0 {
                prefetch::<2>(here.wrapping_add(far));
            }
            if near > 0 {
                prefetch::<1>(here.wrapping_add(near));
            }
            sum ^= words[at];
            at += spacing / 8;
        }
        first += LINE / 8;
    }
    black_box(sum);
}

/// Dot products of bytes, from registers. Each takes its own last result, so that none can be hoisted or merged.
fn multiply_bytes<S: Simd>(s: S) {
    s.enable(
        #[inline(always)]
        || {
            let bytes = black_box(s.int(0x0506_0708));
            let mut sums = chains!(_i => black_box(s.int(0x0102_0304)));
            for _ in 0..TURNS {
                each!(_step in [0 1 2 3] => sums = chains!(i => s.dot(sums[i], sums[i], bytes)));
            }
            black_box(chains!(i => sums[i]));
        },
    );
}

fn multiply_floats<S: Simd>(s: S) {
    s.enable(
        #[inline(always)]
        || {
            let half = black_box(s.splat(0.5));
            let mut sums = chains!(_i => black_box(s.splat(2.0)));
            for _ in 0..TURNS {
                each!(_step in [0 1 2 3] => sums = chains!(i => s.fma(half, half, sums[i])));
            }
            black_box(chains!(i => sums[i]));
        },
    );
}
