//! The self-test and the tuner, with faults planted in the shipped WGSL.

use std::sync::Arc;

use super::super::{Wgpu, devices};
use crate::backend::Device;
use crate::backend::changed::ChangedKernels;
use crate::check::self_test::{Size, cases};
use crate::check::tuner::Tuner;
use crate::program::CacheType;
use crate::testing::{skip, test_program};

fn shipped(file: &str) -> String {
    std::fs::read_to_string(format!("{}/shaders/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn with_shader(file: &str, text: &str) -> Option<Wgpu> {
    devices().map_err(skip).ok()?;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(file), text).unwrap();
    Some(Wgpu::with(0, None, u64::MAX, Arc::new(ChangedKernels::read(folder.path()).unwrap())).unwrap())
}

#[test]
fn a_fault_in_any_entry_point_is_caught() {
    // For each entry point, a model that uses it and the case that must fail.
    let uses = [
        ("attend.wgsl", "main", "llama", "attend"),
        ("attend.wgsl", "merge", "llama", "attend"),
        ("conv.wgsl", "main", "mamba", "conv"),
        ("draw.wgsl", "main", "llama", "top 1"),
        ("elementwise.wgsl", "main", "qwen3next", "elementwise"),
        ("embed.wgsl", "main", "llama", "embed"),
        ("experts.wgsl", "main", "qwen3next", "experts"),
        ("gemm.wgsl", "main", "llama", "matmul"),
        ("group.wgsl", "main", "qwen3next", "experts"),
        ("matvec.wgsl", "main", "llama", "matmul"),
        ("norm.wgsl", "main", "gemma3", "norm"),
        ("rope_store.wgsl", "main", "llama", "attend"),
        ("route.wgsl", "main", "qwen3next", "experts"),
        ("scan.wgsl", "main", "mamba2", "scan"),
        ("scan.wgsl", "mamba", "mamba", "scan"),
        ("shortlist.wgsl", "find_maxima", "llama", "top 1"),
        ("shortlist.wgsl", "pick_runs", "llama", "top 1"),
    ];
    for (file, entry, model, name) in uses {
        let mut text = shipped(file);
        let start = text.find(&format!("fn {entry}(")).unwrap_or_else(|| panic!("{file} has no {entry}"));
        text.insert_str(start + text[start..].find("{\n").unwrap() + 1, " if true { return; }");
        let Some(device) = with_shader(file, &text) else { return };
        let cases = cases(&device, &test_program(model), CacheType::F16, Size::Small);
        let case = cases.iter().find(|case| case.name.starts_with(name)).unwrap();
        let error = case.run(&device).expect_err(file).to_string();
        assert!(error.contains("is expected"), "{file}, {entry}: {error}");
    }
}

#[test]
fn the_tuner_drops_a_variant_that_gives_other_results() {
    let text = shipped("reduce_subgroups.wgsl").replace("subgroupAdd(", "subgroupMax(");
    let Some(device) = with_shader("reduce_subgroups.wgsl", &text) else { return };
    let mut settings = device.settings(true);
    settings.retain(|setting| setting.name == "subgroups");
    if settings.is_empty() {
        return skip("wgpu:0 has no subgroups");
    }
    let (tuning, outcomes) = Tuner::new(&device, &settings, &test_program("gemma3"), 1).run().unwrap();
    assert_eq!(tuning.to_string(), "subgroups=off");
    assert!(outcomes[0].result.is_ok());
    assert!(outcomes[1].result.as_ref().is_err_and(|error| error.to_string().contains("differ from the plain")));
}
