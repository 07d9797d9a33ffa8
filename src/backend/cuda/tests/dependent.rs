//! Dependent launch, under which ptxsim refuses whatever a kernel does too early.

use super::counts::{calls, count};
use super::{Cuda, simulated, with_shapes};
use crate::Token;
use crate::backend::Device;
use crate::backend::sequences::Sequences;
use crate::program::{CacheType, Program, Step};
use crate::testing::{assert_cases_match, assert_timers_work, test_program, test_programs};

/// The logits of a prompt, of drafts and of one token.
fn logits(device: &Cuda, program: &Program) -> Vec<f32> {
    let mut sequences = Sequences::new(&program.cache, 1, 64, 0);
    let mut backend = device.load(program, &sequences.limits(9, 3, CacheType::F16)).unwrap();
    let mut logits = Vec::new();
    for rows in [9, 3, 1] {
        let mut step = Step::default();
        sequences.extend(&mut step, 0, &(0..rows as u32).map(Token).collect::<Vec<_>>(), rows.min(3));
        logits.extend_from_slice(backend.run(&step).unwrap());
    }
    logits
}

#[test]
fn it_changes_no_bit_of_any_model() {
    let dependent = with_shapes("dependent_launch=1");
    for (name, program) in test_programs() {
        assert!(logits(&dependent, &program) == logits(&simulated(), &program), "{name}");
    }
    let cases = ["attend 2/1x64 long", "block of 3", "block of 37", "route 8 of 256", "conv, deltanet", "step chained"];
    assert_cases_match(&dependent, &cases);
    assert_timers_work(&dependent);
}

#[test]
fn every_launch_of_a_decode_but_the_first_is_dependent_and_leaves_room_for_the_next() {
    let program = test_program("qwen3next");
    for (tuning, is_on) in [("dependent_launch=1", true), ("default", false)] {
        let device = with_shapes(tuning);
        let lines = count(|| _ = logits(&device, &program));
        let start = lines.iter().rposition(|line| line.name == "embed").unwrap();
        let kernels: Vec<_> = calls(&lines[start + 1..], "kernel").collect();
        assert!(kernels.len() > 20);
        for line in kernels {
            assert!(line.dependent == is_on && (line.threads <= 512 || !is_on), "{line:?}");
        }
    }
}

#[test]
fn the_tuner_does_not_try_what_has_never_run_on_a_card() {
    let settings = simulated().settings(true);
    let is_tried = |name: &str| settings.iter().any(|setting| setting.name == name);
    assert_eq!(["gemm_tokens", "dependent_launch", "wgmma"].map(is_tried), [true, false, false]);
}
