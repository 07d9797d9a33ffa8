use super::*;
use crate::Token;
use crate::backend::sequences::Sequences;
use crate::gguf::Gguf;
use crate::models::Model;
use crate::program::{CacheType, Step};
use crate::testing::{assert_kernels_match, assert_models_match, fixture, skip};

fn open(variants: Option<Variants>, binding_bytes: u64) -> Option<Wgpu> {
    devices().map_err(skip).ok().map(|_| Wgpu::with(0, variants, binding_bytes).unwrap())
}

fn assert_cases_match(device: &Wgpu, names: &[&str]) {
    for name in names {
        let cases = crate::check::all();
        let case = cases.iter().find(|case| case.name.starts_with(name)).unwrap_or_else(|| panic!("no case is {name}"));
        case.run(device, 2).unwrap_or_else(|error| panic!("{}: {error}", case.name));
    }
}

#[test]
fn every_kernel_matches_the_reference() {
    open(None, u64::MAX).inspect(|device| assert_kernels_match(device));
}

#[test]
fn every_model_matches_transformers() {
    open(None, u64::MAX).inspect(|device| assert_models_match(device));
}

#[test]
fn fallbacks_match_the_reference() {
    let names =
        ["matmul Q4_K", "matmul Q8_0", "matmul glu F16", "norm 1x5376", "attend 2/1x64 long", "attend 6/2x64 norms"];
    open(Some(Variants::default()), u64::MAX).inspect(|device| assert_cases_match(device, &names));
}

#[test]
fn weights_and_pools_beyond_one_binding_are_divided() {
    let weights = ["embed Q4_K", "matmul Q4_K", "matmul glu F16", "matmul norm, four parts from Q4_0", "experts MXFP4"];
    open(None, 4096).inspect(|device| assert_cases_match(device, &weights));
    open(None, 100_000).inspect(|device| assert_cases_match(device, &["attend 6/2x64 norms", "scan deltanet 6x32"]));
}

#[test]
fn dense_layer_decodes_in_seven_dispatches() {
    let Some(device) = open(None, u64::MAX) else { return };
    let program = Model::new(&Gguf::open(&fixture("llama.gguf")).unwrap()).unwrap().program;
    let mut sequences = Sequences::new(&program.cache, 1, 1000, 0);
    let loaded = loaded::Loaded::new(device.gpu, &program, &sequences.limits(1, 1, CacheType::F16)).unwrap();
    let mut step = Step::default();
    sequences.rewind(0, 900);
    sequences.extend(&mut step, 0, &[Token(1)], 1);
    // Besides two layers: the embedding, two gathers and the logits.
    assert_eq!(loaded.dispatches_in(&step), 2 * 7 + 4);
}
