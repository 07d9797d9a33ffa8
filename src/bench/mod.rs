//! What `segno bench` measures: a model's rates and profile, single kernels and their work, and changes between runs.

pub mod compare;
pub mod kernels;
pub mod profile;
pub mod provenance;
pub mod rates;
pub mod roofline;
pub mod shapes;
pub mod statistics;
#[cfg(test)]
mod tests;

use crate::program::*;

/// The least that an op must move and compute, whatever its kernel does.
#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Serialize)]
pub struct Work {
    pub bytes: f64,
    /// A multiply and an add count as two.
    pub operations: f64,
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.operations += other.operations;
    }
}

impl Work {
    pub fn of(op: &Op, program: &Program, step: &Step, types: CacheType) -> Self {
        let rows = step.count(program.rows(op));
        if rows == 0 {
            return Self::default();
        }
        let width = program.buffer(op.out).width;
        let floats = width + op.kind.inputs().iter().map(|view| view.width).sum::<usize>();
        let weights = op.kind.weights();
        let weight_bytes: usize = weights.iter().map(|weight| weight.bytes()).sum();
        let products: usize = weights.iter().map(|weight| 2 * rows * weight.rows * weight.cols).sum();
        let state_bytes = |state: usize| 2 * 4 * program.cache.states[state] * step.spans.len();
        let cell_bytes = |layer: usize| {
            let KvLayer { kv_heads, head_dim, .. } = program.cache.layers[layer];
            kv_heads * (types.k.row_bytes(head_dim) + types.v.row_bytes(head_dim))
        };
        let (bytes, operations) = match &op.kind {
            OpKind::Embed(op) => (rows * op.table.dtype.row_bytes(width), rows * width),
            OpKind::Matmul(_) => (weight_bytes, products),
            OpKind::HeadMatmul(op) => (weight_bytes, op.heads() * products),
            OpKind::Experts(op) => {
                // The share of the experts that some row picks, if rows pick at random.
                let unpicked = (1.0 - op.top_k() as f64 / op.down.weight.matrices.len() as f64).powi(rows as i32);
                ((weight_bytes as f64 * (1.0 - unpicked)).round() as usize, op.top_k() * products)
            }
            OpKind::RopeStore(op) => (op.store.as_ref().map_or(0, |_| rows * cell_bytes(op.layer)), 3 * rows * width),
            OpKind::Attend(Attend { layer, sparse: Some(sparse), .. }) => {
                let group = program.cache.groups[program.cache.layers[*layer].group];
                let reads = |span: &Span| span.cells().map(|(_, cell)| sparse.reads(group, cell)).sum::<usize>();
                let distinct = step.spans.iter().map(|span| reads(span).min(span.start + span.rows.len()));
                (distinct.sum::<usize>() * cell_bytes(*layer), 4 * width * step.spans.iter().map(reads).sum::<usize>())
            }
            OpKind::SelectBlocks(op) => {
                let KvLayer { block, head_dim, .. } = program.cache.layers[op.layer];
                let scored = |cell: usize| Some((cell + 1) / block).filter(|&blocks| blocks > op.count).unwrap_or(0);
                let entries: usize = step.spans.iter().map(|span| scored(span.start + span.rows.len() - 1)).sum();
                let scores: usize = step.spans.iter().flat_map(Span::cells).map(|(_, cell)| scored(cell)).sum();
                (2 * entries * head_dim, 2 * scores * op.q.width)
            }
            OpKind::Attend(op) => {
                let group = program.cache.groups[program.cache.layers[op.layer].group];
                let cells =
                    step.spans.iter().map(|span| span.start + span.rows.len() - group.first_visible(span.start));
                let seen = |span: &Span| {
                    span.cells().map(|(_, cell)| span.visible_end(cell) - group.first_visible(cell)).sum::<usize>()
                };
                (cells.sum::<usize>() * cell_bytes(op.layer), 4 * width * step.spans.iter().map(seen).sum::<usize>())
            }
            OpKind::Conv(op) => (state_bytes(op.state), 2 * rows * width * op.taps),
            OpKind::Scan(op) => {
                let passes =
                    if matches!(op.kind, ScanKind::DeltaNet { .. } | ScanKind::ChannelDeltaNet { .. }) { 3 } else { 2 };
                (state_bytes(op.state), 2 * passes * rows * width * op.state_dim)
            }
            _ => (0, rows * width),
        };
        Self { bytes: (bytes + 4 * rows * floats) as f64, operations: operations as f64 }
    }
}
