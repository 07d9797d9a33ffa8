//! The real host code and the real kernels, on ptxsim.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;

use super::Cuda;
use crate::testing::{assert_kernels_match, assert_models_match};

/// Cargo builds ptxsim beside the test binary. Once it is loaded, it is what the name libcuda.so finds.
fn simulated() -> Cuda {
    let path = std::env::current_exe().unwrap().with_file_name("libptxsim.so");
    let name = CString::new(path.as_os_str().as_bytes()).unwrap();
    // SAFETY: the name is a C string, and the library runs no code of its own when it is loaded.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "cannot load {path:?}");
    Cuda::open(0).unwrap()
}

#[test]
fn every_kernel_matches_the_reference() {
    assert_kernels_match(&simulated());
}

#[test]
fn every_model_matches_transformers() {
    assert_models_match(&simulated());
}
