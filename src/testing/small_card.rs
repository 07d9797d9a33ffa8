//! A GPU whose experts are in RAM, with a cache of some of them.

use std::path::Path;

use super::partial_steps::assert_rewinds;
use super::{fixture, references};
use crate::backend::Device;
use crate::backend::select::DeviceId;
use crate::backend::sequences::Sequences;
use crate::check::model::{Feed, Recorded, Trial, recorded_models};
use crate::gguf::Gguf;
use crate::models::Model;
use crate::placement::{Beside, Demand, Devices, MemoryUse, Offload};
use crate::program::{CacheType, OpKind, Program};

/// Nothing is timed: a step sends the experts that it chooses twice each.
pub fn with_cache(gpu: impl Device + 'static, bytes: u64) -> Devices {
    let memory = MemoryUse { cache_bytes: Some(bytes), send_from: Some(2), ..MemoryUse::default() };
    let offload = Offload { cpu_experts: Some(usize::MAX), memory, ..Offload::default() };
    Devices::new(vec![Box::new(gpu)], || DeviceId::Cpu.open(Some(1)), offload).unwrap()
}

fn experts(program: &Program) -> Program {
    program.only(|op| matches!(op.kind, OpKind::Experts(_)))
}

/// With a cache of a third of the experts, or of the least share beyond that which holds one token's.
fn assert_model_matches(gpu: &(impl Device + Clone + 'static), path: &Path, feeds: &[Feed]) {
    let program = Model::new(&Gguf::open(path).unwrap()).unwrap().program;
    let bytes = gpu.weight_bytes(&experts(&program));
    if bytes == 0 {
        return;
    }
    let limits = Sequences::new(&program.cache, 1, 64, 0).limits(8, 1, CacheType::F16);
    let has_cache = |devices: &Devices| {
        let demand = Demand { program: &program, limits: &limits, beside: &Beside::default() };
        devices.place(demand).unwrap().cached_experts().is_some()
    };
    let mut sizes = (2..=6).map(|sixths| with_cache(gpu.clone(), bytes * sixths / 6));
    let devices = sizes.find(has_cache).unwrap_or_else(|| panic!("{path:?} gets no cache"));
    let record = Recorded::beside(path).unwrap();
    let mut trial = Trial::new(&devices, path, record.tokens.len(), record.positions.len()).unwrap();
    for &feed in feeds {
        record.run(&mut trial, feed).unwrap_or_else(|error| panic!("{path:?}, {feed:?}: {error}"));
    }
}

/// The models in tests/models against transformers, and the rewinding of drafts.
pub fn assert_cached_models_match(gpu: &(impl Device + Clone + 'static)) {
    for path in recorded_models(&fixture("")).unwrap() {
        assert_model_matches(gpu, &path, &[Feed::TokenByToken, Feed::Batched]);
    }
    // Without a cache for short steps, a result does not depend on which steps came before.
    assert_rewinds(&with_cache(gpu.clone(), 0), "qwen3next");
}

/// Each family that has experts, in chunks of 1 to 67 rows.
pub fn assert_cached_families_match(gpu: &(impl Device + Clone + 'static)) {
    let Some(folder) = references("families") else { return };
    for path in recorded_models(&folder).unwrap() {
        assert_model_matches(gpu, &path, &[Feed::OddChunks]);
    }
}
