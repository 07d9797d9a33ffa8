//! Programs that are made from a finished one: with more outputs, or of its recurrences alone.

use std::collections::HashMap;

use super::*;

/// Views of a program's buffers, to be shown side by side as one output.
#[derive(Clone)]
pub struct Tap {
    pub name: &'static str,
    pub views: Vec<View>,
    /// Applied to all of them together.
    pub norm: Option<Rms>,
}

/// A program's recurrences, on inputs that were kept from one of its steps. Over the same pools, it brings
/// the states to any earlier row of that step.
pub struct Recurrences {
    pub program: Program,
    /// By the buffer that an op of the whole program fills: each view that it reads, and the input that is to keep it.
    pub kept: HashMap<BufferId, Vec<(View, BufferId)>>,
}

impl Program {
    /// The same mathematics, op for op, with these outputs as well.
    pub fn with_taps(&self, taps: &[Tap]) -> Self {
        let mut builder = Builder::with_cache(self.cache.clone());
        let mut moved: HashMap<BufferId, BufferId> = HashMap::new();
        let mut waiting = taps.to_vec();
        for op in &self.ops {
            builder.layer = op.layer;
            let mut kind = op.kind.clone();
            for view in kind.inputs_mut() {
                view.buffer = moved[&view.buffer];
            }
            let out = if let OpKind::GatherRows(view) = kind { view } else { builder.push(kind) };
            moved.insert(op.out, out.buffer);
            for output in self.hidden.iter().filter(|output| output.buffer == op.out) {
                builder.expose(output.name, out);
            }
            for tap in waiting.extract_if(.., |tap| tap.views.iter().all(|view| moved.contains_key(&view.buffer))) {
                let views = tap.views.iter().map(|view| View { buffer: moved[&view.buffer], ..*view });
                let joined = views.reduce(|left, right| builder.elementwise(Elementwise::Concat { left, right }));
                let joined = joined.expect("a tap has a view");
                let shown = tap.norm.map_or(joined, |rms| builder.push(OpKind::Norm(Norm::new(joined, rms))));
                builder.expose(tap.name, shown);
            }
        }
        builder.finish()
    }

    /// `None` if it has none.
    pub fn recurrences(&self) -> Option<Recurrences> {
        let mut builder = Builder::with_cache(self.cache.clone());
        let mut kept = HashMap::new();
        for op in self.ops.iter().filter(|op| op.kind.is_recurrence()) {
            let mut kind = op.kind.clone();
            let mut views = Vec::new();
            for view in kind.inputs_mut() {
                let input = builder.input("kept", view.width);
                views.push((std::mem::replace(view, input), input.buffer));
            }
            builder.push(kind);
            kept.insert(op.out, views);
        }
        (!kept.is_empty()).then(|| Recurrences { program: builder.finish(), kept })
    }
}
