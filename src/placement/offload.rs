//! What the flags say about where weights go.

use crate::backend::residency::Residency;

/// With no layer, expert or share named, whatever does not fit leaves for the host, experts first.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Offload {
    pub gpu_layers: Option<usize>,
    /// For each listed device, its share of the layers. By default, of the bytes, as it has memory free.
    pub shares: Vec<f32>,
    /// So many of the first layers have their experts in RAM.
    pub cpu_experts: Option<usize>,
    /// So do these.
    pub more_cpu_experts: Vec<usize>,
    /// The lookup tables that stay on the host, by name.
    pub cpu_tables: Vec<String>,
    pub memory: MemoryUse,
}

/// How the devices' memory is used, wherever the layers are.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct MemoryUse {
    /// What fitting leaves free on each listed device. The last counts for all that follow, and by default it is a tenth.
    pub margins: Vec<u64>,
    /// The host's, as long as it has room. If it copies its tables, it never reads experts from the file.
    pub residency: Residency,
    /// The size of each GPU's cache of experts, by default all that is left. With 0, only long steps send experts.
    pub cache_bytes: Option<u64>,
    /// The choices of one expert in a step from which it is sent to the GPU, if that is not to be measured.
    pub send_from: Option<usize>,
}

impl Offload {
    /// Whether the layout is left to be fitted.
    pub(super) fn is_free(&self) -> bool {
        let names_experts = self.cpu_experts.is_some() || !self.more_cpu_experts.is_empty();
        self.gpu_layers.is_none() && self.shares.is_empty() && !names_experts
    }
}

impl MemoryUse {
    /// What fitting may use of a GPU's free memory.
    pub(super) fn room(&self, device: usize, free: u64) -> u64 {
        let margin = self.margins.get(device).or(self.margins.last());
        margin.map_or(free / 10 * 9, |&margin| free.saturating_sub(margin))
    }

    /// The residency of a host that has no room for all its weights, where the flags allow another.
    pub(super) fn lean_residency(&self) -> Residency {
        let Residency { copies_tables, largest_table, .. } = self.residency;
        let largest_table = if largest_table == u64::MAX || copies_tables { largest_table } else { 0 };
        Residency { experts_in_file: !copies_tables, largest_table, ..self.residency }
    }
}
