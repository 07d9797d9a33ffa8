use super::*;
use crate::testing::{assert_kernels_match, assert_models_match};

fn devices(threads: usize) -> impl Iterator<Item = Cpu> {
    Kernels::available().into_iter().map(move |kernels| {
        println!("{} kernels", kernels.name);
        Cpu::with(kernels, threads).unwrap()
    })
}

#[test]
fn every_kernel_set_matches_the_reference() {
    devices(3).for_each(|device| assert_kernels_match(&device));
}

#[test]
fn every_kernel_set_runs_every_model() {
    devices(2).for_each(|device| assert_models_match(&device));
}
