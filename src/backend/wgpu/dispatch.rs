//! Turns ops into dispatches at load time. A step then only picks each one's grid.

use std::fmt::Write;
use std::sync::Arc;

use super::gpu::{Gpu, Indices, WeightRun};
use super::pools::Pools;
use super::slots::SlotBuffers;
use crate::backend::Limits;
use crate::backend::shared_weights::Uploaded;
use crate::program::{BufferId, Glu, Pairing, Plan, Program, Rope, Rows, Step, View};

/// The text of a file in shaders/.
macro_rules! shader {
    ($gpu:expr, $($name:expr),+) => {
        $gpu.shader(concat!($($name),+, ".wgsl"), include_str!(concat!("../../../shaders/", $($name),+, ".wgsl")))
    };
}
pub(super) use shader;

/// The threads of most workgroups.
pub const LANES: usize = 64;
pub const NONE: u32 = u32::MAX;

/// A view as shaders take it: its first float in the arena, and its row stride.
pub type ArenaView = [usize; 2];

/// One kernel's parameters. The shader's `struct Params` is written from the same calls, so the two cannot disagree.
#[derive(Clone, Default)]
pub struct Params {
    fields: String,
    constants: String,
    words: Vec<u32>,
    vectors: Vec<f32>,
    /// Where each of the vectors starts.
    starts: Vec<(String, usize)>,
    pub weights: [Option<wgpu::Buffer>; 2],
    pool: Option<wgpu::Buffer>,
}

impl Params {
    fn field(mut self, name: &str, kind: &str, words: &[u32]) -> Self {
        self.words.resize(self.words.len().next_multiple_of(words.len()), 0);
        self.words.extend(words);
        let _ = write!(self.fields, "{name}: {kind}, ");
        self
    }

    pub fn int(self, name: &str, value: usize) -> Self {
        self.field(name, "u32", &[u32::try_from(value).unwrap_or(NONE)])
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.field(name, "f32", &[value.to_bits()])
    }

    pub fn view(self, name: &str, place: impl Into<Option<ArenaView>>) -> Self {
        self.field(name, "vec2<u32>", &place.into().map_or([NONE, 0], |place| place.map(|value| value as u32)))
    }

    /// Zeros follow it up to a whole chunk of 32.
    pub fn vector(mut self, name: &str, values: Option<&[f32]>) -> Self {
        let start = values.map_or(usize::MAX, |_| self.vectors.len());
        self.starts.extend(values.map(|_| (name.to_owned(), start)));
        self.vectors.extend(values.unwrap_or_default());
        self.vectors.resize(self.vectors.len().next_multiple_of(32), 0.0);
        self.int(name, start)
    }

    pub fn glu(self, glu: Option<Glu>) -> Self {
        let (kind, alpha, limit) = match glu {
            Some(Glu::Silu) | None => (0, 0.0, 0.0),
            Some(Glu::Gelu) => (1, 0.0, 0.0),
            Some(Glu::Clamped { alpha, limit }) => (2, alpha, limit),
            Some(Glu::Limited { gate_limit, up_limit }) => (3, gate_limit, up_limit),
        };
        self.int("glu", kind).float("alpha", alpha).float("limit", limit)
    }

    /// What shaders/rotation.wgsl needs.
    pub fn rope(self, rope: &Rope) -> Self {
        self.vector("frequencies", Some(&rope.frequencies))
            .int("pairs", rope.frequencies.len())
            .int("adjacent", usize::from(rope.pairing == Pairing::Adjacent))
            .float("magnitude", rope.magnitude)
    }

    /// Where the step's header has the number of such rows.
    pub fn row_count(self, rows: Rows) -> Self {
        self.int("row_count", usize::from(rows == Rows::Outputs))
    }

    /// Each different value of a size or flag is another pipeline.
    pub fn size(mut self, name: &str, value: usize) -> Self {
        let _ = writeln!(self.constants, "const {name} = {value}u;");
        self
    }

    pub fn flag(mut self, name: &str, value: bool) -> Self {
        let _ = writeln!(self.constants, "const {name} = {value};");
        self
    }

    pub fn pool(self, pool: &wgpu::Buffer) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }
}

/// Parameters on the device, which several kernels may share.
pub struct Bound {
    header: String,
    bindings: wgpu::BindGroup,
    is_audited: bool,
}

impl Bound {
    /// Says that its kernels keep every index within bounds themselves, so that they may be compiled without checks.
    pub fn audited(self) -> Self {
        Self { is_audited: true, ..self }
    }
}

/// The workgroups for a step; with a zero, the dispatch is left out.
type Grid = Box<dyn Fn(&Step) -> [usize; 3] + Send>;

pub struct Dispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub grid: Grid,
    /// Whether it sees the step as [`Step::of_outputs`].
    pub is_on_outputs: bool,
}

impl Dispatch {
    pub fn grid(&self, step: &Step, of_outputs: &Step) -> [usize; 3] {
        (self.grid)(if self.is_on_outputs { of_outputs } else { step })
    }

    pub fn record(&self, pass: &mut wgpu::ComputePass, [x, y, z]: [usize; 3]) {
        if x * y * z > 0 {
            pass.set_pipeline(&self.pipeline);
            pass.set_bind_group(0, &self.bindings, &[]);
            pass.dispatch_workgroups(x as u32, y as u32, z as u32);
        }
    }
}

pub struct Compiler<'a> {
    pub gpu: &'a Gpu,
    pub program: &'a Program,
    pub limits: &'a Limits,
    pub plan: &'a Plan,
    pub pools: &'a Pools,
    pub slots: &'a SlotBuffers,
    pub step: &'a wgpu::Buffer,
    pub arena: &'a wgpu::Buffer,
    /// They stand in for a weight and a pool where a kernel has none.
    pub unused: [wgpu::Buffer; 2],
    pub uploads: Vec<Arc<Uploaded<Vec<WeightRun>>>>,
    pub dispatches: Vec<Dispatch>,
    /// Where products have their activations rounded.
    pub rounded: Option<wgpu::Buffer>,
}

impl Compiler<'_> {
    pub fn place(&self, view: View) -> ArenaView {
        [self.plan.offset(view.buffer) + view.offset, self.program.buffer(view.buffer).width]
    }

    pub fn places(&self, view: Option<View>) -> Option<ArenaView> {
        view.map(|view| self.place(view))
    }

    /// Parameters that start with the op's output.
    pub fn params(&self, out: BufferId) -> Params {
        Params::default().view("out", self.place(View { buffer: out, offset: 0, width: 0 }))
    }

    /// Where an op's own temporary floats start in the arena.
    pub fn scratch(&self) -> usize {
        self.plan.floats
    }

    pub fn bind(&self, params: Params) -> Bound {
        let Params { fields, constants, words, vectors, starts, weights, pool } = params;
        let [no_weight, no_pool] = self.unused.clone();
        let weights = weights.map(|buffer| buffer.unwrap_or(no_weight.clone()));
        let vectors =
            if vectors.is_empty() { no_weight } else { self.slots.vectors(self.gpu, &weights, starts, &vectors) };
        let [a, b] = weights;
        let buffers =
            [self.gpu.upload(&words), self.step.clone(), self.arena.clone(), vectors, a, b, pool.unwrap_or(no_pool)];
        Bound {
            header: format!("struct Params {{ {fields} }}\n{constants}"),
            bindings: self.gpu.bind_group(&buffers),
            is_audited: false,
        }
    }

    /// Adds a dispatch of `entry` in these pieces of source.
    pub fn add(
        &mut self,
        bound: &Bound,
        entry: &'static str,
        pieces: &[&str],
        grid: impl Fn(&Step) -> [usize; 3] + Send + 'static,
    ) {
        let variants = self.gpu.variants;
        let reduce =
            if variants.subgroups { shader!(self.gpu, "reduce_subgroups") } else { shader!(self.gpu, "reduce_shared") };
        let shared = [
            if variants.f16 || variants.cooperative { "enable f16;" } else { "" },
            if variants.cooperative { "enable wgpu_cooperative_matrix;" } else { "" },
            if variants.unroll { "const UNROLL = true;" } else { "const UNROLL = false;" },
            &bound.header,
            shader!(self.gpu, "common"),
            reduce,
            shader!(self.gpu, "reduce"),
        ];
        let source = [&shared, pieces].concat().join("\n");
        let is_trusted = variants.unchecked && bound.is_audited && self.gpu.changed.label().is_empty();
        let pipeline = self.gpu.pipeline(entry, source, if is_trusted { Indices::Trusted } else { Indices::Checked });
        self.dispatches.push(Dispatch {
            pipeline,
            bindings: bound.bindings.clone(),
            grid: Box::new(grid),
            is_on_outputs: false,
        });
    }

    /// Adds a kernel with a thread for each value of `out`.
    pub fn add_by_value(&mut self, params: Params, source: &str, out: BufferId) {
        let crate::program::Buffer { rows, width } = *self.program.buffer(out);
        self.add(&self.bind(params), "main", &[source], move |step| [width.div_ceil(LANES), step.count(rows), 1]);
    }
}
