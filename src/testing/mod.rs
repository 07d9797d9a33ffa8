//! What the unit tests share: the reference models and the rule for skipping.

pub mod card;
pub mod deterministic;
pub mod faulty;
pub mod few_rows;
pub mod partial_steps;
pub mod small_card;

use std::path::{Path, PathBuf};

use crate::backend::Device;
use crate::backend::reference::Reference;
use crate::check::model::{Feed, Recorded, Trial, recorded_models};
pub(crate) use crate::fuzz::fixture;
use crate::gguf::Gguf;
use crate::models::Model;
use crate::program::Program;

/// Skips aloud on a bare machine. CI installs everything, so there a skip is a failure.
pub fn skip(reason: impl std::fmt::Display) {
    use std::io::Write;
    assert!(std::env::var_os("CI").is_none(), "cannot skip in CI: {reason}");
    // The harness captures `eprintln!` but not the stream itself.
    let _ = writeln!(std::io::stderr(), "SKIPPED: {reason}");
}

/// The program of a model in tests/models, or at an absolute path without its extension.
pub fn test_program(name: &str) -> Program {
    Model::new(&Gguf::open(&fixture(&format!("{name}.gguf"))).unwrap()).unwrap().program
}

/// Those of every model that has a record, and of the quantised ones.
pub fn test_programs() -> Vec<(String, Program)> {
    let recorded = recorded_models(&fixture("")).unwrap();
    let names = recorded.iter().map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned());
    let quantised = ["q4_k_m", "q6_k", "iq4_xs"].map(|quant| format!("quantised/llama-{quant}"));
    names.chain(quantised).map(|name| (name.clone(), test_program(&name))).collect()
}

/// Every kernel against the reference.
pub fn assert_kernels_match(device: &dyn Device) {
    let failure = |case: &crate::check::Case| case.run(device, 1).err().map(|error| format!("{}: {error}", case.name));
    let failures: Vec<_> = crate::check::all().iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// For each of `names`, the case of that name or else the first that starts with it.
pub fn assert_cases_match(device: &dyn Device, names: &[&str]) {
    let cases = crate::check::all();
    for name in names {
        let starts = || cases.iter().find(|case| case.name.starts_with(name));
        let case =
            cases.iter().find(|case| case.name == *name).or_else(starts).unwrap_or_else(|| panic!("no case is {name}"));
        case.run(device, 2).unwrap_or_else(|error| panic!("{}: {error}", case.name));
    }
}

/// One of the folders that `.ci/references` makes.
pub fn references(part: &str) -> Option<PathBuf> {
    let usual = || Path::new(env!("CARGO_MANIFEST_DIR")).join("target/references");
    let folder = std::env::var_os("SEGNO_TEST_REFERENCES").map_or_else(usual, PathBuf::from).join(part);
    if !folder.is_dir() {
        skip(format_args!("{} is missing: run .ci/references", folder.display()));
    }
    folder.is_dir().then_some(folder)
}

/// The families whose kinds of state no model in tests/models has, as [`test_program`] takes them.
pub fn families_with_other_state() -> Vec<String> {
    let Some(folder) = references("families") else { return Vec::new() };
    ["kimi-linear", "qwen4exp", "glm5-next", "deepseek4"].map(|name| folder.join(name).display().to_string()).into()
}

/// The models in tests/models against transformers, fed in every way.
pub fn assert_models_match(device: &dyn Device) {
    assert_folder_matches(device, &fixture(""));
}

/// The same for a folder of [`references`].
pub fn assert_references_match(device: &dyn Device, part: &str) {
    if let Some(folder) = references(part) {
        assert_folder_matches(device, &folder);
    }
}

fn assert_folder_matches(device: &dyn Device, folder: &Path) {
    let mut failures = Vec::new();
    for path in recorded_models(folder).unwrap() {
        let record = Recorded::beside(&path).unwrap();
        let mut trial = Trial::new(device, &path, record.tokens.len(), record.positions.len()).unwrap();
        let failure = |feed| record.run(&mut trial, feed).err().map(|error| format!("{path:?}, {feed:?}: {error}"));
        failures.extend(Feed::ALL.into_iter().filter_map(failure));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// A device's ceilings can be measured, and its profile has a time for each run of ops.
pub fn assert_timers_work(device: &dyn Device) {
    let ceilings = device.ceilings(1 << 20).unwrap();
    assert!(ceilings.bytes_per_second.is_normal() && ceilings.operations_per_second.is_normal(), "{ceilings:?}");
    let kernel = crate::bench::kernels::all().into_iter().find(|kernel| kernel.name.starts_with("norm")).unwrap();
    assert!(kernel.measure(&[device], 1 << 20, 1).unwrap()[0].seconds.is_normal());
}

/// llama.gguf as llama-quantize leaves it. The mean error of the log-probabilities against the reference backend's,
/// over every token at every position, may be twice what llama.cpp f5e6915c2 has on AVX2.
pub fn assert_quantised_models_match(device: &dyn Device) {
    let tokens = Recorded::beside(&fixture("llama.gguf")).unwrap().tokens;
    let positions: Vec<_> = (0..tokens.len()).collect();
    for (quant, peer) in [("q4_k_m", 0.05398), ("q6_k", 0.05397), ("iq4_xs", 0.05401)] {
        let path = fixture(&format!("quantised/llama-{quant}.gguf"));
        let logprobs = |device, feed| {
            let mut trial = Trial::new(device, &path, tokens.len(), tokens.len()).unwrap();
            trial.logprobs(&tokens, &positions, feed).unwrap().concat()
        };
        let reference = Reference::new();
        let expected = logprobs(&reference as &dyn Device, Feed::Whole);
        // A GPU rounds activations to f16 in prefill, and to int8 in decode.
        for feed in [Feed::OddChunks, Feed::TokenByToken] {
            let errors = logprobs(device, feed).into_iter().zip(&expected).map(|(a, b)| f64::from(a - b).abs());
            let error = errors.sum::<f64>() / expected.len() as f64;
            println!("{quant}, {feed:?}: a mean error of {error:.5}, and llama.cpp has {peer}");
            assert!(error <= 2.0 * peer, "{quant}, {feed:?}");
        }
    }
}

/// SmolLM2-135M-Instruct as `f16`, `q8_0` or `q4_0`, through the user's model cache. The first caller downloads and
/// converts it while the others wait.
pub fn smollm2(quant: &str) -> Option<PathBuf> {
    let spec = format!("HuggingFaceTB/SmolLM2-135M-Instruct:{quant}");
    let path = crate::hub::Hub::from_env(false).and_then(|hub| hub.resolve(&spec));
    path.map_err(|error| skip(format_args!("{spec} cannot be had: {error}"))).ok()
}
