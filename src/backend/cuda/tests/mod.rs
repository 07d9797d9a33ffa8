//! The real host code and the real kernels, on ptxsim.

mod counts;
mod dependent;
mod launches;
mod planted;
mod small_card;
mod wide;

use std::ffi::{CString, c_void};
use std::os::unix::ffi::OsStrExt;

use super::Cuda;
use super::tuning::LaunchShapes;
use crate::testing::few_rows::{assert_models_keep_their_bits, assert_ops_keep_their_bits};
use crate::testing::partial_steps::{assert_rewinds, assert_steps_end_early};
use crate::testing::{assert_cases_match, assert_kernels_match, assert_models_match, assert_timers_work};

/// Cargo builds ptxsim beside the test binary. Once it is loaded, it is what the name libcuda.so finds.
fn simulator() -> *mut c_void {
    let path = std::env::current_exe().unwrap().with_file_name("libptxsim.so");
    let name = CString::new(path.as_os_str().as_bytes()).unwrap();
    // SAFETY: the name is a C string, and the library runs no code of its own when it is loaded.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "cannot load {path:?}");
    library
}

fn simulated() -> Cuda {
    with_shapes("default")
}

fn with_shapes(tuning: &str) -> Cuda {
    simulator();
    Cuda { shapes: LaunchShapes::new(&tuning.parse().unwrap()).unwrap(), ..Cuda::open(0, Default::default()).unwrap() }
}

#[test]
fn every_kernel_matches_the_reference() {
    assert_kernels_match(&simulated());
}

#[test]
fn every_family_matches_transformers() {
    crate::testing::assert_references_match(&simulated(), "families");
}

#[test]
fn blocks_of_real_sizes_match_transformers() {
    crate::testing::assert_references_match(&simulated(), "real-sizes");
}

#[test]
fn every_model_matches_transformers() {
    assert_models_match(&simulated());
}

#[test]
fn quantised_models_err_at_most_twice_as_much_as_llama_cpp() {
    crate::testing::assert_quantised_models_match(&simulated());
}

#[test]
fn few_rows_have_the_bits_of_single_ones_in_models() {
    let models = ["gemma4", "gpt-oss", "mamba", "mamba2", "qwen3next", "quantised/llama-q4_k_m"];
    assert_models_keep_their_bits(&simulated(), &models);
}

#[test]
fn few_rows_have_the_bits_of_single_ones_in_every_op() {
    assert_ops_keep_their_bits(&simulated(), |_| true);
}

#[test]
fn deterministic_steps_of_any_size_have_the_bits_of_single_rows() {
    crate::testing::deterministic::assert_deterministic(&simulated());
}

#[test]
fn a_rewound_state_is_that_of_a_shorter_step() {
    for name in ["mamba", "mamba2", "qwen3next"] {
        assert_rewinds(&simulated(), name);
    }
    crate::testing::partial_steps::assert_other_state_rewinds(&simulated());
}

#[test]
fn a_step_that_asks_for_nothing_ends_after_its_stores() {
    assert_steps_end_early(&simulated());
}

#[test]
fn other_launch_shapes_match_the_reference() {
    let names = [
        "matmul Q4_K",
        "matmul Q4_K beside",
        "matmul glu Q8_0",
        "matmul Q4_0 15400",
        "attend 2/1x64 long",
        "experts Q4_0",
    ];
    let tunings = [
        "matvec_blocks=2,ahead_kib=2048,attend_passes=2,skinny_warps=32,gemm_from=1,gemm_warps=4",
        "attend_passes=4,skinny_warps=8,gemm_from=4",
    ];
    for tuning in tunings {
        assert_cases_match(&with_shapes(tuning), &names);
    }
}

#[test]
fn the_card_times_its_kernels() {
    assert_timers_work(&simulated());
}
