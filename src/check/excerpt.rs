//! A program's distinct ops, each cut out so that it can run alone on random data.
//!
//! An op is cloned, so whatever parameters it has come along. Only its inputs, weights and cache are replaced.

use std::collections::{HashMap, HashSet};

use super::random::Random;
use crate::program::*;
use crate::quant::{self, DType};

/// A product's rows, biases and residual repeat after this many. It is a prime, so that no tile's size divides it.
pub const PERIOD: usize = 131;

/// One op, or those that are checked together: attention with the stores before it, or what a backend may run as one.
#[derive(Clone)]
pub struct Excerpt {
    pub ops: Vec<Op>,
    /// The width of each buffer that they read.
    strides: HashMap<BufferId, usize>,
    /// Holds only their own layers or states.
    pub cache: CacheSpec,
    /// Whether they all run on every row. Otherwise the last ones may run on the output rows.
    stays_together: bool,
}

/// One of each kind and shape, in the program's order.
pub fn excerpts(program: &Program) -> Vec<Excerpt> {
    let computes = |op: &&Op| !matches!(op.kind, OpKind::Input(_) | OpKind::GatherRows(_));
    let ops: Vec<&Op> = program.ops.iter().filter(computes).collect();
    let belong_together = |first: &&Op, second: &&Op| {
        use OpKind::*;
        match (&first.kind, &second.kind) {
            (RopeStore(_), Attend(_)) | (Route(_), Experts(_)) => true,
            // A check is too short to complete a longer block, whose entry attention would then never read.
            (StoreBlocks(blocks), RopeStore(rope)) => {
                rope.store.is_some() && program.cache.layers[blocks.layer].block <= PAGE_CELLS
            }
            _ => false,
        }
    };
    let mut seen = HashSet::new();
    let all = ops.chunk_by(belong_together).map(|ops| Excerpt::new(program, ops));
    all.filter(|excerpt| seen.insert(excerpt.shape())).collect()
}

/// The longer runs of ops that a GPU may fuse: from a convolution to the norm of its scan, and from a shared expert or an
/// F32 router to the experts. A router of another type is rounded, and may then rightly choose other experts.
pub fn fused_excerpts(program: &Program) -> Vec<Excerpt> {
    use OpKind::*;
    let ops: Vec<&Op> = program.ops.iter().filter(|op| !matches!(op.kind, GatherRows(_))).collect();
    let run_from = |at: usize| match ops[at..].iter().take(3).map(|op| &op.kind).collect::<Vec<_>>()[..] {
        [Conv(_), Scan(_), Norm(_)] => Some(at..at + 3),
        [Conv(_), Scan(_), ..] => Some(at..at + 2),
        [Matmul(router), Route(_), Experts(_)] if router.parts[0].weight.dtype == DType::F32 => {
            let is_shared = |op: &&&Op| {
                op.out != router.x.buffer
                    && matches!(op.kind, Matmul(_) | Elementwise(crate::program::Elementwise::GatedAdd { .. }))
            };
            Some(at - ops[..at].iter().rev().take_while(is_shared).count()..at + 3)
        }
        _ => None,
    };
    let mut seen = HashSet::new();
    let all = (0..ops.len())
        .filter_map(run_from)
        .map(|run| Excerpt { stays_together: true, ..Excerpt::new(program, &ops[run]) });
    all.filter(|excerpt| seen.insert(excerpt.shape())).collect()
}

impl Excerpt {
    fn new(program: &Program, ops: &[&Op]) -> Self {
        let mut ops: Vec<Op> = ops.iter().map(|&op| op.clone()).collect();
        let mut cache = CacheSpec::default();
        let mut known = Vec::new();
        for op in &mut ops {
            for index in op.kind.layers_mut() {
                *index = known.iter().position(|known| known == index).unwrap_or_else(|| {
                    let layer = program.cache.layers[*index];
                    known.push(*index);
                    cache.layers.push(KvLayer { group: cache.groups.len(), ..layer });
                    cache.groups.push(program.cache.groups[layer.group]);
                    known.len() - 1
                });
            }
            if let Some(index) = op.kind.state_mut() {
                let own = std::mem::replace(index, cache.states.len());
                cache.states.push(program.cache.states[own]);
            }
        }
        let views = ops.iter().flat_map(|op| op.kind.inputs());
        let strides = views.map(|view| (view.buffer, program.buffer(view.buffer).width)).collect();
        Self { ops, strides, cache, stays_together: false }
    }

    pub fn last(&self) -> &OpKind {
        &self.ops[self.ops.len() - 1].kind
    }

    /// All that can decide which code runs: every parameter but the values of floats.
    pub fn shape(&self) -> String {
        let mut text = format!("{:?}", self.cache);
        for op in &self.ops {
            let mut kind = op.kind.clone();
            for view in kind.inputs_mut() {
                view.buffer = BufferId(self.strides[&view.buffer]);
            }
            text += &format!(" {kind:?}");
        }
        let is_float = |word: &str| word.parse::<f32>().is_ok() && word.parse::<usize>().is_err();
        let words: Vec<_> = text.split([' ', ',', '(', ')']).filter(|word| !is_float(word)).collect();
        words.join(" ")
    }

    /// For people. Two excerpts may have the same.
    pub fn name(&self) -> String {
        let op = self.last();
        // The parts of a product share their columns, and often their type.
        let stack = |run: &[&Weight]| {
            let rows: Vec<_> = run.iter().map(|weight| weight.rows.to_string()).collect();
            format!("{} {}x{}", run[0].dtype, rows.join("+"), run[0].cols)
        };
        let weights: Vec<_> = op.weights().chunk_by(|a, b| (a.dtype, a.cols) == (b.dtype, b.cols)).map(stack).collect();
        let width = op.inputs().first().map_or(0, |view| view.width);
        let sizes = match (op, self.cache.layers.last(), self.cache.groups.last()) {
            (OpKind::Experts(op), ..) => {
                format!("{} of {}, {}", op.top_k(), op.down.weight.matrices.len(), weights.join(" and "))
            }
            (OpKind::HeadMatmul(op), ..) => format!("{} of {}", op.heads(), weights[0]),
            (OpKind::SelfAttend(op), ..) => format!("{}/{}x{}", op.heads(), op.kv_heads(), op.head_dim),
            (OpKind::Scan(op), ..) => format!("{}x{}x{}", op.heads, op.head_dim, op.state_dim),
            (OpKind::RopeStore(RopeStore { heads, .. }) | OpKind::Attend(Attend { heads, .. }), Some(layer), group) => {
                let window = if let Some(Group::Window(size)) = group { format!(", window {size}") } else { "".into() };
                let sparse = if let OpKind::Attend(op) = op { op.sparse } else { None };
                let blocks = sparse.map_or("".into(), |sparse| format!(", blocks of {}", sparse.block));
                format!("{heads}/{}x{}{window}{blocks}", layer.kv_heads, layer.head_dim)
            }
            (OpKind::Streams(op), ..) => format!("{} {width}", variant(op)),
            (OpKind::Matmul(op), ..) => {
                let fused =
                    [(op.norm.is_some(), ", norm"), (op.glu.is_some(), ", GLU"), (op.residual.is_some(), ", residual")];
                weights.join(" and ") + &fused.iter().filter(|part| part.0).map(|part| part.1).collect::<String>()
            }
            (OpKind::Elementwise(op), ..) => format!("{} {width}", variant(op)),
            _ if weights.is_empty() => width.to_string(),
            _ => weights.join(" and "),
        };
        let before = if self.stays_together { format!(", from {}", self.ops[0].kind.name()) } else { String::new() };
        format!("{} {sizes}{before}", op.name())
    }

    /// Adds random inputs and all ops but the last to a program, and gives back the last.
    pub fn copy_into(&self, r: &mut Random) -> OpKind {
        let add_layer = |&layer: &KvLayer| r.ops.add_layer(self.cache.groups[layer.group].window(), layer);
        let layers: Vec<usize> = self.cache.layers.iter().map(add_layer).collect();
        let states: Vec<usize> = self.cache.states.iter().map(|&floats| r.ops.state(floats)).collect();
        let mut outputs: HashMap<BufferId, BufferId> = HashMap::new();
        let copy = |r: &mut Random, op: &Op, outputs: &HashMap<BufferId, BufferId>| {
            let mut kind = op.kind.clone();
            let residual = if let OpKind::Matmul(op) = &mut kind { op.residual.take() } else { None };
            for view in kind.inputs_mut() {
                let own = outputs.get(&view.buffer).copied();
                view.buffer = own.unwrap_or_else(|| r.input(self.strides[&view.buffer]).buffer);
            }
            if let OpKind::Matmul(op) = &mut kind {
                op.residual = residual.map(|view| r.repeating(view.width, PERIOD));
            }
            for index in kind.layers_mut() {
                *index = layers[*index];
            }
            if let Some(index) = kind.state_mut() {
                *index = states[*index];
            }
            if let Some((view, end)) = indices(&mut kind) {
                *view = r.indices(view.width, end);
            }
            randomise(&mut kind, r);
            kind
        };
        let (last, earlier) = self.ops.split_last().expect("an excerpt has an op");
        for op in earlier {
            let kind = copy(r, op, &outputs);
            outputs.insert(op.out, r.ops.push(kind).buffer);
        }
        let last = copy(r, last, &outputs);
        if self.stays_together { OpKind::GatherRows(r.ops.push(last)) } else { last }
    }
}

fn variant(op: &impl std::fmt::Debug) -> String {
    format!("{op:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}

/// The input of an op that holds indices, and how many different ones to try.
fn indices(op: &mut OpKind) -> Option<(&mut View, usize)> {
    match op {
        OpKind::Embed(Embed { index: Lookup::Listed(list), .. }) => Some((list, DIGIT as usize)),
        OpKind::Ngrams(op) => Some((&mut op.tokens, 1 << 18)),
        OpKind::Attend(Attend { sparse: Some(Sparse { chosen: Some(chosen), .. }), .. }) => Some((chosen, 70)),
        OpKind::Route(Route { router: Router::RootSoftplus { given: Some(given), .. }, logits, .. }) => {
            Some((given, logits.width))
        }
        _ => None,
    }
}

/// Trained values have outliers, for which no bound on a rounding error holds. These keep every result near 1.
pub fn randomise(op: &mut OpKind, r: &mut Random) {
    let mut redraw = |vector: Option<&mut Vector>, low: f32, high: f32| {
        if let Some(vector) = vector {
            *vector = r.vector(vector.len(), low, high);
        }
    };
    match op {
        OpKind::Embed(op) => op.table = r.linear(op.table.dtype, 1, r.tokens, op.table.cols, false).weight,
        OpKind::Norm(op) => {
            redraw(Some(&mut op.rms.weight), 0.5, 1.5);
            redraw(op.bias.as_mut(), -1.0, 1.0);
        }
        OpKind::Matmul(op) => {
            redraw(op.norm.as_mut().map(|norm| &mut norm.weight), 0.5, 1.5);
            for part in &mut op.parts {
                repeat_rows(part, r);
            }
        }
        OpKind::HeadMatmul(op) => stagger_experts(&mut op.stack, r),
        OpKind::RopeStore(op) => {
            let stored = op.store.iter_mut().flat_map(|store| [&mut store.k_norm, &mut store.v_norm]);
            for norm in stored.chain([&mut op.q_norm]) {
                redraw(norm.as_mut().map(|norm| &mut norm.weight), 0.5, 1.5);
            }
        }
        OpKind::Attend(op) => {
            redraw(op.sinks.as_mut(), -1.0, 3.0);
            op.scale = ((op.q.width / op.heads) as f32).sqrt().recip();
        }
        OpKind::SelfAttend(op) => {
            for norm in [&mut op.q_norm, &mut op.keys.k_norm, &mut op.keys.v_norm] {
                redraw(norm.as_mut().map(|norm| &mut norm.weight), 0.5, 1.5);
            }
            op.scale = (op.head_dim as f32).sqrt().recip();
        }
        OpKind::Conv(op) => {
            redraw(Some(&mut op.weight), -1.0, 1.0);
            redraw(Some(&mut op.bias), -1.0, 1.0);
        }
        OpKind::Scan(op) => {
            redraw(Some(&mut op.a), -1.0, -0.02);
            redraw(Some(&mut op.dt_bias), -2.0, 1.0);
        }
        OpKind::StoreBlocks(op) => redraw(op.norm.as_mut().map(|norm| &mut norm.weight), 0.5, 1.5),
        OpKind::Compress(op) => redraw(Some(&mut op.bias), -1.0, 1.0),
        OpKind::Route(op) => redraw(op.expert_scale.as_mut(), 0.5, 2.0),
        OpKind::Experts(op) => {
            for stack in op.stacks_mut() {
                stagger_experts(stack, r);
            }
        }
        _ => {}
    }
}

fn random_rows(dtype: DType, rows: usize, cols: usize, r: &mut Random) -> Vec<u8> {
    quant::random(dtype, rows * cols, (cols as f32).sqrt().recip(), &mut r.rng)
}

/// It draws the same numbers however many rows the matrix has beyond one period.
fn repeat_rows(linear: &mut Linear, r: &mut Random) {
    let Weight { dtype, rows, cols, .. } = linear.weight;
    let mut bytes = random_rows(dtype, rows.min(PERIOD), cols, r).repeat(rows.div_ceil(PERIOD));
    bytes.truncate(rows * dtype.row_bytes(cols));
    linear.weight = r.named(dtype, rows, cols, vec![bytes.into()]);
    for (vector, least) in [(&mut linear.bias, -1.0), (&mut linear.scales, 0.5)] {
        if let Some(vector) = vector {
            *vector = r.vector(PERIOD, least, 1.0).iter().copied().cycle().take(rows).collect();
        }
    }
}

/// Each expert starts one row further into the same bytes, so they all differ and take the memory of about one.
fn stagger_experts(stack: &mut Linear, r: &mut Random) {
    let Weight { dtype, rows, cols, .. } = stack.weight;
    let experts = stack.weight.matrices.len();
    let bytes = crate::gguf::Bytes::from(random_rows(dtype, rows + experts, cols, r));
    let row_bytes = dtype.row_bytes(cols);
    let matrices = (0..experts).map(|first| bytes.slice(first * row_bytes..(first + rows) * row_bytes)).collect();
    stack.weight = r.named(dtype, rows, cols, matrices);
    for (vector, least) in [(&mut stack.bias, -1.0), (&mut stack.scales, 0.5)] {
        if let Some(vector) = vector {
            *vector = r.vector(experts * rows, least, 1.0);
        }
    }
}
