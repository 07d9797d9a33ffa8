//! What is said of a model that has loaded.

use std::collections::BTreeMap;

use super::LoadedModel;
use crate::gguf::Tensor;

fn values(tensor: &Tensor) -> u64 {
    tensor.dims.iter().product::<usize>() as u64
}

impl LoadedModel {
    pub fn parameters(&self) -> u64 {
        self.gguf.tensors().iter().map(values).sum()
    }

    /// The type in which most weights are stored.
    pub fn weight_type(&self) -> String {
        let mut counts = BTreeMap::<String, u64>::new();
        for tensor in self.gguf.tensors() {
            *counts.entry(tensor.dtype.to_string()).or_default() += values(tensor);
        }
        counts.into_iter().max_by_key(|(_, count)| *count).unwrap_or_default().0
    }

    /// The line with which the log names it.
    pub fn summary(&self, name: &str) -> String {
        let size = match self.parameters() as f64 {
            count @ 1e9.. => format!("{:.1}B", count / 1e9),
            count => format!("{:.1}M", count / 1e6),
        };
        let engine = &self.engines[0];
        let slots = match self.engines.iter().map(|engine| engine.slots()).sum::<usize>() {
            1 => "1 slot".into(),
            count => format!("{count} slots"),
        };
        format!(
            "loaded {name}: {}, {size} parameters, mostly {}; {slots} with a context of {} tokens; drafts: {}",
            self.model.architecture,
            self.weight_type(),
            engine.context(),
            engine.draft_kinds(),
        )
    }
}
