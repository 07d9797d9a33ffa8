//! What a model's file says of it, which needs no device.

use std::collections::BTreeMap;

use super::load::LoadedModel;
use crate::gguf::Gguf;
use crate::models::{Model, Projector};

#[derive(Debug, Clone, Default)]
pub struct Summary {
    pub architecture: String,
    /// The type in which most weights are stored.
    pub weight_type: String,
    pub parameters: u64,
    /// The rest is known only of a model that can be run.
    pub trained_context: Option<usize>,
    pub generates: bool,
    pub embeds: bool,
    pub takes_projector: bool,
}

impl Summary {
    pub fn new(gguf: &Gguf, model: Option<&Model>) -> Self {
        let mut counts = BTreeMap::<String, u64>::new();
        for tensor in gguf.tensors() {
            *counts.entry(tensor.dtype.to_string()).or_default() += tensor.dims.iter().product::<usize>() as u64;
        }
        Self {
            architecture: gguf.req("general.architecture").unwrap_or_default(),
            parameters: counts.values().sum(),
            weight_type: counts.into_iter().max_by_key(|(_, count)| *count).unwrap_or_default().0,
            trained_context: model.map(|model| model.trained_context),
            generates: model.is_some_and(|model| !model.is_encoder),
            embeds: model.is_some_and(|model| model.embedding.is_some()),
            takes_projector: Projector::exists_for(gguf),
        }
    }

    /// As in `7.6B`.
    pub fn parameter_size(&self) -> String {
        match self.parameters as f64 {
            count @ 1e9.. => format!("{:.1}B", count / 1e9),
            count => format!("{:.1}M", count / 1e6),
        }
    }
}

impl LoadedModel {
    /// The line with which the log names it.
    pub fn summary(&self, name: &str) -> String {
        let summary = Summary::new(&self.gguf, None);
        let engine = &self.engines[0];
        let slots = match self.engines.iter().map(|engine| engine.slots()).sum::<usize>() {
            1 => "1 slot".into(),
            count => format!("{count} slots"),
        };
        let memory = match engine.draft_bytes {
            0 => String::new(),
            bytes => format!(", with {} MiB of their own", bytes.div_ceil(1 << 20)),
        };
        format!(
            "loaded {name}: {}, {} parameters, mostly {}; {slots} with a context of {} tokens; drafts: {}{memory}",
            summary.architecture,
            summary.parameter_size(),
            summary.weight_type,
            engine.context(),
            engine.draft_kinds(),
        )
    }
}
