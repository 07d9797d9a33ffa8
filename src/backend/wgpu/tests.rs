mod dawn;
mod planted;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::Token;
use crate::backend::readback::Readback;
use crate::backend::sequences::Sequences;
use crate::check::model::{Feed, Trial};
use crate::check::random::Random;
use crate::gguf::Gguf;
use crate::models::Model;
use crate::program::Want;
use crate::program::{CacheType, Group, OpKind, Step};
use crate::quant::DType;
use crate::synth::Preset;
use crate::testing::few_rows::{assert_models_keep_their_bits, assert_ops_keep_their_bits};
use crate::testing::partial_steps::{assert_rewinds, assert_steps_end_early};
use crate::testing::{assert_cases_match, assert_models_match, assert_timers_work, fixture, skip};

fn open(variants: Option<Variants>, binding_bytes: u64) -> Option<Wgpu> {
    devices().map_err(skip).ok().map(|_| Wgpu::with(0, variants, binding_bytes, Arc::default()).unwrap())
}

#[test]
fn every_kernel_matches_the_reference() {
    // lavapipe takes seconds to compile each type's experts, which share their decoder with its matmul.
    let cases = crate::check::all();
    let kept = ["F32", "Q4_0", "Q8_0", "Q4_K", "MXFP4"];
    let repeats =
        |name: &str| name.starts_with("experts") && !kept.iter().any(|kept| name.contains(&format!(" {kept} ")));
    let names: Vec<&str> = cases.iter().map(|case| case.name.as_str()).filter(|name| !repeats(name)).collect();
    open(None, u64::MAX).inspect(|device| assert_cases_match(device, &names));
}

#[test]
fn quantised_models_err_at_most_twice_as_much_as_llama_cpp() {
    open(None, u64::MAX).inspect(|device| crate::testing::assert_quantised_models_match(device));
}

#[test]
fn every_family_matches_transformers() {
    open(None, u64::MAX).inspect(|device| crate::testing::assert_references_match(device, "families"));
}

#[test]
fn blocks_of_real_sizes_match_transformers() {
    open(None, u64::MAX).inspect(|device| crate::testing::assert_references_match(device, "real-sizes"));
}

#[test]
fn every_model_matches_transformers() {
    open(None, u64::MAX).inspect(|device| assert_models_match(device));
}

#[test]
fn deterministic_steps_of_any_size_have_the_bits_of_single_rows() {
    let Some(device) = open(None, u64::MAX) else { return };
    crate::testing::deterministic::assert_deterministic(&device);
}

#[test]
fn cached_experts_match_transformers() {
    // So small a binding cuts the slots into several runs.
    open(None, 256 << 10).inspect(crate::testing::small_card::assert_cached_models_match);
}

#[test]
fn cached_experts_of_every_family_match_transformers() {
    open(None, u64::MAX).inspect(crate::testing::small_card::assert_cached_families_match);
}

#[test]
fn a_trial_gives_back_what_it_was_granted() {
    let Some(device) = open(None, u64::MAX) else { return };
    let allocated = || device.gpu.device.generate_allocator_report().map(|report| report.total_allocated_bytes);
    let before = allocated();
    assert_eq!(memory::trial(&device.gpu, 2), 256 << 20);
    assert_eq!(allocated(), before);
}

#[test]
fn few_rows_have_the_bits_of_single_ones() {
    let Some(device) = open(None, u64::MAX) else { return };
    let models = ["gemma4", "gpt-oss", "mamba", "mamba2", "qwen3next", "quantised/llama-q4_k_m"];
    assert_models_keep_their_bits(&device, &models);
    assert_ops_keep_their_bits(&device, |name| name.contains("latent") || name.starts_with("head_matmul F16"));
}

#[test]
fn a_rewound_state_is_that_of_a_shorter_step() {
    let Some(device) = open(None, u64::MAX) else { return };
    for name in ["mamba", "mamba2", "qwen3next"] {
        assert_rewinds(&device, name);
    }
}

#[test]
fn other_kinds_of_state_are_rewound_and_keep_their_bits() {
    let Some(device) = open(None, u64::MAX) else { return };
    crate::testing::partial_steps::assert_other_state_rewinds(&device);
    assert_ops_keep_their_bits(&device, |name| {
        name == "attend 6/2x48 sparse by 4" || name.ends_with("compressed by 128")
    });
}

#[test]
fn a_step_that_asks_for_nothing_ends_after_its_stores() {
    open(None, u64::MAX).inspect(|device| assert_steps_end_early(device));
}

#[test]
fn fallbacks_match_the_reference() {
    let names = [
        "matmul Q4_K",
        "matmul Q8_0",
        "matmul glu F16",
        "norm 1x5376",
        "attend 2/1x64 long",
        "attend 6/2x64 norms",
        "top 13",
    ];
    open(Some(Variants::default()), u64::MAX).inspect(|device| assert_cases_match(device, &names));
}

#[test]
fn unrolled_loops_match_the_reference() {
    let variants = "subgroups,f16,packed-dot,unroll".parse().ok();
    let names = ["matmul Q4_0", "matmul glu Q8_0", "experts Q4_K", "attend 2/1x64 long", "scan deltanet 2x128"];
    open(variants, u64::MAX).inspect(|device| assert_cases_match(device, &names));
}

#[test]
fn the_tuners_other_candidates_match_the_reference() {
    let variants = "subgroups,packed-dot,round-once,cooperative,unchecked".parse().ok();
    let Some(device) = open(variants, u64::MAX) else { return };
    let names = ["matmul Q4_K", "matmul glu Q8_0", "matmul norm, four parts from Q4_0", "experts Q4_K", "head_matmul"];
    assert_cases_match(&device, &names);
    assert_ops_keep_their_bits(&device, |name| name.starts_with("matmul Q4_K") || name.starts_with("experts Q4_K"));
    if !device.gpu.variants.cooperative {
        skip("wgpu:0 has no cooperative matrices");
    }
}

#[test]
fn matvec_keeps_its_lanes_busy_on_the_widths_of_real_models() {
    let busy = |cols| product::busy_share(cols, product::team_size(cols));
    for cols in [512, 768, 1024, 1536, 2048, 4096, 14_336] {
        assert_eq!(busy(cols), 1.0, "{cols}");
    }
    assert_eq!([576, 2880].map(busy), [18.0 / 24.0, 90.0 / 96.0]);
}

#[test]
fn further_rows_share_the_workgroups_of_a_product() {
    let Some(device) = open(None, u64::MAX) else { return };
    let mut random = Random::new(0);
    let x = random.input(512);
    let parts = vec![random.linear(DType::Q4_0, 1, 320, 512, false)];
    random.ops.push(OpKind::Matmul(crate::check::cases::plain(x, parts)));
    let program = random.ops.finish();
    let limits = Sequences::new(&program.cache, 1, 8, 0).limits(8, 8, CacheType::F16);
    let loaded = loaded::Loaded::new(device.gpu.clone(), &program, &limits).unwrap();
    for rows in 1..=8 {
        let mut step = Step::default();
        step.push(&vec![Token(1); rows], 0, Vec::new(), None, rows);
        assert_eq!(loaded.grids_in(&step).last(), Some(&[1, 10, 1]));
    }
}

#[test]
fn weights_and_pools_beyond_one_binding_are_divided() {
    let weights = ["embed Q4_K", "matmul Q4_K", "matmul glu F16", "matmul norm, four parts from Q4_0", "experts MXFP4"];
    open(None, 4096).inspect(|device| assert_cases_match(device, &weights));
    open(None, 100_000).inspect(|device| assert_cases_match(device, &["attend 6/2x64 norms", "scan deltanet 6x32"]));
}

#[test]
fn a_model_whose_embedding_passes_one_binding_matches_the_cpu() {
    let Some(device) = open(None, 128 << 20) else { return };
    let mut shape = Preset::Llama32_1b.shape();
    let file = tempfile::NamedTempFile::new().unwrap();
    shape.layers = 1;
    shape.write("q4_k_m".parse().unwrap(), file.path()).unwrap();
    let logprobs = |device: &dyn Device| {
        let mut trial = Trial::new(device, file.path(), 2, 2).unwrap();
        trial.logprobs(&[Token(7), Token(128_000)], &[0, 1], Feed::Whole).unwrap().concat()
    };
    let found = logprobs(&device);
    let expected = logprobs(&crate::backend::cpu::Cpu::new(Some(1)).unwrap());
    let mean = expected.iter().sum::<f32>() / expected.len() as f32;
    let spread = expected.iter().map(|value| (value - mean).abs()).fold(0.0, f32::max);
    // Rounding moves every value a little. A misplaced row would be off by about the spread.
    assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 0.05 * spread));
}

#[test]
fn the_adapter_times_its_kernels() {
    open(None, u64::MAX).inspect(|device| assert_timers_work(device));
}

/// The model, and a step that decodes one token deep enough for attention to be split.
fn decoding(device: &Wgpu, path: &Path) -> (Program, loaded::Loaded, Step) {
    let program = Model::new(&Gguf::open(path).unwrap()).unwrap().program;
    let mut sequences = Sequences::new(&program.cache, 1, 1000, 0);
    let mut step = Step::default();
    let limits = sequences.limits(1, 1, CacheType::F16);
    let loaded = loaded::Loaded::new(device.gpu.clone(), &program, &limits).unwrap();
    sequences.rewind(0, 900);
    sequences.extend(&mut step, 0, &[Token(1)], 1);
    (program, loaded, step)
}

#[test]
fn a_dense_layer_decodes_in_at_most_nine_dispatches() {
    let Some(device) = open(None, u64::MAX) else { return };
    for (name, each) in [("llama.gguf", 7), ("gemma3.gguf", 9)] {
        let (program, loaded, step) = decoding(&device, &fixture(name));
        let layers = program.cache.layers.len();
        // Besides the layers: the embedding, two gathers and the logits. Short windows need no merge.
        let unsplit =
            program.cache.layers.iter().filter(|layer| program.cache.groups[layer.group] != Group::Full).count();
        assert_eq!(loaded.grids_in(&step).len(), layers * each - unsplit + 4, "{name}");
    }
}

#[test]
fn a_token_takes_one_submission_and_one_small_read() {
    let Some(device) = open(None, u64::MAX) else { return };
    let mut shape = Preset::Llama32_1b.shape();
    let file = tempfile::NamedTempFile::new().unwrap();
    (shape.layers, shape.width, shape.hidden) = (1, 256, 256);
    shape.write("q4_k_m".parse().unwrap(), file.path()).unwrap();
    let (_, mut loaded, mut step) = decoding(&device, file.path());
    // Q and K, and V in its wider type, share a dispatch.
    assert_eq!(loaded.grids_in(&step).len(), 7 + 4);
    for (top_k, bytes) in [(1, 516), (1, 516), (40, 24_768)] {
        let before = device.gpu.submissions.load(Relaxed);
        step.want_of_all(Want::Shortlist(top_k));
        assert_eq!(loaded.run(&step).unwrap().len(), 128_256);
        assert_eq!(device.gpu.submissions.load(Relaxed) - before, 1);
        assert_eq!(4 * Readback::of(&step, 128_256).words(&[], 128_256), bytes);
    }
}

#[test]
fn a_lost_device_fails_every_later_step() {
    let Some(device) = open(None, u64::MAX) else { return };
    let (_, mut loaded, step) = decoding(&device, &fixture("llama.gguf"));
    device.gpu.device.destroy();
    for _ in 0..2 {
        let error = loaded.run(&step).map(drop).unwrap_err().to_string();
        assert!(error.contains("the device is lost"), "{error}");
    }
}
