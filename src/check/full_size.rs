//! Checks of a whole model that has no record: against the CPU, and against itself.

use super::random::fill_pools;
use super::row_difference;
use crate::Token;
use crate::backend::Device;
use crate::backend::sequences::Sequences;
use crate::error::{Result, ensure};
use crate::program::{CacheType, Program, Step};

/// The difference in the logits that rounding can explain, as a share of them. Through a 7B's 32 layers of random
/// weights the CPU alone ends 8% from the reference, and a GPU rounds as much again in its own way.
pub const TOLERANCE: f32 = 0.25;
const OUTPUTS: usize = 5;

fn tokens(program: &Program, count: usize, rng: &mut fastrand::Rng) -> Vec<Token> {
    (0..count).map(|_| Token(rng.u32(..program.output_width() as u32))).collect()
}

/// The logits of a prompt's last rows, of single tokens after it, and of several sequences at once.
fn logits(device: &dyn Device, program: &Program, prompt: usize) -> Result<[Vec<f32>; 3]> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut sequences = Sequences::new(&program.cache, OUTPUTS, prompt + OUTPUTS + 1, 1);
    let mut backend = device.load(program, &sequences.limits(prompt.max(OUTPUTS), OUTPUTS, CacheType::F16))?;
    let mut run = |count: usize, rows: usize| {
        let mut step = Step::default();
        for sequence in 0..count {
            sequences.extend(&mut step, sequence, &tokens(program, rows, &mut rng), rows.min(OUTPUTS));
        }
        backend.run(&step).map(|logits| logits.to_vec())
    };
    let prefill = run(1, prompt)?;
    let decode = (0..OUTPUTS).map(|_| run(1, 1)).collect::<Result<Vec<_>>>()?;
    Ok([prefill, decode.concat(), run(OUTPUTS, 1)?])
}

/// For prefill, decode and batched decode, the difference as a share of the tolerance, or why it fails.
pub fn against(device: &dyn Device, cpu: &dyn Device, program: &Program, prompt: usize) -> Result<[Result<f32>; 3]> {
    let expected = logits(cpu, program, prompt)?;
    let found = logits(device, program, prompt)?;
    Ok(std::array::from_fn(|at| {
        let difference = row_difference(&found[at], &expected[at], program.output_width());
        ensure!(difference <= TOLERANCE, "the logits differ from the CPU's by {:.1}%", 100.0 * difference);
        Ok(difference / TOLERANCE)
    }))
}

/// Decodes one token over a random cache again and again. A race or a missing fence shows as other bits now and then.
pub fn replay(device: &dyn Device, program: &Program, depth: usize, replays: u32) -> Result<()> {
    // At an odd depth a recurrent state moves to its other slot, so every run starts from the same one.
    let depth = depth | 1;
    let mut sequences = Sequences::new(&program.cache, 1, depth + 1, 1);
    let limits = sequences.limits(1, 1, CacheType::F16);
    let mut backend = device.load(program, &limits)?;
    fill_pools(&mut *backend, program, &limits, 7)?;
    sequences.rewind(0, depth);
    let mut step = Step::default();
    sequences.extend(&mut step, 0, &tokens(program, 1, &mut fastrand::Rng::with_seed(1)), 1);
    let first = backend.run(&step)?.to_vec();
    ensure!(first.iter().all(|logit| logit.is_finite()), "the logits are not all finite");
    let bits: &[u32] = bytemuck::cast_slice(&first);
    let mut others = 0;
    for _ in 0..replays {
        others += u32::from(bytemuck::cast_slice::<f32, u32>(backend.run(&step)?) != bits);
    }
    ensure!(others == 0, "{others} of {replays} replays gave other bits");
    Ok(())
}
