//! Places a program's buffers in one arena, reusing the room of those that no later op reads.

use std::ops::Range;

use super::{BufferId, Op, OpKind, Program, Rows};

/// Buffers start on multiples of this many floats: 256 bytes, which every device's bindings accept.
const ALIGNMENT: usize = 64;

pub struct Plan {
    /// Where each buffer starts, in floats.
    offsets: Vec<usize>,
    /// The arena's size, in floats.
    pub floats: usize,
}

impl Plan {
    /// An op's output never overlaps a buffer that it or a later op reads. Inputs have their room from the start of a
    /// step, and outputs keep theirs to its end.
    pub fn new(program: &Program, max_rows: usize, max_outputs: usize) -> Self {
        Self::with_fusions(program, max_rows, max_outputs, |index| index)
    }

    /// As [`Self::new`], for a backend that may put an op off until the op whose index `latest` gives for it.
    pub fn with_fusions(
        program: &Program,
        max_rows: usize,
        max_outputs: usize,
        latest: impl Fn(usize) -> usize,
    ) -> Self {
        Self::with_lasting(program, max_rows, max_outputs, latest, &[])
    }

    /// As [`Self::with_fusions`], where these buffers too keep their room to the end of a step.
    pub fn with_lasting(
        program: &Program,
        max_rows: usize,
        max_outputs: usize,
        latest: impl Fn(usize) -> usize,
        lasting: &[BufferId],
    ) -> Self {
        let mut last_read = vec![0; program.buffers.len()];
        for (index, op) in program.ops.iter().enumerate() {
            for view in op.kind.inputs() {
                last_read[view.buffer.0] = latest(index).max(last_read[view.buffer.0]);
            }
        }
        for output in
            program.hidden.iter().map(|output| output.buffer).chain([program.output]).chain(lasting.iter().copied())
        {
            last_read[output.0] = usize::MAX;
        }
        let mut plan = Self { offsets: vec![0; program.buffers.len()], floats: 0 };
        let mut live: Vec<(Range<usize>, BufferId)> = Vec::new();
        let is_input = |op: &Op| matches!(op.kind, OpKind::Input(_));
        let inputs = program.ops.iter().filter(|op| is_input(op)).map(|op| (0, op));
        for (index, op) in inputs.chain(program.ops.iter().enumerate().filter(|(_, op)| !is_input(op))) {
            live.retain(|(_, id)| last_read[id.0] >= index);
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
