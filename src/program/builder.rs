//! Assembles a program, giving each op its output buffer.

use std::collections::HashMap;

use super::*;

#[derive(Default)]
pub struct Builder {
    ops: Vec<Op>,
    buffers: Vec<Buffer>,
    cache: CacheSpec,
    hidden: Vec<HiddenOutput>,
    /// The layer of the ops that are added next.
    pub layer: usize,
}

impl Builder {
    /// For ops that use the layers and states of another program.
    pub fn with_cache(cache: CacheSpec) -> Self {
        Self { cache, ..Self::default() }
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Adds an op and returns the whole of its output.
    pub fn push(&mut self, kind: OpKind) -> View {
        let width = match &kind {
            OpKind::Embed(op) => op.lookups() * op.table.cols,
            OpKind::Streams(op) => op.width(),
            OpKind::Ngrams(op) => 2 * op.heads(),
            OpKind::Compress(op) => op.width(),
            OpKind::SelectBlocks(op) => op.count,
            OpKind::Input(input) => input.width,
            OpKind::Elementwise(Elementwise::Concat { left, right }) => left.width + right.width,
            OpKind::Elementwise(Elementwise::Pick { columns, .. }) => columns.len(),
            OpKind::HeadMatmul(op) => op.heads() * op.stack.weight.rows,
            OpKind::Matmul(op) if op.glu.is_some() => op.parts[0].weight.rows,
            OpKind::Matmul(op) => op.parts.iter().map(|part| part.weight.rows).sum(),
            OpKind::RopeStore(op) => op.heads * self.cache.layers[op.layer].head_dim,
            OpKind::Route(op) => 2 * op.top_k,
            OpKind::Experts(op) => op.down.weight.rows,
            same_width => same_width.inputs()[0].width,
        };
        let rows = match &kind {
            OpKind::Embed(_) | OpKind::Input(_) => Rows::All,
            OpKind::GatherRows(_) => Rows::Outputs,
            other => self.buffers[other.inputs()[0].buffer.0].rows,
        };
        let out = BufferId(self.buffers.len());
        self.buffers.push(Buffer { rows, width });
        self.ops.push(Op { kind, out, layer: self.layer });
        View { buffer: out, offset: 0, width }
    }

    pub fn elementwise(&mut self, op: Elementwise) -> View {
        self.push(OpKind::Elementwise(op))
    }

    pub fn input(&mut self, name: &'static str, width: usize) -> View {
        self.push(OpKind::Input(Input { name, width }))
    }

    /// Makes the whole output of an op one that steps can ask for.
    pub fn expose(&mut self, name: &'static str, view: View) {
        assert!(view.width == self.buffers[view.buffer.0].width, "only a whole buffer can be an output");
        self.hidden.push(HiddenOutput { name, buffer: view.buffer });
    }

    /// Adds an attention layer to the cache and returns its index.
    pub fn kv_layer(&mut self, window: Option<usize>, kv_heads: usize, head_dim: usize) -> usize {
        self.add_layer(window, KvLayer::new(kv_heads, head_dim))
    }

    /// As [`Self::kv_layer`], for a layer of any kind. Its group is set here.
    pub fn add_layer(&mut self, window: Option<usize>, layer: KvLayer) -> usize {
        let group = self.group(window.map_or(Group::Full, Group::Window));
        self.cache.layers.push(KvLayer { group, ..layer });
        self.cache.layers.len() - 1
    }

    /// Adds a recurrent state to the cache and returns its index.
    pub fn state(&mut self, floats: usize) -> usize {
        self.group(Group::Recurrent);
        self.cache.states.push(floats);
        self.cache.states.len() - 1
    }

    pub fn cache(&self) -> &CacheSpec {
        &self.cache
    }

    fn group(&mut self, group: Group) -> usize {
        let groups = &mut self.cache.groups;
        groups.iter().position(|&known| known == group).unwrap_or_else(|| {
            groups.push(group);
            groups.len() - 1
        })
    }

    /// Ends the program with its last op's output. Ops after the last one whose other rows somebody needs are moved to
    /// the output rows. That includes causal attention to a layer that earlier ops have filled.
    pub fn finish(mut self) -> Program {
        let stores_nothing = |op: &Op| matches!(&op.kind, OpKind::RopeStore(rope) if rope.store.is_none());
        let by_row = |op: &Op| {
            use OpKind::*;
            match &op.kind {
                _ if self.hidden.iter().any(|output| output.buffer == op.out) => false,
                Norm(_) | Matmul(_) | HeadMatmul(_) | Route(_) | Experts(_) | Elementwise(_) | Streams(_) => true,
                Attend(attend) => attend.reach == Some(0) && stores_nothing(&self.ops[attend.q.buffer.0]),
                _ => stores_nothing(op),
            }
        };
        let split = self.ops.iter().rposition(|op| !by_row(op)).expect("a program starts with an embedding") + 1;
        let tail = self.ops.split_off(split);
        self.buffers.truncate(split);
        let mut moved: HashMap<BufferId, BufferId> = HashMap::new();
        for mut op in tail {
            self.layer = op.layer;
            for view in op.kind.inputs_mut() {
                view.buffer = *moved.entry(view.buffer).or_insert_with(|| self.gather(view.buffer));
            }
            moved.insert(op.out, self.push(op.kind).buffer);
        }
        let mut output = BufferId(self.buffers.len() - 1);
        if self.buffers[output.0].rows == Rows::All {
            output = self.gather(output);
        }
        Program {
            ops: self.ops,
            buffers: self.buffers,
            cache: self.cache,
            output,
            hidden: self.hidden,
            gives_way: false,
            stores_end: None,
        }
    }

    fn gather(&mut self, buffer: BufferId) -> BufferId {
        self.push(OpKind::GatherRows(View { buffer, offset: 0, width: self.buffers[buffer.0].width })).buffer
    }
}
