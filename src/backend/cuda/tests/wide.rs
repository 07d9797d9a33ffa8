//! The prefill products with tiles of 128 tokens.

use std::sync::Arc;

use super::counts::{SECTOR, assert_free_of_conflicts, count, count_step, named, ratio};
use super::{Cuda, simulator, with_shapes};
use crate::Token;
use crate::backend::Device;
use crate::backend::cuda::driver::{Context, Stream};
use crate::backend::cuda::resources::Queue;
use crate::backend::sequences::Sequences;
use crate::check::cases::plain;
use crate::check::random::Random;
use crate::program::{CacheType, Linear, OpKind, Program, Step};
use crate::quant::DType;
use crate::testing::assert_cases_match;

const WIDE: [(&str, &str); 2] = [("gemm_tokens=128", "gemm_wide"), ("wgmma=1", "gemm_wgmma")];

/// A card so small that a block takes several tiles of a small matrix.
fn with_multiprocessors(tuning: &str, multiprocessors: usize) -> Cuda {
    simulator();
    let mut context = Context::new(0, Default::default()).unwrap();
    context.card.multiprocessors = multiprocessors;
    let context = Arc::new(context);
    let device = Cuda { queue: Arc::new(Queue::new(Stream::new(&context).unwrap())), ..with_shapes(tuning) };
    // It is the thread's context that is counted.
    context.bind().unwrap();
    device
}

fn prefill(program: &Program, tokens: usize) -> (Step, crate::backend::Limits) {
    let mut sequences = Sequences::new(&program.cache, 1, tokens, 0);
    let mut step = Step::default();
    sequences.extend(&mut step, 0, &vec![Token(1); tokens], tokens);
    (step, sequences.limits(tokens, tokens, CacheType::F16))
}

#[test]
fn they_match_the_reference_for_every_type_and_in_a_persistent_grid() {
    let cases = crate::check::all();
    let by_type = cases.iter().map(|case| &*case.name).filter(|name| name.starts_with("prefill"));
    for (tuning, kernel) in WIDE {
        let device = with_multiprocessors(tuning, 1);
        for name in by_type.clone().chain(["matmul Q4_0 290x64"]) {
            let lines = count(|| assert_cases_match(&device, &[name]));
            assert!(named(&lines, kernel).blocks <= 3, "{name}");
        }
    }
}

#[test]
fn f16_sums_hold_weights_of_63_times_any_activations() {
    let mut random = Random::new(0);
    let x = random.table(256, |_, _| 1e6);
    let bytes = half::f16::from_f32(63.0).to_le_bytes().repeat(8 * 256);
    let weight = random.named(DType::F16, 8, 256, vec![bytes.into()]);
    random.ops.push(OpKind::Matmul(plain(x, vec![Linear::new(weight)])));
    let program = random.ops.finish();
    let (step, limits) = prefill(&program, 65);
    let mut backend = with_shapes(WIDE[0].0).load(&program, &limits).unwrap();
    let mut sums = Vec::new();
    named(&count(|| sums = backend.run(&step).unwrap().to_vec()), "gemm_wide");
    assert!(sums.iter().all(|sum| (sum / (63e6 * 256.0) - 1.0).abs() < 1e-3), "{sums:?}");
}

#[test]
fn a_prompt_of_512_tokens_is_within_its_counts() {
    let mut random = Random::new(0);
    let x = random.input(4096);
    let parts = vec![random.linear(DType::Q4_K, 1, 512, 4096, false)];
    random.ops.push(OpKind::Matmul(plain(x, parts)));
    let program = random.ops.finish();
    let (step, limits) = prefill(&program, 512);
    for ((tuning, kernel), most_decodes, most_instructions) in
        [(("default", "gemm"), 8.3, 9.0), (WIDE[0], 4.1, 9.0), (WIDE[1], 4.1, 4.0)]
    {
        let lines = count_step(&mut *with_multiprocessors(tuning, 4).load(&program, &limits).unwrap(), &step);
        let line = named(&lines, kernel);
        assert_free_of_conflicts(line, tuning);
        let weights = line.streams().min_by_key(|traffic| traffic.distinct_sectors).unwrap();
        // Two slabs have one header, so a pass over the weights asks for 4 bytes more in every 148.
        let loads = ratio(weights.bytes, SECTOR * weights.distinct_sectors) * 148.0 / 152.0;
        let instructions = ratio(line.instructions, line.mma);
        println!("{kernel}: a weight is loaded {loads:.2} times, with {instructions:.2} instructions for each mma");
        assert!(loads <= most_decodes && instructions <= most_instructions, "{kernel}");
    }
}
