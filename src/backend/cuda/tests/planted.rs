//! The self-test and the tuner, with faults planted in the shipped PTX.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::counts::{Line, calls, count};
use super::{Cuda, simulated};
use crate::Token;
use crate::backend::Device;
use crate::backend::changed::ChangedKernels;
use crate::backend::sequences::Sequences;
use crate::check::random::Random;
use crate::check::self_test::{Size, cases};
use crate::check::tuner::Tuner;
use crate::program::{CacheType, Matmul, OpKind, Program, Sampling, Step, Want};
use crate::quant::DType;
use crate::testing::{test_program, test_programs};

/// The card with one kernel's first block left out.
fn with_fault(module: &str, kernel: &str) -> Cuda {
    let packed = std::fs::read(format!("{}/kernels/ptx/{module}.ptx.gz", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut ptx = std::io::read_to_string(flate2::read::GzDecoder::new(&packed[..])).unwrap();
    let entry = ptx.find(&format!(".entry {kernel}(")).unwrap();
    let body = entry + ptx[entry..].find("{\n").unwrap() + 2;
    let fault = ".reg .b32 %planted<3>; .reg .pred %first<1>;
        mov.u32 %planted0, %ctaid.x; mov.u32 %planted1, %ctaid.y; mov.u32 %planted2, %ctaid.z;
        or.b32 %planted0, %planted0, %planted1; or.b32 %planted0, %planted0, %planted2;
        setp.eq.u32 %first0, %planted0, 0; @%first0 ret;\n";
    ptx.insert_str(body, fault);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(format!("{module}.ptx")), ptx).unwrap();
    Cuda::open(0, Arc::new(ChangedKernels::read(folder.path()).unwrap())).unwrap()
}

/// The module and name of each kernel that ran.
fn kernels(device: &Cuda, lines: &[Line]) -> BTreeSet<(&'static str, String)> {
    let modules = device.queue.stream.context.modules();
    calls(lines, "kernel").map(|line| (modules[&line.module], line.name.clone())).collect()
}

/// Prefill, drafts and decode, at the start and deep in a context, with and without picking logits.
fn run_as_a_server_would(device: &Cuda, program: &Program) {
    let mut sequences = Sequences::new(&program.cache, 2, 700, 0);
    let mut backend = device.load(program, &sequences.limits(70, 2, CacheType::F16)).unwrap();
    for (depth, count, rows) in [(0, 1, 70), (600, 1, 10), (600, 2, 3), (600, 2, 1), (600, 1, 1)] {
        let mut step = Step { wants: vec![Want::Shortlist(1); count % 2], ..Step::default() };
        step.samplings = vec![Sampling::GREEDY; count % 2];
        for sequence in 0..count {
            sequences.rewind(sequence, depth);
            sequences.extend(&mut step, sequence, &vec![Token(7); rows], 1);
        }
        backend.run(&step).unwrap();
    }
}

#[test]
fn a_fault_in_any_kernel_that_a_model_uses_is_caught() {
    let device = simulated();
    let mut kernels_of_case = BTreeMap::new();
    let mut planted = BTreeSet::new();
    for (model, program) in test_programs() {
        let cases = cases(&device, &program, CacheType::F16, Size::Small);
        for case in &cases {
            let run = || _ = case.run(&device).unwrap_or_else(|error| panic!("{model}, {}: {error}", case.name));
            kernels_of_case.entry(case.shape.clone()).or_insert_with(|| kernels(&device, &count(run)));
        }
        for kernel in kernels(&device, &count(|| run_as_a_server_would(&device, &program))) {
            let case = cases.iter().find(|case| kernels_of_case[&case.shape].contains(&kernel));
            let case = case.unwrap_or_else(|| panic!("{model} uses {kernel:?}, and its self-test does not"));
            if planted.insert(kernel.clone()) {
                let error = case.run(&with_fault(kernel.0, &kernel.1)).expect_err(&kernel.1).to_string();
                assert!(!error.contains("cuModuleLoadData"), "{error}");
                device.queue.stream.context.bind().unwrap();
            }
        }
    }
    println!("{} faults were caught: {planted:?}", planted.len());
    assert!(planted.iter().any(|kernel| kernel.1 == "matvec_pair") && planted.len() > 30);
}

#[test]
fn at_full_size_the_self_test_launches_what_a_whole_step_does() {
    let mut random = Random::new(0);
    let x = random.input(32);
    let parts = vec![random.linear(DType::Q4_0, 1, 4000, 32, true)];
    let residual = Some(random.input(4000));
    random.ops.push(OpKind::Matmul(Matmul { residual, ..crate::check::cases::plain(x, parts) }));
    let device = simulated();
    let cases = cases(&device, &random.ops.finish(), CacheType::F16, Size::Full);
    let case = cases.iter().find(|case| case.name == "matmul Q4_0 4000x32, residual").unwrap();
    let lines = count(|| _ = case.run(&device).unwrap());
    let launched = |name: &str| lines.iter().find(|line| line.name == name).map(|line| [line.blocks, line.threads]);
    // A block on every multiprocessor, and 8 by 16 blocks of eight warps.
    assert_eq!([launched("matvec").unwrap()[0], launched("gemm").unwrap()[0]], [132, 128]);
    assert_eq!(launched("gemm").unwrap()[1], 256);
}

#[test]
fn launch_shapes_are_compared_and_timed_without_loading_again() {
    let device = simulated();
    let settings = &device.settings(true)[..3];
    let program = test_program("qwen35");
    let (tuning, outcomes) = Tuner::new(&device, settings, &program, 1).run().unwrap();
    assert_eq!(outcomes.len(), 2 + 4 + 3);
    for outcome in &outcomes {
        let measurement = outcome.result.as_ref().unwrap();
        assert!(measurement.difference < 0.01 && !measurement.times[0].1.is_zero(), "{}", outcome.candidate);
    }
    device.tuned(&tuning).unwrap();
}
