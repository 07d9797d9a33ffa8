//! The ops. Each comment gives the formula for one row; `backend::reference` is the exact specification.

use super::{BufferId, Compress, Ngrams, SelectBlocks, Span, Sparse, StoreBlocks, Streams, Vector, View, Weight};

#[derive(Debug, Clone)]
pub struct Op {
    pub kind: OpKind,
    /// The buffer that the op fills.
    pub out: BufferId,
    /// The model's layer that it belongs to. The embedding counts with the first, and the head as one after the last.
    pub layer: usize,
}

#[derive(Debug, Clone)]
pub enum OpKind {
    Embed(Embed),
    Input(Input),
    Norm(Norm),
    Matmul(Matmul),
    HeadMatmul(HeadMatmul),
    RopeStore(RopeStore),
    Attend(Attend),
    SelfAttend(SelfAttend),
    Conv(Conv),
    Scan(Scan),
    Route(Route),
    Experts(Experts),
    /// `out[i] = x[step.outputs[i]]`: from all rows to the output rows.
    GatherRows(View),
    Elementwise(Elementwise),
    Streams(Streams),
    Ngrams(Ngrams),
    Compress(Compress),
    StoreBlocks(StoreBlocks),
    SelectBlocks(SelectBlocks),
}

/// Rows that a step brings under this name. Those that it leaves out may hold anything.
#[derive(Debug, Clone, Copy)]
pub struct Input {
    /// Unique in a program.
    pub name: &'static str,
    pub width: usize,
}

/// `out = scale * table[index]`.
#[derive(Debug, Clone)]
pub struct Embed {
    pub table: Weight,
    pub scale: f32,
    pub index: Lookup,
    /// The row of a media token is this view's, unscaled. Without it, it is the table's first.
    pub media: Option<View>,
    /// The table is too large to be worth a GPU's memory, so placement leaves it in its file on the host.
    pub stays_on_host: bool,
}

/// What picks a row of a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Token,
    /// The row's position on this axis.
    Position(usize),
    /// Each two columns name a row, as [`super::table_row`] says. Those rows stand side by side in the output.
    Listed(View),
}

impl Embed {
    pub fn new(table: Weight, scale: f32) -> Self {
        Self { table, scale, index: Lookup::Token, media: None, stays_on_host: false }
    }

    /// How many of the table's rows a row of the output has.
    pub fn lookups(&self) -> usize {
        if let Lookup::Listed(list) = self.index { list.width / 2 } else { 1 }
    }
}

/// `x / sqrt(mean(x²) + eps) * weight`, over as many columns as `weight` has.
#[derive(Debug, Clone)]
pub struct Rms {
    pub weight: Vector,
    pub eps: f32,
}

/// `out = scale * (residual + rms(x) + bias)`, where each run of `group` columns has its own means.
#[derive(Debug, Clone)]
pub struct Norm {
    pub x: View,
    /// Its weight is as wide as `x`.
    pub rms: Rms,
    pub group: usize,
    /// Whether the mean of `x` is first taken off, which makes it LayerNorm.
    pub centred: bool,
    pub bias: Option<Vector>,
    pub gate: Option<(Gating, View)>,
    pub residual: Option<View>,
    pub scale: f32,
}

impl Norm {
    /// The RMS norm of whole rows.
    pub fn new(x: View, rms: Rms) -> Self {
        Self { x, rms, group: x.width, centred: false, bias: None, gate: None, residual: None, scale: 1.0 }
    }
}

/// Where a [`Norm`] multiplies by `silu(gate)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gating {
    /// `rms(x * silu(gate))`
    Before,
    /// `(rms(x) + bias) * silu(gate)`
    After,
}

/// `scales * (weight · x) + bias`. Both have a value for each row, or in a stack of experts are `[expert][row]`.
#[derive(Debug, Clone)]
pub struct Linear {
    pub weight: Weight,
    pub scales: Option<Vector>,
    pub bias: Option<Vector>,
}

impl Linear {
    pub fn new(weight: Weight) -> Self {
        Self { weight, scales: None, bias: None }
    }
}

/// A function of one value. The GPU kernels know each by its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Identity = 0,
    Silu = 1,
    /// With the tanh approximation.
    Gelu = 2,
    /// `x * (1 + erf(x / √2)) / 2`
    GeluErf = 3,
    /// `max(x, 0)²`
    ReluSquared = 4,
    Tanh = 5,
    Sigmoid = 6,
    /// `ln(1 + exp(x))`
    Softplus = 7,
}

/// How a gate and an up projection combine.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Glu {
    /// `silu(gate) * up`
    Silu,
    /// `gelu(gate) * up`, with the tanh approximation.
    Gelu,
    /// `g * sigmoid(alpha * g) * (u + 1)`, with `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`.
    Clamped { alpha: f32, limit: f32 },
    /// `silu(min(gate, gate_limit)) * clamp(up, -up_limit, up_limit)`
    Limited { gate_limit: f32, up_limit: f32 },
}

/// `out = residual + scale * y`, where `y` is the parts' results on `norm(x)` side by side, or with `glu` the
/// combination of its two parts, gate then up. Each part has its own quant type.
///
/// A backend may round the activations to int8 blocks for a quantised weight, and to f16 for an F16 or BF16 one;
/// for BF16 to bf16 if its device says so.
/// F32 weights include the routers, where rounding changes which experts run: keep their activations in f32.
#[derive(Debug, Clone)]
pub struct Matmul {
    pub x: View,
    pub norm: Option<Rms>,
    /// One to four.
    pub parts: Vec<Linear>,
    pub glu: Option<Glu>,
    pub scale: f32,
    pub residual: Option<View>,
}

/// A product for each head, with its own matrix of the stack. `out` is `[heads][rows]`.
#[derive(Debug, Clone)]
pub struct HeadMatmul {
    /// A whole buffer, in equal runs for the heads.
    pub x: View,
    /// Where in its run a head's input starts.
    pub first: usize,
    pub stack: Linear,
}

impl HeadMatmul {
    pub fn heads(&self) -> usize {
        self.stack.weight.matrices.len()
    }

    pub fn stride(&self) -> usize {
        self.x.width / self.heads()
    }
}

/// Which two elements of a head make pair `i` of `n`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` and `2i + 1`
    Adjacent,
    /// `i` and `i + n`
    Halves,
}

/// Turns pair `i` by the f32 product `position * frequencies[i]` and multiplies it by `magnitude`. Elements from
/// `2 * frequencies.len()` on stay as they are, so an empty table means no rotation. Angles reach 10⁶ radians.
#[derive(Debug, Clone)]
pub struct Rope {
    pub frequencies: Vector,
    /// For each pair, the axis whose position turns it. Without them, the first.
    pub axes: Option<Vector>,
    pub magnitude: f32,
    pub pairing: Pairing,
}

impl Rope {
    pub fn axis(&self, pair: usize) -> usize {
        self.axes.as_ref().map_or(0, |axes| axes[pair] as usize)
    }
}

/// Normalises and rotates each head of Q into `out` (`[heads][head_dim]`), and writes K and V to the row's cell.
#[derive(Debug, Clone)]
pub struct RopeStore {
    /// Head `h` starts at column `h * q_stride`.
    pub q: View,
    pub q_stride: usize,
    pub heads: usize,
    pub q_norm: Option<Rms>,
    pub rope: Rope,
    pub temperature: Option<Temperature>,
    /// Index into `CacheSpec::layers`, which gives the head size and the number of KV heads.
    pub layer: usize,
    /// Absent when an earlier op has filled the layer.
    pub store: Option<Store>,
}

/// Multiplies Q by `1 + slope * ln(1 + floor(position / period))`.
#[derive(Debug, Clone, Copy)]
pub struct Temperature {
    pub slope: f32,
    pub period: u32,
}

impl Temperature {
    pub fn at(self, position: u32) -> f32 {
        1.0 + self.slope * ((position / self.period) as f32).ln_1p()
    }
}

/// K (normalised, then rotated) and V (normalised), each `[kv_heads][head_dim]`. They may be the same view.
/// A latent layer stores K alone.
#[derive(Debug, Clone)]
pub struct Store {
    pub k: View,
    pub v: View,
    pub k_norm: Option<Rms>,
    pub v_norm: Option<Rms>,
}

/// Causal attention over a layer's cells. The row in cell `c` sees cells `0..=c`, or in a window group the last
/// `window` of those; in a bidirectional span also the rest of the span. Head `h` reads KV head
/// `h / (heads / kv_heads)`. Every other cell may hold NaN.
#[derive(Debug, Clone)]
pub struct Attend {
    /// `[heads][head_dim]`, like the output.
    pub q: View,
    pub heads: usize,
    pub layer: usize,
    /// A score is `scale * q·k`.
    pub scale: f32,
    /// Replaces a score `s` by `cap * tanh(s / cap)`.
    pub soft_cap: Option<f32>,
    /// For each head, one more score in the softmax, whose value is zero.
    pub sinks: Option<Vector>,
    /// Multiplies the result by `sigmoid(gate)`. Head `h` starts at column `h * stride`.
    pub gate: Option<(View, usize)>,
    /// In a bidirectional span, a row sees at most this many cells after its own.
    pub reach: Option<usize>,
    /// With it, attention is causal in every span, and has no soft cap.
    pub sparse: Option<Sparse>,
}

impl Attend {
    pub fn new(q: View, heads: usize, layer: usize, scale: f32) -> Self {
        Self { q, heads, layer, scale, soft_cap: None, sinks: None, gate: None, reach: None, sparse: None }
    }

    /// One past the last cell that the row in `cell` attends to.
    pub fn visible_end(&self, span: &Span, cell: usize) -> usize {
        let end = span.visible_end(cell);
        self.reach.map_or(end, |reach| end.min(cell + 1 + reach))
    }
}

/// Attention among the rows of each span, both ways, that keeps nothing: an encoder's. A program with this op has no
/// cache. Heads are normalised and rotated as [`RopeStore`] does it, and keys and values may be rounded to f16.
#[derive(Debug, Clone)]
pub struct SelfAttend {
    /// `[heads][head_dim]`, like the output.
    pub q: View,
    pub keys: Store,
    pub q_norm: Option<Rms>,
    pub rope: Rope,
    /// As a [`super::KvLayer`]'s.
    pub head_dim: usize,
    pub scale: f32,
    /// A row sees at most this many rows on either side of its own.
    pub reach: Option<usize>,
}

impl SelfAttend {
    pub fn heads(&self) -> usize {
        self.q.width / self.head_dim
    }

    pub fn kv_heads(&self) -> usize {
        self.keys.k.width / self.head_dim
    }
}

/// Causal depthwise convolution: `out[t][c] = f(bias[c] + Σ_j weight[c][j] * x[t + j - (taps - 1)][c])`.
/// The state is the previous `taps - 1` rows of `x`, oldest first.
#[derive(Debug, Clone)]
pub struct Conv {
    pub x: View,
    /// From 2 to [`MAX_TAPS`].
    pub taps: usize,
    pub weight: Vector,
    pub bias: Vector,
    pub activation: Activation,
    /// Index into `CacheSpec::states`.
    pub state: usize,
}

pub const MAX_TAPS: usize = 12;

/// A recurrence over a span's rows, with `Δ = softplus(dt + dt_bias)` for each head. The output is as wide as `x`.
#[derive(Debug, Clone)]
pub struct Scan {
    pub kind: ScanKind,
    /// `[heads][head_dim]`: the input, or DeltaNet's V.
    pub x: View,
    /// `[groups][state_dim]`: what writes to the state, or DeltaNet's K.
    pub b: View,
    /// `[groups][state_dim]`: what reads from it, or DeltaNet's Q.
    pub c: View,
    /// `[heads]`, like its bias. Where each channel has its own decay, `[heads][state_dim]`.
    pub dt: View,
    pub dt_bias: Vector,
    /// Negative log-decay rates: `[heads]`, or for Mamba `[heads][state_dim]`.
    pub a: Vector,
    pub heads: usize,
    pub head_dim: usize,
    /// A multiple of 16, at most [`MAX_STATE_DIM`].
    pub state_dim: usize,
    pub groups: usize,
    /// Head `h` uses group `h % groups` if set, and `h / (heads / groups)` if not.
    pub tiled_groups: bool,
    /// Index into `CacheSpec::states`. The state `S` is `[heads][head_dim][state_dim]`.
    pub state: usize,
}

pub const MAX_STATE_DIM: usize = 256;

#[derive(Debug, Clone)]
pub enum ScanKind {
    /// Each channel is a head of size 1, in one group:
    /// `S[n] = exp(Δ a[n]) S[n] + Δ x b[n]`, `out = (S·c + skip x) * silu(gate)`.
    Mamba { skip: Vector, gate: View },
    /// `S = exp(Δ a) S + Δ x bᵀ`, `out = S c + skip x`, with one `skip` for each head.
    Mamba2 { skip: Vector },
    /// With `k = b / sqrt(Σb² + eps)`, `q = c / sqrt(Σc² + eps) / sqrt(state_dim)` and one `beta` for each head:
    /// `S = exp(Δ a) S`, `S += sigmoid(beta) (x - S k) kᵀ`, `out = S q`.
    DeltaNet { beta: View, eps: f32 },
    /// DeltaNet where each of the state's `state_dim` channels has its own `Δ`. With a `floor`, the logarithm of its
    /// decay is not `Δ a` but `floor * sigmoid(-a (dt + dt_bias))`.
    ChannelDeltaNet { beta: View, eps: f32, floor: Option<f32> },
}

impl Scan {
    pub fn group_of(&self, head: usize) -> usize {
        if self.tiled_groups { head % self.groups } else { head / (self.heads / self.groups) }
    }
}

/// Picks the `top_k` experts with the best scores, best first, a tie going to the lower index. `out` is their indices
/// as floats, then their weights times `expert_scale`.
#[derive(Debug, Clone)]
pub struct Route {
    /// At most [`MAX_EXPERTS`] wide.
    pub logits: View,
    /// At most [`MAX_TOP_K`].
    pub top_k: usize,
    pub expert_scale: Option<Vector>,
    pub router: Router,
}

/// How logits give scores and weights.
#[derive(Debug, Clone)]
pub enum Router {
    /// A score is the logit, and the weights are a softmax over the chosen logits.
    Softmax,
    /// The same, but the softmax is over all the logits.
    WholeSoftmax,
    Sigmoid(SigmoidRouter),
    /// A weight is `sqrt(softplus(logit))` over the sum of the chosen ones, and a score that root plus `bias`. With
    /// `given`, its `top_k` columns name the experts and scores play no part.
    RootSoftplus {
        bias: Vector,
        given: Option<View>,
    },
}

/// A weight is `sigmoid(logit)`, and a score that plus `bias`.
#[derive(Debug, Clone)]
pub struct SigmoidRouter {
    pub bias: Vector,
    /// The experts form this many equal runs of at least two, at most [`MAX_EXPERT_GROUPS`]. A group's score is the sum
    /// of its two best.
    pub groups: usize,
    /// Only experts of so many best groups are chosen. They have at least `top_k` in all.
    pub kept_groups: usize,
    /// Whether the chosen weights are divided by their sum.
    pub normalised: bool,
}

impl Route {
    pub fn softmax(logits: View, top_k: usize) -> Self {
        Self { logits, top_k, expert_scale: None, router: Router::Softmax }
    }
}

pub const MAX_EXPERT_GROUPS: usize = 32;
pub const MAX_EXPERTS: usize = 1024;
pub const MAX_TOP_K: usize = 32;

/// `out = residual + scale * Σ weight_i * down_e(unit(up_e(x)))` over the experts `e` that `route` names.
#[derive(Debug, Clone)]
pub struct Experts {
    pub x: View,
    /// The whole output of a [`Route`].
    pub route: View,
    pub unit: ExpertUnit,
    pub up: Linear,
    pub down: Linear,
    pub scale: f32,
    pub residual: Option<View>,
}

/// What lies between an expert's up and down projections.
#[derive(Debug, Clone)]
pub enum ExpertUnit {
    /// `glu(gate_e(x), up_e(x))`
    Gated(Linear, Glu),
    Plain(Activation),
}

impl Experts {
    pub fn gate(&self) -> Option<&Linear> {
        if let ExpertUnit::Gated(gate, _) = &self.unit { Some(gate) } else { None }
    }

    /// How many there are to choose from.
    pub fn count(&self) -> usize {
        self.up.weight.matrices.len()
    }

    /// The gate if there is one, then up, then down.
    pub fn stacks(&self) -> Vec<&Linear> {
        self.gate().into_iter().chain([&self.up, &self.down]).collect()
    }

    pub fn stacks_mut(&mut self) -> Vec<&mut Linear> {
        let gate = if let ExpertUnit::Gated(gate, _) = &mut self.unit { Some(gate) } else { None };
        gate.into_iter().chain([&mut self.up, &mut self.down]).collect()
    }

    pub fn top_k(&self) -> usize {
        self.route.width / 2
    }
}

#[derive(Debug, Clone)]
pub enum Elementwise {
    Glu {
        glu: Glu,
        gate: View,
        up: View,
    },
    /// `base + x * sigmoid(gate)`, where `gate` is one column.
    GatedAdd {
        base: View,
        x: View,
        gate: View,
    },
    /// `left` and `right` side by side.
    Concat {
        left: View,
        right: View,
    },
    /// `cap * tanh(x / cap)`
    SoftCap {
        x: View,
        cap: f32,
    },
    Activate {
        x: View,
        activation: Activation,
    },
    Add {
        left: View,
        right: View,
    },
    /// `x` is cut into as many equal runs as `factors` has columns, and each is multiplied by its own.
    Multiply {
        x: View,
        factors: View,
    },
    Clamp {
        x: View,
        low: f32,
        high: f32,
    },
    /// Those `columns` of `left` and `right` side by side, in that order. A negative one stands for zero.
    Pick {
        left: View,
        right: View,
        columns: Vector,
    },
}

impl OpKind {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::Input(_) => "input",
            Self::Norm(_) => "norm",
            Self::Matmul(_) => "matmul",
            Self::HeadMatmul(_) => "head_matmul",
            Self::RopeStore(_) => "rope_store",
            Self::Attend(_) => "attend",
            Self::SelfAttend(_) => "self_attend",
            Self::Conv(_) => "conv",
            Self::Scan(_) => "scan",
            Self::Route(_) => "route",
            Self::Experts(_) => "experts",
            Self::GatherRows(_) => "gather_rows",
            Self::Elementwise(_) => "elementwise",
            Self::Streams(_) => "streams",
            Self::Ngrams(_) => "ngrams",
            Self::Compress(_) => "compress",
            Self::StoreBlocks(_) => "store_blocks",
            Self::SelectBlocks(_) => "select_blocks",
        }
    }

    /// Whether it carries a state from row to row.
    pub fn is_recurrence(&self) -> bool {
        matches!(self, Self::Conv(_) | Self::Scan(_) | Self::Ngrams(_) | Self::Compress(_))
    }

    /// The index of that state in the cache.
    pub fn state_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Conv(Conv { state, .. })
            | Self::Scan(Scan { state, .. })
            | Self::Ngrams(Ngrams { state, .. })
            | Self::Compress(Compress { state, .. }) => Some(state),
            _ => None,
        }
    }

    /// The indices of the cache's layers that it uses.
    pub fn layers_mut(&mut self) -> Vec<&mut usize> {
        match self {
            Self::RopeStore(RopeStore { layer, .. })
            | Self::StoreBlocks(StoreBlocks { layer, .. })
            | Self::SelectBlocks(SelectBlocks { layer, .. }) => vec![layer],
            Self::Attend(Attend { layer, sparse, .. }) => {
                [layer].into_iter().chain(sparse.as_mut().and_then(|sparse| sparse.compressed.as_mut())).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn weights(&self) -> Vec<&Weight> {
        match self {
            Self::Embed(op) => vec![&op.table],
            Self::Matmul(op) => op.parts.iter().map(|part| &part.weight).collect(),
            Self::HeadMatmul(op) => vec![&op.stack.weight],
            Self::Experts(op) => op.stacks().into_iter().map(|part| &part.weight).collect(),
            _ => Vec::new(),
        }
    }

    /// Every view that the op reads.
    pub fn inputs(&self) -> Vec<View> {
        self.clone().inputs_mut().into_iter().map(|view| *view).collect()
    }

    pub fn inputs_mut(&mut self) -> Vec<&mut View> {
        let views = match self {
            Self::Input(_) => vec![],
            Self::Embed(op) => {
                vec![op.media.as_mut(), if let Lookup::Listed(list) = &mut op.index { Some(list) } else { None }]
            }
            Self::SelfAttend(op) => vec![Some(&mut op.q), Some(&mut op.keys.k), Some(&mut op.keys.v)],
            Self::Norm(op) => vec![Some(&mut op.x), op.gate.as_mut().map(|gate| &mut gate.1), op.residual.as_mut()],
            Self::Matmul(op) => vec![Some(&mut op.x), op.residual.as_mut()],
            Self::RopeStore(op) => {
                let (k, v) = op.store.as_mut().map(|store| (&mut store.k, &mut store.v)).unzip();
                vec![Some(&mut op.q), k, v]
            }
            Self::Attend(op) => {
                let chosen = op.sparse.as_mut().and_then(|sparse| sparse.chosen.as_mut());
                vec![Some(&mut op.q), op.gate.as_mut().map(|gate| &mut gate.0), chosen]
            }
            Self::Streams(op) => op.views_mut(),
            Self::Ngrams(op) => vec![Some(&mut op.tokens)],
            Self::Compress(op) => vec![Some(&mut op.x), op.scores.as_mut()],
            Self::StoreBlocks(op) => vec![Some(&mut op.x)],
            Self::SelectBlocks(op) => vec![Some(&mut op.q), op.weights.as_mut()],
            Self::Conv(Conv { x, .. }) | Self::HeadMatmul(HeadMatmul { x, .. }) => vec![Some(x)],
            Self::Scan(op) => {
                let own = match &mut op.kind {
                    ScanKind::Mamba { gate: view, .. }
                    | ScanKind::DeltaNet { beta: view, .. }
                    | ScanKind::ChannelDeltaNet { beta: view, .. } => Some(view),
                    ScanKind::Mamba2 { .. } => None,
                };
                vec![Some(&mut op.x), Some(&mut op.b), Some(&mut op.c), Some(&mut op.dt), own]
            }
            Self::Route(op) => {
                let given = if let Router::RootSoftplus { given, .. } = &mut op.router { given.as_mut() } else { None };
                vec![Some(&mut op.logits), given]
            }
            Self::Experts(op) => vec![Some(&mut op.x), Some(&mut op.route), op.residual.as_mut()],
            Self::GatherRows(x)
            | Self::Elementwise(
                Elementwise::SoftCap { x, .. } | Elementwise::Activate { x, .. } | Elementwise::Clamp { x, .. },
            ) => vec![Some(x)],
            Self::Elementwise(Elementwise::Glu { gate, up, .. }) => vec![Some(gate), Some(up)],
            Self::Elementwise(
                Elementwise::Concat { left, right }
                | Elementwise::Add { left, right }
                | Elementwise::Pick { left, right, .. },
            ) => {
                vec![Some(left), Some(right)]
            }
            Self::Elementwise(Elementwise::Multiply { x, factors }) => vec![Some(x), Some(factors)],
            Self::Elementwise(Elementwise::GatedAdd { base, x, gate }) => vec![Some(base), Some(x), Some(gate)],
        };
        views.into_iter().flatten().collect()
    }
}
