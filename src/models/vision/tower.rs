//! What the towers share.

use super::geometry::{Geometry, Patch};
use crate::error::{Result, ensure};
use crate::models::blocks::net::{FEATURES, HIDDEN, Join, Net};
use crate::program::*;
use crate::quant::DType;

/// The axes of a patch's position: its place in reading order, its row and its column.
pub const PLACE_AXIS: usize = 0;
pub const ROW_AXIS: usize = 1;
pub const COLUMN_AXIS: usize = 2;

/// Each of its programs takes rows as [`FEATURES`] and gives them as [`HIDDEN`].
pub struct Projector {
    pub geometry: Geometry,
    /// From the patches, each token's together, to their states.
    pub tower: Vec<TowerStage>,
    /// From merged states to embeddings.
    pub projection: Program,
    /// The control tokens around an image.
    pub delimiters: [&'static str; 2],
    pub(super) merging: Merging,
    /// Its row for each patch follows that patch's pixels.
    pub(super) positions: Option<PositionTable>,
}

/// A run of layers.
pub struct TowerStage {
    pub program: Program,
    /// Whether each window is a span, and not the whole image.
    pub is_windowed: bool,
}

/// How a token's patches become one row.
pub enum Merging {
    /// `(mean - shift) * gain`, for each column.
    Mean { shift: Vec<f32>, gain: Vec<f32> },
    /// A state is several of this width. For each of them in turn, the patches' side by side.
    SideBySide(usize),
}

/// Embeddings for a square of positions, which is stretched over an image from corner to corner.
pub struct PositionTable {
    pub side: usize,
    pub values: Vec<f32>,
}

impl PositionTable {
    /// `size` is the image's patches across and down.
    fn append(&self, patch: Patch, size: [usize; 2], out: &mut Vec<f32>) {
        let width = self.values.len() / (self.side * self.side);
        let neighbours = |at: usize, count: usize| {
            let exact = (at * (self.side - 1)) as f32 / (count - 1).max(1) as f32;
            [(exact as usize, 1.0 - exact.fract()), ((exact as usize + 1).min(self.side - 1), exact.fract())]
        };
        let start = out.len();
        out.resize(start + width, 0.0);
        for (row, row_share) in neighbours(patch.row, size[1]) {
            for (column, column_share) in neighbours(patch.column, size[0]) {
                for (sum, value) in out[start..].iter_mut().zip(&self.values[(row * self.side + column) * width..]) {
                    *sum += row_share * column_share * value;
                }
            }
        }
    }
}

impl Projector {
    /// The tower's input, and its rows' positions, for these tokens of an image's RGB pixels.
    pub fn patches(&self, pixels: &[u8], grid: [usize; 2], tokens: &[usize]) -> (Vec<f32>, Vec<Position>) {
        let size = grid.map(|tokens| tokens * self.geometry.merge);
        let mut features = Vec::new();
        let mut positions = Vec::new();
        for patch in tokens.iter().flat_map(|&token| self.geometry.patches(token, grid[0])) {
            self.geometry.cut(pixels, grid[0], patch, &mut features);
            if let Some(table) = &self.positions {
                table.append(patch, size, &mut features);
            }
            positions.push([patch.row * size[0] + patch.column, patch.row, patch.column].map(|at| at as u32));
        }
        (features, positions)
    }

    /// Appends the projection's input for one token, from its patches' states.
    pub fn merge(&self, states: &[f32], out: &mut Vec<f32>) {
        let count = self.geometry.merge.pow(2);
        let patches = states.chunks(states.len() / count);
        match &self.merging {
            Merging::Mean { shift, gain } => {
                let mean = |column: usize| patches.clone().map(|patch| patch[column] / count as f32).sum::<f32>();
                out.extend((0..gain.len()).map(|column| (mean(column) - shift[column]) * gain[column]));
            }
            &Merging::SideBySide(width) => {
                for first in (0..states.len() / count).step_by(width) {
                    out.extend(patches.clone().flat_map(|patch| &patch[first..first + width]));
                }
            }
        }
    }
}

/// Ends the program under construction with these rows.
pub fn finish(net: &mut Net, x: View) -> Program {
    net.ops.expose(HIDDEN, x);
    Program { gives_way: true, ..std::mem::take(&mut net.ops).finish() }
}

/// Starts a program with the product of the patches' pixels. With `takes_positions`, the rest of the input is added.
pub fn embed_patches(net: &mut Net, geometry: &Geometry, takes_positions: bool) -> Result<View> {
    const KERNEL: &str = "v.patch_embd.weight";
    let area = geometry.patch * geometry.patch;
    let length = 3 * area * net.width;
    // Qwen's has a kernel for each of two frames, which are both the image. Ollama keeps the two in one tensor.
    let values: Vec<f32> = if net.length_of("v.patch_embd") == 2 * length {
        let both = net.vector(KERNEL, 2 * length)?;
        both.chunks(2 * area).flat_map(|frames| (0..area).map(|at| frames[at] + frames[area + at])).collect()
    } else {
        let first = net.vector(KERNEL, length)?;
        let second = net.opt_vector(&format!("{KERNEL}.1"), length)?;
        (0..length).map(|at| first[at] + second.as_ref().map_or(0.0, |second| second[at])).collect()
    };
    let mut kernel = net.derived("v.patch_embd", DType::F32, [3 * area, 1], &values)?;
    kernel.bias = net.opt_vector("v.patch_embd.bias", net.width)?;
    let input = net.ops.input(FEATURES, 3 * area + if takes_positions { net.width } else { 0 });
    let x = input.columns(0, 3 * area);
    let residual = takes_positions.then(|| input.columns(3 * area, net.width));
    Ok(net.matmul(Matmul { x, norm: None, parts: vec![kernel], glu: None, scale: 1.0, residual }))
}

/// Adds a table's row for each patch's position on one axis.
pub fn add_positions(net: &mut Net, left: View, table: Weight, axis: usize) -> View {
    let right = net.ops.push(OpKind::Embed(Embed { index: Lookup::Position(axis), ..Embed::new(table, 1.0) }));
    net.ops.elementwise(Elementwise::Add { left, right })
}

pub struct TowerAttention {
    heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    pub rope: Rope,
    /// For each element of a query or key as it is rotated, the file's. Absent if they are the same.
    pub order: Option<Vec<usize>>,
    /// Those of Q, K and V, with weights in the file's order.
    pub norms: [Option<Rms>; 3],
}

impl TowerAttention {
    /// Without positions or norms.
    pub fn new(net: &Net) -> Result<Self> {
        let heads = net.size("attention.head_count")?;
        let head_dim = net.width / heads;
        let fits = heads * head_dim == net.width && head_dim.is_multiple_of(4) && head_dim <= KvLayer::MAX_HEAD_DIM;
        ensure!(fits, "{heads} heads do not suit a width of {}", net.width);
        let scale = (head_dim as f32).sqrt().recip();
        let rope = crate::models::blocks::rope::none();
        Ok(Self { heads, head_dim, scale, rope, order: None, norms: Default::default() })
    }

    /// The first half of the pairs turns with one axis, and the second with the other.
    pub fn rotated(self, base: f32, axes: [usize; 2]) -> Self {
        let each = self.head_dim / 4;
        let frequencies = (0..2 * each).map(|pair| base.powf(-((pair % each) as f32) / each as f32)).collect();
        let axes = Some((0..2 * each).map(|pair| axes[pair / each] as f32).collect());
        Self { rope: Rope { frequencies, axes, magnitude: 1.0, pairing: Pairing::Halves }, ..self }
    }

    /// The whole block, on `norm(x)`.
    pub fn apply(self, net: &mut Net, x: View, norm: Option<Rms>, join: Join) -> Result<View> {
        let width = net.width;
        let parts = if net.has("attn_qkv") {
            vec![net.linear("attn_qkv", width, Some(3 * width))?]
        } else {
            ["attn_q", "attn_k", "attn_v"]
                .iter()
                .map(|name| net.linear(name, width, Some(width)))
                .collect::<Result<_>>()?
        };
        let qkv = net.project(x, norm, parts).split([width; 3]);
        let mixed = self.mix(net, qkv);
        net.join("attn_out", mixed, join)
    }

    /// Heads, commonly of 72, are padded with zeros to a size that the kernels take.
    pub fn mix(self, net: &mut Net, [q, k, v]: [View; 3]) -> View {
        let Self { heads, head_dim, scale, .. } = self;
        let padded = head_dim.next_multiple_of(16);
        let plain: Vec<usize> = (0..head_dim).collect();
        let order = self.order.as_deref().unwrap_or(&plain);
        // Takes these elements of each head, and pads them to `size`.
        let pick = |net: &mut Net, x: View, order: &[usize], size: usize| {
            let stride = x.width / heads;
            if stride == size && order == plain {
                return x;
            }
            let column = |at: usize| order.get(at % size).map_or(-1.0, |own| (at / size * stride + own) as f32);
            net.ops.elementwise(Elementwise::Pick {
                left: x,
                right: x,
                columns: (0..heads * size).map(column).collect(),
            })
        };
        // The zeros lower the mean of the squares.
        let share = head_dim as f32 / padded as f32;
        let pad_norm = |norm: Option<Rms>, order: &[usize]| {
            let norm = norm?;
            let weight =
                (0..padded).map(|at| order.get(at).map_or(0.0, |&own| norm.weight[own] * share.sqrt())).collect();
            Some(Rms { weight, eps: norm.eps * share })
        };
        let [q_norm, k_norm, v_norm] = self.norms;
        let q = pick(net, q, order, padded);
        let keys = Store {
            k: pick(net, k, order, padded),
            v: pick(net, v, &plain, padded),
            k_norm: pad_norm(k_norm, order),
            v_norm: pad_norm(v_norm, &plain),
        };
        let q_norm = pad_norm(q_norm, order);
        let op = SelfAttend { q, keys, q_norm, rope: self.rope, head_dim: padded, scale, reach: None };
        let mixed = net.ops.push(OpKind::SelfAttend(op));
        pick(net, mixed, &plain, head_dim)
    }
}

/// A layer of the original vision transformer, with LayerNorm before each block and GELU.
pub fn plain_layer(net: &mut Net, x: View, attention: TowerAttention) -> Result<View> {
    let normalised = net.layer_norm("ln1", x)?;
    let x = attention.apply(net, normalised, None, Join::to(x))?;
    // Early files have the two names the wrong way round.
    let [up, down] =
        if net.linear("ffn_up", net.width, None).is_ok() { ["ffn_up", "ffn_down"] } else { ["ffn_down", "ffn_up"] };
    let normalised = net.layer_norm("ln2", x)?;
    let raised = net.project(normalised, None, vec![net.linear(up, net.width, None)?]);
    let hidden = net.activate(raised, Activation::Gelu);
    net.join(down, hidden, Join::to(x))
}
