//! Experts in RAM, with a cache on the card.

use super::counts::{Line, calls, count};
use super::simulated;
use crate::Token;
use crate::backend::Device;
use crate::backend::expert_cache::tests::program;
use crate::backend::reference::Reference;
use crate::backend::sequences::Sequences;
use crate::program::{CacheType, OpKind, Step};
use crate::testing::small_card::{assert_cached_families_match, assert_cached_models_match, with_cache};

#[test]
fn cached_experts_match_transformers() {
    assert_cached_models_match(&simulated());
}

#[test]
fn cached_experts_of_every_family_match_transformers() {
    assert_cached_families_match(&simulated());
}

/// Qwen3-30B-A3B's router, on matrices that are small enough to be simulated.
#[test]
fn a_prompt_sends_each_expert_once_and_a_token_waits_once_a_layer() {
    const LAYERS: usize = 5;
    let program = program(LAYERS, 128);
    let card = simulated();
    let bytes = card.weight_bytes(&program.only(|op| matches!(op.kind, OpKind::Experts(_))));
    let devices = with_cache(card, bytes * 2 / 3);
    let mut sequences = Sequences::new(&program.cache, 1, 1024, 0);
    let limits = sequences.limits(256, 1, CacheType::F16);
    let mut backend = devices.load(&program, &limits).unwrap();
    let mut reference = Reference::new().load(&program, &limits).unwrap();
    let mut run = |rows: u32| {
        let mut step = Step::default();
        sequences.extend(&mut step, 0, &(0..rows).map(|row| Token(row % 53)).collect::<Vec<_>>(), 1);
        let mut logits = Vec::new();
        let lines = count(|| logits = backend.run(&step).unwrap().to_vec());
        let expected = reference.run(&step).unwrap();
        let largest = expected.iter().fold(0.0_f32, |largest, logit| largest.max(logit.abs()));
        assert!(logits.iter().zip(expected).all(|(found, expected)| (found - *expected).abs() < 0.05 * largest));
        lines
    };
    let uploaded = |lines: &[Line]| calls(lines, "upload").map(|line| line.bytes).sum::<u64>();
    let first = uploaded(&run(256));
    let second = uploaded(&run(256));
    // The rest is the step and the routes. The CPU's results would be twice as much again.
    let routes = (LAYERS * 256 * 16 * 4) as u64;
    assert!(first < bytes + 2 * routes && second < first, "{first} and {second} of {bytes}");
    for _ in 0..3 {
        let lines = run(1);
        assert_eq!(["wait", "allocate", "pin"].map(|call| calls(&lines, call).count()), [LAYERS + 1, 0, 0]);
    }
    assert_eq!(calls(&run(1), "instantiate").count(), 0);
}
