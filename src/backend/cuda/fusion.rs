//! Which ops are left to the launch of a later one.
//!
//! | Op | Is done by | In steps of |
//! |---|---|---|
//! | A rotation | Its attention | Up to 8 rows, or one row for each sequence |
//! | A plain norm that only products read | Each of them | Any size |
//! | A router's F32 product; a shared expert and its gate | The route | Up to 8 rows |
//! | The gated sum with a shared expert | The other experts | Any size |
//! | A convolution | Its scan | Up to 8 rows for each sequence |
//! | A scan, with that convolution | The gated norm of its heads | The same |

use super::driver::MAX_SHARED;
use super::repack::{GROUP_ROWS, SLAB_COLUMNS};
use crate::backend::step_layout::{FEW_ROWS, StepShape};
use crate::program::*;
use crate::quant::DType;

/// The head sizes for which there is an `attend_decode`.
const DECODE_HEADS: [usize; 4] = [64, 128, 256, 512];
/// The lines of a head that a block of `conv_scan` takes, and the most that it can normalise.
pub const SCAN_LINES: usize = 16;
const MOST_NORMED_LINES: usize = 256;
/// The most taps that `conv_scan` and the smaller module of `conv` take.
pub const SHORT_TAPS: usize = 8;
/// Shared memory in which a router's block leaves one row's sums of a slab.
pub const ROUTER_SUMS_BYTES: usize = 4 * (GROUP_ROWS + 1);
/// Stands for whoever reads a program's outputs.
const OUTSIDE: usize = usize::MAX;

pub struct Fusions {
    /// For each op, the later one that may do its work. For a norm, the last of them.
    hosts: Vec<Option<usize>>,
    /// For each buffer, the op that fills it.
    writers: Vec<usize>,
}

/// A program, with who reads and writes what.
struct Dataflow<'a> {
    program: &'a Program,
    /// For each op, those that read its output, once for each of their views of it.
    readers: Vec<Vec<usize>>,
    writers: Vec<usize>,
    hosts: Vec<Option<usize>>,
}

impl Fusions {
    pub fn of(program: &Program) -> Self {
        let mut flow = Dataflow::new(program);
        for (index, op) in program.ops.iter().enumerate() {
            match &op.kind {
                OpKind::Attend(op) => flow.fuse_rotation(index, op),
                OpKind::Norm(op) => flow.fuse_norm(index, op),
                OpKind::Scan(op) => flow.fuse_conv(index, op),
                OpKind::Route(op) => flow.fuse_projection(index, op.logits, MAX_EXPERTS, index),
                OpKind::Experts(op) => flow.fuse_shared_expert(index, op),
                _ => {}
            }
        }
        Self { hosts: flow.hosts, writers: flow.writers }
    }

    /// For each op, the last one that may read its inputs.
    pub fn latest(&self) -> impl Fn(usize) -> usize + use<> {
        let mut latest: Vec<usize> = (0..self.hosts.len()).collect();
        for (index, host) in self.hosts.iter().enumerate().rev() {
            // A norm's earlier readers may be put off further than its last.
            latest[index] = host.map_or(index, |host| latest[index..=host].iter().copied().fold(host, usize::max));
        }
        move |index| latest[index]
    }

    /// Whether a step of this shape leaves an op to a later one.
    pub fn is_put_off(&self, program: &Program, index: usize, shape: &StepShape) -> bool {
        let Some(host) = self.hosts[index] else { return false };
        let op = &program.ops[index];
        match op.kind {
            OpKind::RopeStore(_) => (shape.has_few_rows() || shape.only_decodes()) && host < shape.ops,
            OpKind::Matmul(_) => shape.count(program.rows(op)) <= FEW_ROWS,
            OpKind::Conv(_) => shape.wide.count == 0,
            OpKind::Scan(_) => shape.wide.count == 0 && host < shape.ops,
            _ => true,
        }
    }

    pub fn writer(&self, view: View) -> usize {
        self.writers[view.buffer.0]
    }

    /// The ops that may be left to this one, in order.
    pub fn guests(&self, host: usize) -> impl Iterator<Item = usize> {
        (0..host).filter(move |&index| self.hosts[index] == Some(host))
    }
}

impl<'a> Dataflow<'a> {
    fn new(program: &'a Program) -> Self {
        let mut writers = vec![0; program.buffers.len()];
        let mut readers = vec![Vec::new(); program.ops.len()];
        for (index, op) in program.ops.iter().enumerate() {
            writers[op.out.0] = index;
            for view in op.kind.inputs() {
                readers[writers[view.buffer.0]].push(index);
            }
        }
        for buffer in program.hidden.iter().map(|output| output.buffer).chain([program.output]) {
            readers[writers[buffer.0]].push(OUTSIDE);
        }
        Self { program, readers, writers, hosts: vec![None; program.ops.len()] }
    }

    fn is_whole(&self, view: View) -> bool {
        view.width == self.program.buffer(view.buffer).width
    }

    /// The op that makes a view, if the view starts its output and nobody else reads that.
    fn source(&self, reader: usize, view: View) -> Option<(usize, &'a OpKind)> {
        let index = self.writers[view.buffer.0];
        (view.offset == 0 && self.readers[index] == [reader]).then(|| (index, &self.program.ops[index].kind))
    }

    fn fuse_rotation(&mut self, index: usize, op: &Attend) {
        let layer = self.program.cache.layers[op.layer];
        if let Some((rotation, OpKind::RopeStore(rope))) = self.source(index, op.q)
            && (rope.layer, rope.heads) == (op.layer, op.heads)
            // No other attention may come between the store and this one.
            && !self.program.ops[rotation..index].iter().any(|op| matches!(op.kind, OpKind::Attend(_)))
            && op.sparse.is_none()
            && !layer.latent
            && DECODE_HEADS.contains(&layer.head_dim)
        {
            self.hosts[rotation] = Some(index);
        }
    }

    fn fuse_norm(&mut self, index: usize, op: &Norm) {
        if op.centred || op.bias.is_some() || op.residual.is_some() || op.scale != 1.0 {
            return;
        }
        let out = self.program.ops[index].out;
        let is_product = |&reader: &usize| match self.program.ops.get(reader).map(|op| &op.kind) {
            Some(
                OpKind::Matmul(Matmul { x, norm: None, residual, .. }) | OpKind::Experts(Experts { x, residual, .. }),
            ) => x.buffer == out && self.is_whole(*x) && residual.is_none_or(|residual| residual.buffer != out),
            _ => false,
        };
        if op.gate.is_none() && op.group == op.x.width && self.readers[index].iter().all(is_product) {
            self.hosts[index] = self.readers[index].last().copied();
        }
        if let Some((scanned, OpKind::Scan(scan))) = self.source(index, op.x)
            && self.hosts[self.writers[scan.x.buffer.0]] == Some(scanned)
            && matches!(op.gate, Some((Gating::After, _)))
            && self.is_whole(op.x)
            && op.group == scan.head_dim
            && op.group <= MOST_NORMED_LINES
        {
            self.hosts[scanned] = Some(index);
        }
    }

    fn fuse_conv(&mut self, index: usize, op: &Scan) {
        let conv = self.writers[op.x.buffer.0];
        let mut views = [op.x, op.b, op.c];
        views.sort_by_key(|view| view.offset);
        let follows =
            |end: usize, view: &View| (view.buffer == op.x.buffer && view.offset == end).then_some(end + view.width);
        if matches!(self.program.ops[conv].kind, OpKind::Conv(Conv { taps: ..=SHORT_TAPS, .. }))
            && !matches!(op.kind, ScanKind::ChannelDeltaNet { .. })
            && self.readers[conv] == [index; 3]
            && views.iter().try_fold(0, follows) == Some(self.program.buffer(op.x.buffer).width)
            && op.head_dim.is_multiple_of(SCAN_LINES)
        {
            self.hosts[conv] = Some(index);
        }
    }

    /// Leaves the product that makes a view to a route, if it is a plain F32 one of at most so many rows.
    fn fuse_projection(&mut self, reader: usize, view: View, most_rows: usize, route: usize) {
        if let Some((index, OpKind::Matmul(op))) = self.source(reader, view)
            && let [Linear { weight, .. }] = &op.parts[..]
            && weight.dtype == DType::F32
            && weight.rows <= most_rows
            && FEW_ROWS * weight.cols.div_ceil(SLAB_COLUMNS) * ROUTER_SUMS_BYTES <= MAX_SHARED
            && self.is_whole(view)
            && op.residual.is_none()
            && op.scale == 1.0
            && index < route
        {
            self.hosts[index] = Some(route);
        }
    }

    fn fuse_shared_expert(&mut self, index: usize, op: &Experts) {
        let Some(mut result) = op.residual else { return };
        let route = self.writers[op.route.buffer.0];
        let has_router = self.hosts[..route].contains(&Some(route));
        let mut reader = index;
        if let Some((sum, &OpKind::Elementwise(Elementwise::GatedAdd { x, gate, .. }))) = self.source(index, result) {
            self.hosts[sum] = Some(index);
            if has_router {
                self.fuse_projection(sum, gate, 1, route);
            }
            result = x;
            reader = sum;
        }
        if let Some((down, OpKind::Matmul(lowering))) = self.source(reader, result)
            && let Some((up, OpKind::Matmul(raising))) = self.source(down, lowering.x)
            && raising.glu.is_some()
            && has_router
            && down < route
            && self.hosts[down].is_none()
        {
            self.hosts[up] = Some(route);
            self.hosts[down] = Some(route);
        }
    }
}
