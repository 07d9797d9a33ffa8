//! Divides a GPU's spare memory into pools of slots, and rewrites a program so that its experts are those in the slots.
//!
//! An [`Experts`] op becomes four, with the shared expert moved in after the first:
//!
//! | Op | |
//! |---|---|
//! | A copy of the route | It never runs: the host fills it, with slots in place of experts |
//! | The same op on a pool's stacks | A choice that has no slot names slot 0, which stays zero, and has no weight |
//! | A copy of the input | It never runs: the host fills it, with the sum of the choices that had no slot |
//! | The sum of the last two | |

use std::collections::{HashMap, HashSet};

use crate::gguf::Bytes;
use crate::program::*;

/// The kernels take so many experts in a stack, and one of them is slot 0.
const MOST_SLOTS: usize = MAX_EXPERTS - 1;

/// Slots that some layers with experts of one shape share.
pub struct Pool {
    /// Not counting slot 0.
    pub slots: usize,
    /// Its weights are vacant, and have a matrix for each slot.
    pub stacks: Experts,
}

pub struct CachedLayer {
    /// As the whole program has it, but on the buffers of the rewritten one.
    pub op: Experts,
    pub pool: usize,
    /// Where the two ops that the host fills are in the rewritten program.
    pub route_at: usize,
    pub misses_at: usize,
}

pub struct CacheLayout {
    pub program: Program,
    pub layers: Vec<CachedLayer>,
    pub pools: Vec<Pool>,
    /// What the pools take on the GPU.
    pub bytes: u64,
}

/// The layers of one pool, by the index of their op.
struct Sharers<'a> {
    op: &'a Experts,
    indices: Vec<usize>,
}

impl Sharers<'_> {
    /// Slots for a share of the experts, but for no fewer than those of `layers` layers.
    fn slots(&self, share: f64, layers: usize) -> usize {
        let all = self.indices.len() * self.op.count();
        ((share * all as f64) as usize).max(layers * self.op.count()).min(all).min(MOST_SLOTS)
    }
}

impl CacheLayout {
    /// For the [`Experts`] ops that are `cached`, in at most `room` bytes. `weight_bytes` is the GPU's. It is `None` if
    /// a pool could not hold the experts of one token.
    pub fn new(
        program: &Program,
        cached: impl Fn(&Op) -> bool,
        room: u64,
        weight_bytes: impl Fn(&Program) -> u64,
    ) -> Option<Self> {
        let all_bytes = weight_bytes(&program.only(&cached));
        let sharers = share_out(program, &cached, (room as f64 / all_bytes as f64).min(1.0));
        let pool_bytes = |sharers: &Sharers, slots: usize| {
            let stacks = sharers.op.stacks().into_iter();
            let vectors = stacks.flat_map(|stack| [&stack.scales, &stack.bias]).flatten();
            let floats: usize = vectors.map(|vector| vector.len() / sharers.op.count() * (slots + 1)).sum();
            let op = &program.ops[sharers.indices[0]];
            let kind = OpKind::Experts(vacant(sharers.op, 0, slots, false));
            weight_bytes(&Program { ops: vec![Op { kind, ..*op }], ..program.only(|_| false) }) + 4 * floats as u64
        };
        let bytes = |share: f64, layers: usize| -> u64 {
            sharers.iter().map(|sharers| pool_bytes(sharers, sharers.slots(share, layers))).sum()
        };
        // A prompt wants room for one layer to compute while the next arrives.
        let layers = [2, 1, 0].into_iter().find(|&layers| bytes(0.0, layers) <= room)?;
        let shares: Vec<f64> = (0..=4096).map(|part| f64::from(part) / 4096.0).collect();
        let share = shares[shares.partition_point(|&share| bytes(share, layers) <= room) - 1];

        let mut pools = Vec::new();
        let mut pool_of = HashMap::new();
        for (pool, sharers) in sharers.iter().enumerate() {
            let slots = Some(sharers.slots(share, layers)).filter(|&slots| slots >= sharers.op.top_k())?;
            pools.push(Pool { slots, stacks: vacant(sharers.op, pool, slots, true) });
            pool_of.extend(sharers.indices.iter().map(|&index| (index, pool)));
        }
        let (rewritten, cached_layers) = rewrite(program, &pool_of, &pools);
        (!pools.is_empty()).then(|| Self {
            program: rewritten,
            layers: cached_layers,
            pools,
            bytes: bytes(share, layers),
        })
    }

    /// Whether the GPU can compute any step without the host.
    pub fn holds_any_layer(&self) -> bool {
        self.layers.iter().all(|layer| self.pools[layer.pool].slots >= layer.op.count())
    }

    pub fn slots(&self) -> usize {
        self.pools.iter().map(|pool| pool.slots).sum()
    }

    pub fn experts(&self) -> usize {
        self.layers.iter().map(|layer| layer.op.count()).sum()
    }

    /// What the host loads: an [`Experts`] op for each layer, in order, to be run by itself on rows that it is given.
    pub fn host_program(&self) -> Program {
        let widest = self.layers.iter().map(|layer| layer.op.x.width.max(layer.op.count())).max().unwrap_or(1);
        let mut builder = Builder::default();
        let rows = builder.input("rows", widest);
        for CachedLayer { op, .. } in &self.layers {
            // The self-test and the tuner take their choices from it.
            let route = builder.push(OpKind::Route(Route::softmax(rows.columns(0, op.count()), op.top_k())));
            builder.push(OpKind::Experts(Experts {
                x: rows.columns(0, op.x.width),
                route,
                residual: None,
                ..op.clone()
            }));
        }
        builder.finish()
    }
}

/// Layers of one shape are dealt in turn to as few pools as can hold a `share` of their experts.
fn share_out(program: &Program, cached: impl Fn(&Op) -> bool, share: f64) -> Vec<Sharers<'_>> {
    let mut shapes: Vec<(String, Sharers)> = Vec::new();
    for (index, op) in program.ops.iter().enumerate().filter(|(_, op)| cached(op)) {
        let OpKind::Experts(op) = &op.kind else { continue };
        let shape = format!("{:?}", op.stacks());
        match shapes.iter_mut().find(|(known, _)| *known == shape) {
            Some((_, sharers)) => sharers.indices.push(index),
            None => shapes.push((shape, Sharers { op, indices: vec![index] })),
        }
    }
    let mut pools = Vec::new();
    for (_, Sharers { op, indices }) in shapes {
        let slots = (share * (indices.len() * op.count()) as f64) as usize;
        let count = slots.div_ceil(MOST_SLOTS).clamp(1, indices.len());
        let dealt = |first: usize| Sharers { op, indices: indices[first..].iter().copied().step_by(count).collect() };
        pools.extend((0..count).map(dealt));
    }
    pools
}

/// The same op on stacks of `slots` matrices, and slot 0, that have no data.
fn vacant(op: &Experts, pool: usize, slots: usize, with_vectors: bool) -> Experts {
    let mut own = op.clone();
    for (index, Linear { weight, scales, bias }) in own.stacks_mut().into_iter().enumerate() {
        weight.name = format!("slots.{pool}.{index}");
        // Its address keeps two programs from sharing these weights.
        weight.matrices = vec![Bytes::from(vec![0]).slice(0..0); slots + 1];
        for vector in [scales, bias] {
            *vector = vector.take().filter(|_| with_vectors).map(|_| vec![0.0; (slots + 1) * weight.rows].into());
        }
    }
    own
}

/// The ops that can wait until the host has read an [`Experts`] op's input and route, so that they run beside its misses.
fn deferrable(program: &Program, index: usize, op: &Experts) -> Vec<usize> {
    let is_by_row = |earlier: &usize| {
        use OpKind::*;
        let earlier = &program.ops[*earlier];
        earlier.layer == program.ops[index].layer
            && matches!(earlier.kind, Matmul(_) | Elementwise(_) | Norm(_) | Route(_))
    };
    let mut needed = HashSet::from([op.x.buffer, op.route.buffer]);
    let mut deferred = Vec::new();
    for earlier in (0..index).rev().take_while(is_by_row) {
        let Op { kind, out, .. } = &program.ops[earlier];
        if needed.contains(out) {
            needed.extend(kind.inputs().iter().map(|view| view.buffer));
        } else {
            deferred.insert(0, earlier);
        }
    }
    deferred
}

/// A program under construction, whose buffers are numbered as its ops are.
struct Rewriter<'a> {
    source: &'a Program,
    program: Program,
    moved: HashMap<BufferId, BufferId>,
}

impl Rewriter<'_> {
    /// Adds an op that has the layer and the rows of `like`.
    fn push(&mut self, like: &Op, kind: OpKind, width: usize) -> View {
        let out = BufferId(self.program.buffers.len());
        self.program.buffers.push(Buffer { width, ..*self.source.buffer(like.out) });
        self.program.ops.push(Op { kind, out, layer: like.layer });
        View { buffer: out, offset: 0, width }
    }

    fn translated(&self, op: &Op) -> OpKind {
        let mut kind = op.kind.clone();
        for view in kind.inputs_mut() {
            view.buffer = self.moved[&view.buffer];
        }
        kind
    }

    fn copy(&mut self, op: &Op) {
        let out = self.push(op, self.translated(op), self.source.buffer(op.out).width);
        self.moved.insert(op.out, out.buffer);
    }

    fn placeholder(&mut self, like: &Op, x: View, width: usize) -> View {
        self.push(like, OpKind::Elementwise(Elementwise::Activate { x, activation: Activation::Identity }), width)
    }
}

fn rewrite(source: &Program, pool_of: &HashMap<usize, usize>, pools: &[Pool]) -> (Program, Vec<CachedLayer>) {
    let cached = |index: usize| match &source.ops[index].kind {
        OpKind::Experts(op) => Some((op, *pool_of.get(&index)?)),
        _ => None,
    };
    let deferred_by = |index: usize| cached(index).map_or(Vec::new(), |(op, _)| deferrable(source, index, op));
    let deferred: HashSet<usize> = pool_of.keys().flat_map(|&index| deferred_by(index)).collect();
    let program = Program { buffers: Vec::new(), stores_end: None, ..source.only(|_| false) };
    let mut own = Rewriter { source, program, moved: HashMap::new() };
    let mut layers = Vec::new();
    for (index, op) in source.ops.iter().enumerate().filter(|(index, _)| !deferred.contains(index)) {
        let Some((experts, pool)) = cached(index) else {
            own.copy(op);
            continue;
        };
        let route_at = own.program.ops.len();
        let route = View { buffer: own.moved[&experts.route.buffer], ..experts.route };
        let route = own.placeholder(op, route, route.width);
        for earlier in deferred_by(index) {
            own.copy(&source.ops[earlier]);
        }
        let OpKind::Experts(whole) = own.translated(op) else { unreachable!("an op keeps its kind") };
        let mut in_slots = Experts { route, ..whole.clone() };
        for (stack, slots) in in_slots.stacks_mut().into_iter().zip(pools[pool].stacks.stacks()) {
            stack.clone_from(slots);
        }
        let width = whole.down.weight.rows;
        let hits = own.push(op, OpKind::Experts(in_slots), width);
        let misses_at = own.program.ops.len();
        let misses = own.placeholder(op, whole.x, width);
        let sum = own.push(op, OpKind::Elementwise(Elementwise::Add { left: hits, right: misses }), width);
        own.moved.insert(op.out, sum.buffer);
        layers.push(CachedLayer { op: whole, pool, route_at, misses_at });
    }
    let Rewriter { mut program, moved, .. } = own;
    program.output = moved[&program.output];
    for output in &mut program.hidden {
        output.buffer = moved[&output.buffer];
    }
    (program, layers)
}
