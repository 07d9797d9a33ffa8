//! The kernels' parameters. Each struct has a twin of the same name in kernels/, where its fields are explained.
//! An address of 0 stands for something absent.

use bytemuck::{Pod, Zeroable};

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),+ })+) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),+ }
    )+};
}

structs! {
    View { data: u64, stride: u32, width: u32 }
    Rms { weight: u64, eps: f32, unused: u32 }
    Glu { linear: f32, cubic: f32, gate_limit: f32, up_limit: f32, shift: f32 }
    States { first: u64, page_floats: u64 }
    Cells { first: u64, page_bytes: u64, head_bytes: u32, kind: u32 }
    Matrix {
        slabs: u64, headers: u64, grid: u64, bias: u64, scales: u64, values: [i8; 16],
        groups: u32, steps: u32, outputs: u32, paired: u32
    }
    Output { out: View, residual: View, glu: Glu, scale: f32 }
    Division {
        each: u32, longer: u32, chunks: u32, inverse_chunks: u32, share: u32, first_block: u32, rows: u32, all_rows: u32
    }
    Job { matrix: Matrix, output: Output, division: Division }
    Mix { out: View, residual: View, shared: View, gate: View, arrivals: u64, scale: f32, unused: u32 }
    Router {
        logits: View, out: View, given: View, expert_scale: u64, bias: u64, kind: u32, groups: u32, kept: u32,
        normalised: u32
    }
    Projection { slabs: u64, bias: u64, scales: u64, x: View, out: View, norm: Rms }
    RouterJob { logits: Projection, gate: Projection, router: Router, arrivals: u64, groups: u32, rows: u32 }
    Convolution { x: View, weight: u64, bias: u64, states: States, taps: u32, activation: u32 }
    HeadNorm { rms: Rms, gate: View, out: View }
    Ahead { first: u64, bytes: u64 }
    Bundle { expert: u32, first: u32, count: u32 }
    Batch { x: u64, factors: u64, bundles: u64, order: u64, tokens: u32, share: u32 }
    Heads { from: View, norm: Rms, count: u32, stride: u32 }
    Rope { frequencies: u64, pairs: u32, adjacent: u32, magnitude: f32, slope: f32, period: u32, unused: u32 }
    Rotation { q: Heads, k: Heads, v: Heads, rope: Rope, positions: u64, places: u64, axes: u64, keys: Cells, values: Cells }
    Attention {
        q: View, gate: View, out: View, sinks: u64, tiles: u64, words: u64, partials: u64,
        group: u32, window: u32, dim: u32, heads: u32, ratio: u32, gate_stride: u32, tile_rows: u32, splits: u32,
        scale: f32, cap: f32
    }
    Scan {
        x: View, b: View, c: View, dt: View, extra: View, out: View, dt_bias: u64, a: u64, skip: u64, tiles: u64,
        states: States, kind: u32, heads: u32, head_dim: u32, state_dim: u32, groups: u32, tiled_groups: u32,
        eps: f32, floor: f32
    }
    StepRows { words: u64, first_tiles: u64 }
    Entries { cells: Cells, group: u32, block: u32 }
    Listing { step: StepRows, chosen: View, entries: Entries }
}

impl View {
    /// The whole of a matrix with no gaps between its rows.
    pub fn dense(data: u64, width: usize) -> Self {
        Self { data, stride: width as u32, width: width as u32 }
    }

    /// From column `offset` on.
    pub fn skip(self, offset: usize) -> Self {
        if self.data == 0 {
            return self;
        }
        Self { data: self.data + 4 * offset as u64, width: self.width - offset as u32, ..self }
    }
}

impl From<crate::program::Glu> for Glu {
    fn from(glu: crate::program::Glu) -> Self {
        let silu = Self { linear: 1.0, cubic: 0.0, gate_limit: f32::INFINITY, up_limit: f32::INFINITY, shift: 0.0 };
        // 1 + tanh(x) is 2 sigmoid(2x).
        let gelu = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
        match glu {
            crate::program::Glu::Silu => silu,
            crate::program::Glu::Gelu => Self { linear: gelu, cubic: 0.044715 * gelu, ..silu },
            crate::program::Glu::Clamped { alpha, limit } => {
                Self { linear: alpha, gate_limit: limit, up_limit: limit, shift: 1.0, ..silu }
            }
            crate::program::Glu::Limited { gate_limit, up_limit } => Self { gate_limit, up_limit, ..silu },
        }
    }
}

/// Appends a kernel's argument where C would put it.
pub fn push<T: Pod>(bytes: &mut Vec<u8>, argument: T) {
    bytes.resize(bytes.len().next_multiple_of(align_of::<T>()), 0);
    bytes.extend(bytemuck::bytes_of(&argument));
}

macro_rules! arguments {
    ($($argument:expr),+) => {{
        let mut bytes = Vec::with_capacity(256);
        $($crate::backend::cuda::params::push(&mut bytes, $argument);)+
        bytes
    }};
}
pub(super) use arguments;
