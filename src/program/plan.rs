//! Places a program's buffers in one arena, reusing the room of those that no later op reads.

use std::ops::Range;

use super::{BufferId, OpKind, Program, Rows};

/// Buffers start on multiples of this many floats: 256 bytes, which every device's bindings accept.
const ALIGNMENT: usize = 64;

pub struct Plan {
    /// Where each buffer starts, in floats.
    offsets: Vec<usize>,
    /// The arena's size, in floats.
    pub floats: usize,
}

impl Plan {
    /// An op's output never overlaps a buffer that it or a later op reads.
    pub fn new(program: &Program, max_rows: usize, max_outputs: usize) -> Self {
        let mut last_read = vec![0; program.buffers.len()];
        for (index, op) in program.ops.iter().enumerate() {
            // A backend may run a rotation inside the attention that follows it.
            let until = index + usize::from(matches!(op.kind, OpKind::RopeStore(_)));
            for view in op.kind.inputs().iter() {
                last_read[view.buffer.0] = until;
            }
        }
        let mut plan = Self { offsets: vec![0; program.buffers.len()], floats: 0 };
        let mut live: Vec<(Range<usize>, BufferId)> = Vec::new();
        for (index, op) in program.ops.iter().enumerate() {
            live.retain(|(_, id)| last_read[id.0] >= index || *id == program.output);
            let buffer = program.buffer(op.out);
            let rows = if buffer.rows == Rows::All { max_rows } else { max_outputs };
            let size = (rows * buffer.width).next_multiple_of(ALIGNMENT);
            let mut start = 0;
            let mut place = 0;
            while let Some((taken, _)) = live.get(place).filter(|(taken, _)| taken.start < start + size) {
                start = taken.end;
                place += 1;
            }
            live.insert(place, (start..start + size, op.out));
            plan.offsets[op.out.0] = start;
            plan.floats = plan.floats.max(start + size);
        }
        plan
    }

    /// Where a buffer starts, in floats.
    pub fn offset(&self, buffer: BufferId) -> usize {
        self.offsets[buffer.0]
    }
}
