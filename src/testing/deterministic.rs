//! `--deterministic`: a row gets the same bits in any step.

use crate::Token;
use crate::backend::sequences::Sequences;
use crate::backend::{Backend, Device, DeviceInfo, Limits};
use crate::check::random::TOKENS;
use crate::error::Result;
use crate::program::{CacheType, Program, Step};

/// A device that loads every program as the flag does.
struct WithFlag<'a>(&'a (dyn Device + Sync));

impl Device for WithFlag<'_> {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn free_memory(&self) -> Option<u64> {
        self.0.free_memory()
    }

    fn load(&self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        self.0.load(program, &Limits { deterministic: true, ..limits.clone() })
    }
}

/// The bits of each of three sequences' logits, in steps that have so many rows of each.
fn bits(device: &dyn Device, program: &Program, steps: &[[usize; 3]]) -> [Vec<u32>; 3] {
    let mut sequences = Sequences::new(&program.cache, 3, 64, 0);
    let limits = Limits { poison: true, ..sequences.limits(64, 64, CacheType::F16) };
    let mut backend = device.load(program, &limits).unwrap();
    let mut rngs = [1, 2, 3].map(fastrand::Rng::with_seed);
    let mut bits: [Vec<u32>; 3] = Default::default();
    for lengths in steps {
        let mut step = Step::default();
        let mut owners = Vec::new();
        for (sequence, &length) in lengths.iter().enumerate().filter(|(_, length)| **length > 0) {
            let tokens: Vec<_> = (0..length).map(|_| Token(rngs[sequence].u32(..TOKENS as u32))).collect();
            sequences.extend(&mut step, sequence, &tokens, length);
            owners.extend(vec![sequence; length]);
        }
        // Outputs may come in any order.
        step.outputs.reverse();
        let logits = backend.run(&step).unwrap();
        assert!(logits.iter().all(|logit| logit.is_finite()));
        for (owner, row) in owners.into_iter().zip(logits.chunks(program.output_width()).rev()) {
            bits[owner].extend(row.iter().map(|logit| logit.to_bits()));
        }
    }
    bits
}

/// Every row of large and ragged steps gets what it gets when it is decoded alone without the flag. All that else a step
/// can ask for survives its being cut.
pub fn assert_deterministic(device: &(dyn Device + Sync)) {
    let together = [[37, 3, 0], [1, 10, 9], [2, 1, 1]];
    let alone = [vec![[1, 0, 0]; 40], vec![[0, 1, 0]; 14], vec![[0, 0, 1]; 10]].concat();
    for name in ["gemma4", "qwen3next"] {
        let program = super::test_program(name);
        let expected = bits(device, &program, &alone);
        assert!(bits(&WithFlag(device), &program, &together) == expected, "{name}");
        assert!(bits(device, &program, &together) != expected, "{name} does not need the flag, and so tests nothing");
    }
    super::assert_cases_match(&WithFlag(device), &["top mixed", "step hidden", "step chained", "self_attend", "embed"]);
}
