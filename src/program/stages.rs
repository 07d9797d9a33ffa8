//! Cuts a program into stages, each a program for one device, that hand their results on through the host.

use std::collections::HashMap;
use std::ops::Range;

use super::*;

/// The input by which a stage takes the results of earlier ones.
pub const IMPORTS: &str = "imports";

pub struct Stage {
    pub device: usize,
    /// Unless it is the last, it must be asked for the output of every row.
    pub program: Program,
    /// The rows of its input [`IMPORTS`] are these side by side.
    pub imports: Vec<Import>,
    /// For each of its cache's groups, layers and states, the index in the whole program's.
    pub groups: Vec<usize>,
    pub layers: Vec<usize>,
    pub states: Vec<usize>,
}

pub struct Import {
    /// The stage whose output has the columns.
    pub stage: usize,
    pub columns: Range<usize>,
}

/// For each buffer, one view that covers all that is read of it.
#[derive(Default)]
struct Reads(Vec<View>);

impl Reads {
    fn add(&mut self, view: View) {
        let Some(known) = self.0.iter_mut().find(|known| known.buffer == view.buffer) else { return self.0.push(view) };
        let start = known.offset.min(view.offset);
        let end = (known.offset + known.width).max(view.offset + view.width);
        known.offset = start;
        known.width = end - start;
    }

    fn width(&self) -> usize {
        self.0.iter().map(|view| view.width).sum()
    }

    /// Where a view lies when all of these stand side by side.
    fn locate(&self, view: View) -> Option<Range<usize>> {
        let index = self.0.iter().position(|known| known.buffer == view.buffer)?;
        let start = self.0[..index].iter().map(|view| view.width).sum::<usize>() + view.offset - self.0[index].offset;
        Some(start..start + view.width)
    }
}

impl Program {
    /// A stage for each run of ops on one device. A [`Route`] must be in the same run as its [`Experts`].
    pub fn stages(&self, device: impl Fn(&Op) -> usize) -> Vec<Stage> {
        let ops = self.on_all_rows();
        let runs: Vec<_> = ops.chunk_by(|a, b| device(a) == device(b)).collect();
        let complete: Vec<_> = runs.iter().map(|run| with_own_cache(run, &ops)).collect();
        let producer = |buffer| {
            runs.iter().position(|run| run.iter().any(|op| op.out == buffer)).expect("an op writes every buffer")
        };

        let mut exports: Vec<_> = runs.iter().map(|_| Reads::default()).collect();
        let imports: Vec<_> = complete.iter().map(|run| self.foreign_reads(run)).collect();
        for &view in imports.iter().flat_map(|reads| &reads.0) {
            exports[producer(view.buffer)].add(view);
        }
        let import = |&view: &View| {
            let stage = producer(view.buffer);
            Import { stage, columns: exports[stage].locate(view).expect("what is imported is exported") }
        };
        let stage = |index: usize| Stage {
            device: device(&runs[index][0]),
            imports: imports[index].0.iter().map(import).collect(),
            ..self.assemble(&complete[index], &imports[index], &exports[index])
        };
        (0..runs.len()).map(stage).collect()
    }

    /// The ops as they were before [`Builder::finish`] moved some to the output rows, without the inputs.
    fn on_all_rows(&self) -> Vec<Op> {
        let mut gathered = HashMap::new();
        let mut ops = Vec::new();
        for mut op in self.ops.iter().cloned() {
            for view in op.kind.inputs_mut() {
                view.buffer = *gathered.get(&view.buffer).unwrap_or(&view.buffer);
            }
            match op.kind {
                OpKind::GatherRows(view) => drop(gathered.insert(op.out, view.buffer)),
                OpKind::Input(_) => {}
                _ => ops.push(op),
            }
        }
        ops
    }

    /// What a run of ops reads of other runs' results.
    fn foreign_reads(&self, run: &[&Op]) -> Reads {
        let mut reads = Reads::default();
        for view in run.iter().flat_map(|op| op.kind.inputs()) {
            let is_input = self.inputs().any(|(_, buffer)| buffer == view.buffer);
            if !is_input && run.iter().all(|op| op.out != view.buffer) {
                reads.add(view);
            }
        }
        reads
    }

    fn assemble(&self, ops: &[&Op], imports: &Reads, exports: &Reads) -> Stage {
        let mut builder = Builder::default();
        let mut own = HashMap::<BufferId, View>::new();
        let mut layers = Vec::new();
        let mut states = Vec::new();
        let input = (imports.width() > 0).then(|| builder.input(IMPORTS, imports.width()));
        let is_read = |buffer| ops.iter().flat_map(|op| op.kind.inputs()).any(|view| view.buffer == buffer);
        for (input, buffer) in self.inputs().filter(|&(_, buffer)| is_read(buffer)) {
            own.insert(buffer, builder.input(input.name, input.width));
        }
        for &op in ops {
            let mut kind = op.kind.clone();
            for view in kind.inputs_mut() {
                *view = match imports.locate(*view).zip(input) {
                    Some((columns, input)) => input.columns(columns.start, columns.len()),
                    None => own[&view.buffer].columns(view.offset, view.width),
                };
            }
            for layer in kind.layers_mut() {
                let shape = self.cache.layers[*layer];
                *layer = layers.iter().position(|known| known == layer).unwrap_or_else(|| {
                    layers.push(*layer);
                    builder.add_layer(self.cache.groups[shape.group].window(), shape)
                });
            }
            if let Some(state) = kind.state_mut() {
                states.push(*state);
                *state = builder.state(self.cache.states[*state]);
            }
            builder.layer = op.layer;
            own.insert(op.out, builder.push(kind));
        }
        for output in &self.hidden {
            if let Some(&view) = own.get(&output.buffer) {
                builder.expose(output.name, view);
            }
        }
        let views = exports.0.iter().map(|view| own[&view.buffer].columns(view.offset, view.width));
        let joined = views.reduce(|left, right| builder.push(OpKind::Elementwise(Elementwise::Concat { left, right })));
        joined.map(|view| builder.push(OpKind::GatherRows(view)));

        let program = builder.finish();
        let whole_index = |group| self.cache.groups.iter().position(|known| known == group);
        let groups = program.cache.groups.iter().filter_map(whole_index).collect();
        Stage { device: 0, program, imports: Vec::new(), groups, layers, states }
    }
}

/// Stages share no pools, so one that attends to another's layer stores a copy of that layer for itself.
fn with_own_cache<'a>(run: &'a [Op], all: &'a [Op]) -> Vec<&'a Op> {
    let attended = |layer| run.iter().any(|op| matches!(&op.kind, OpKind::Attend(attend) if attend.layer == layer));
    let needed = |op: &&Op| matches!(&op.kind, OpKind::RopeStore(rope) if rope.store.is_some() && attended(rope.layer));
    all.iter().take_while(|op| op.out != run[0].out).filter(needed).chain(run).collect()
}
