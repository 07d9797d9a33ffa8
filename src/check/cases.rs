//! The checks: one small program each, at awkward sizes and at the sizes of real models.

use super::random::{Random, TOKENS};
use crate::program::*;
use crate::quant::DType;

/// Kernels that compute in f32.
pub(super) const EXACT: f32 = 1e-4;
/// Kernels that may round their operands to f16.
pub(super) const HALF: f32 = 5e-3;
/// Kernels that may round their operands to int8: a rounding error is 0.4% of a typical value, and this is ten of them.
pub(super) const INT8: f32 = 4e-2;

const CLAMPED: Glu = Glu::Clamped { alpha: 1.702, limit: 1.25 };

/// Decode of one and of several sequences, and prefill.
const ROWS: &[&[usize]] = &[&[1], &[1, 2], &[1, 1, 1, 5], &[14, 23]];
/// Three sequences that cross pages and scan chunks, in prefill, decode and both at once.
const RAGGED: &[&[usize]] = &[&[1], &[70, 3], &[1, 1, 1], &[2, 0, 31], &[1, 37, 1], &[0, 1], &[1, 1, 1]];
const SHORT: &[&[usize]] = &[&[35], &[1, 2], &[1, 1]];
/// Long enough that decode attention is split.
const LONG: &[&[usize]] = &[&[300], &[290, 5], &[1, 1], &[3], &[1]];

pub struct Case {
    pub name: String,
    pub tolerance: f32,
    /// For each step, the rows of each sequence.
    pub(super) steps: Vec<Vec<usize>>,
    /// For each sequence, the cells of random data that it starts with. Without any, the pools start as NaN.
    pub(super) depths: Vec<usize>,
    pub(super) cache_type: CacheType,
    pub(super) first_position: u32,
    /// Whether every second span is bidirectional.
    pub(super) bidirectional: bool,
    pub(super) top_k: usize,
    build: Box<dyn Fn(&mut Random) -> OpKind + Send + Sync>,
}

impl Case {
    pub(super) fn new(
        name: impl Into<String>,
        tolerance: f32,
        steps: &[&[usize]],
        build: impl Fn(&mut Random) -> OpKind + Send + Sync + 'static,
    ) -> Self {
        let steps = steps.iter().map(|step| step.to_vec()).collect();
        Self {
            name: name.into(),
            tolerance,
            steps,
            depths: Vec::new(),
            cache_type: CacheType::F16,
            first_position: 0,
            bidirectional: false,
            top_k: 0,
            build: Box::new(build),
        }
    }

    pub(super) fn program(&self, seed: u64) -> Program {
        let mut random = Random::new(seed);
        let last = (self.build)(&mut random);
        random.ops.push(last);
        random.ops.finish()
    }
}

pub fn all() -> Vec<Case> {
    let mut cases = Vec::new();
    for &dtype in DType::ALL {
        cases.extend([embed(dtype), matmul(dtype), experts(dtype, 5, 2)]);
    }
    let families = [fused_matmuls, norms, elementwise, attention, convolutions, scans, routes, shortlists];
    cases.extend(families.into_iter().flat_map(|family| family()));
    cases.push(experts(DType::Q4_0, 512, 10));
    cases.push(Case { steps: vec![vec![150]], ..experts(DType::Q8_0, 3, 2) });
    cases
}

pub(super) fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::F32 => EXACT,
        DType::F16 | DType::BF16 => HALF,
        _ => INT8,
    }
}

/// An odd number of the type's blocks.
fn awkward(dtype: DType) -> usize {
    match dtype.block_len() {
        1 => 203,
        256 => 768,
        block => 9 * block,
    }
}

fn embed(dtype: DType) -> Case {
    // Backends may merge a block's scales into one f16 when they repack it.
    Case::new(format!("embed {dtype}"), HALF, &ROWS[2..], move |r| {
        OpKind::Embed(Embed { table: r.linear(dtype, 1, TOKENS, awkward(dtype), false).weight, scale: 1.5 })
    })
}

pub fn plain(x: View, parts: Vec<Linear>) -> Matmul {
    Matmul { x, norm: None, parts, glu: None, scale: 1.0, residual: None }
}

fn matmul(dtype: DType) -> Case {
    Case::new(format!("matmul {dtype}"), tolerance(dtype), ROWS, move |r| {
        OpKind::Matmul(plain(r.input(awkward(dtype)), vec![r.linear(dtype, 1, 77, awkward(dtype), false)]))
    })
}

fn fused_matmuls() -> Vec<Case> {
    use DType::*;
    let mut cases = Vec::new();
    for types in [[F16, F16, F32, BF16], [Q4_K, Q6_K, Q8_0, F32], [Q4_0; 4]] {
        let name = format!("matmul norm, four parts from {}, bias, residual", types[0]);
        cases.push(Case::new(name, tolerance(types[0]), ROWS, move |r| {
            let parts = types.iter().zip([64, 35, 16, 1]).map(|(&dtype, rows)| r.linear(dtype, 1, rows, 512, true));
            let parts = parts.collect();
            let (norm, residual) = (Some(r.rms(512)), Some(r.inset(116)));
            OpKind::Matmul(Matmul { norm, residual, scale: 0.7, ..plain(r.inset(512), parts) })
        }));
    }
    for first in [Q4_K, Q5_K] {
        cases.push(Case::new(format!("matmul {first} beside Q6_K"), INT8, &ROWS[..2], move |r| {
            let parts = [(first, 64), (first, 19), (Q6_K, 21)].map(|(dtype, rows)| r.linear(dtype, 1, rows, 768, true));
            let (norm, residual) = (Some(r.rms(768)), Some(r.inset(104)));
            OpKind::Matmul(Matmul { norm, residual, ..plain(r.inset(768), parts.into()) })
        }));
    }
    for (glu, gate, up) in
        [(Glu::Silu, Q8_0, Q8_0), (Glu::Gelu, F16, F16), (CLAMPED, F32, F32), (Glu::Silu, Q5_K, IQ4_XS)]
    {
        cases.push(Case::new(format!("matmul glu {gate} {up}"), tolerance(gate), ROWS, move |r| {
            let parts = [gate, up].map(|dtype| r.linear(dtype, 1, 83, 256, glu == CLAMPED)).into();
            let (norm, residual) = (Some(r.rms(256)), (gate != up).then(|| r.inset(83)));
            OpKind::Matmul(Matmul { norm, residual, glu: Some(glu), ..plain(r.input(256), parts) })
        }));
    }
    let shapes: [(_, _, _, &[&[usize]]); 7] = [
        (F16, 9, 20_000, &[&[1]]),
        (F16, 9, 2048, &[&[6], &[13]]),
        (Q4_0, 15_400, 32, &[&[66]]),
        (Q4_K, 20, 14_336, &[&[1], &[18]]),
        (MXFP4, 20, 2880, &[&[1], &[18]]),
        (Q8_0, 262_144, 32, &[&[1]]),
        (Q4_0, 290, 64, &[&[150, 131]]),
    ];
    for (dtype, rows, cols, steps) in shapes {
        cases.push(Case::new(format!("matmul {dtype} {rows}x{cols}"), tolerance(dtype), steps, move |r| {
            OpKind::Matmul(plain(r.input(cols), vec![r.linear(dtype, 1, rows, cols, false)]))
        }));
    }
    cases
}

fn norms() -> Vec<Case> {
    let kinds =
        [(5376, 1, None), (101, 1, None), (32, 6, None), (256, 2, Some(Gating::Before)), (64, 5, Some(Gating::After))];
    let case = |(group, count, gating): (usize, usize, Option<Gating>)| {
        Case::new(format!("norm {count}x{group}"), EXACT, ROWS, move |r| {
            let width = group * count;
            let (gate, residual) =
                (gating.map(|when| (when, r.inset(width))), gating.is_none().then(|| r.inset(width)));
            OpKind::Norm(Norm { x: r.inset(width), rms: r.rms(width), group, gate, residual, scale: 0.8 })
        })
    };
    kinds.map(case).into()
}

fn elementwise() -> Vec<Case> {
    let wide = |r: &mut Random| r.table(75, |rng, _| 400.0 * (rng.f32() - 0.5).powi(3) * 4.0);
    let case = |name: &str, build: Box<dyn Fn(&mut Random) -> Elementwise + Send + Sync>| {
        Case::new(format!("elementwise {name}"), EXACT, ROWS, move |r| OpKind::Elementwise(build(r)))
    };
    let glu = |name, glu| case(name, Box::new(move |r| Elementwise::Glu { glu, gate: wide(r), up: r.inset(75) }));
    vec![
        glu("silu", Glu::Silu),
        glu("gelu", Glu::Gelu),
        glu("clamped", CLAMPED),
        case("gated add", Box::new(|r| Elementwise::GatedAdd { base: r.inset(75), x: r.input(75), gate: r.inset(1) })),
        case(
            "concat of an input",
            Box::new(|r| Elementwise::Concat { left: r.inset(9), right: r.ops.push(OpKind::Input(131)) }),
        ),
        case("soft cap", Box::new(move |r| Elementwise::SoftCap { x: wide(r), cap: 2.0 })),
    ]
}

#[derive(Clone, Copy)]
struct Heads {
    heads: usize,
    kv_heads: usize,
    dim: usize,
    rotated: usize,
    pairing: Pairing,
    window: Option<usize>,
    /// Norms, a soft cap, sinks and a gate.
    extras: bool,
}

impl Heads {
    fn new(heads: usize, kv_heads: usize, dim: usize) -> Self {
        Self { heads, kv_heads, dim, rotated: dim, pairing: Pairing::Halves, window: None, extras: false }
    }

    /// The op, and the gate that lies between Q's heads.
    fn rope_store(self, r: &mut Random) -> (RopeStore, Option<(View, usize)>) {
        let Self { heads, kv_heads, dim, extras, .. } = self;
        // Another layer comes first, so that this one does not start its page.
        r.ops.kv_layer(self.window, 1, 32);
        let layer = r.ops.kv_layer(self.window, kv_heads, dim);
        let q_stride = if extras { 2 * dim } else { dim };
        let widths = [heads * q_stride, kv_heads * dim, kv_heads * dim];
        let [q, k, v] = if extras { r.inset(widths.iter().sum()) } else { r.input(widths.iter().sum()) }.split(widths);
        let [q_norm, k_norm, v_norm] = [(); 3].map(|()| extras.then(|| r.rms(dim)));
        let frequencies = (0..self.rotated / 2).map(|pair| 1e4_f32.powf(-2.0 * pair as f32 / self.rotated as f32));
        let rope = Rope { frequencies: frequencies.collect(), magnitude: 1.2, pairing: self.pairing };
        let store = Some(Store { k, v, k_norm, v_norm });
        let gate = extras.then(|| (q.columns(dim, q.width - dim), q_stride));
        (RopeStore { q, q_stride, heads, q_norm, rope, layer, store }, gate)
    }
}

fn attend(label: &str, steps: &[&[usize]], shape: Heads) -> Case {
    let Heads { heads, kv_heads, dim, extras, .. } = shape;
    Case::new(format!("attend {heads}/{kv_heads}x{dim} {label}"), HALF, steps, move |r| {
        let (rope_store, gate) = shape.rope_store(r);
        let (layer, q) = (rope_store.layer, r.ops.push(OpKind::RopeStore(rope_store)));
        let (soft_cap, sinks) = (extras.then_some(3.0), extras.then(|| r.vector(heads, -1.0, 3.0)));
        OpKind::Attend(Attend { q, heads, layer, scale: (dim as f32).sqrt().recip(), soft_cap, sinks, gate })
    })
}

/// Scores that lie tens apart, so that the running maximum keeps moving.
fn peaked() -> Case {
    Case::new("attend 2/1x64 peaked", INT8, &[&[200, 3], &[1, 1], &[1]], |r| {
        let (op, _) = Heads::new(2, 1, 64).rope_store(r);
        let (layer, q) = (op.layer, r.ops.push(OpKind::RopeStore(op)));
        OpKind::Attend(Attend { q, heads: 2, layer, scale: 1.0, soft_cap: None, sinks: None, gate: None })
    })
}

fn attention() -> Vec<Case> {
    let base = Heads::new(6, 2, 64);
    let far = |label: &str, shape: Heads, store: bool| {
        let build = move |r: &mut Random| {
            let (op, _) = shape.rope_store(r);
            OpKind::RopeStore(RopeStore { store: op.store.filter(|_| store), ..op })
        };
        Case { first_position: 500_000, ..Case::new(format!("rope_store {label}"), HALF, ROWS, build) }
    };
    let quantised = |k, v| Case {
        cache_type: CacheType { k, v },
        tolerance: INT8,
        ..attend(&format!("cache {k} {v}"), RAGGED, Heads { window: Some(50), ..base })
    };
    vec![
        far("adjacent", Heads { pairing: Pairing::Adjacent, ..base }, true),
        far("partial, norms, Q only", Heads { rotated: 16, extras: true, ..base }, false),
        attend("adjacent", RAGGED, Heads { pairing: Pairing::Adjacent, ..base }),
        attend("no rotation", SHORT, Heads { rotated: 0, ..Heads::new(3, 3, 80) }),
        attend("partial", SHORT, Heads { rotated: 32, pairing: Pairing::Adjacent, ..Heads::new(2, 1, 96) }),
        attend("ragged", RAGGED, Heads::new(7, 1, 128)),
        attend("norms, cap, sinks, gate", RAGGED, Heads { extras: true, rotated: 16, window: Some(33), ..base }),
        attend("window of 1", SHORT, Heads { window: Some(1), ..Heads::new(2, 1, 32) }),
        attend("window of 7", RAGGED, Heads { window: Some(7), ..Heads::new(2, 2, 16) }),
        attend("gate", SHORT, Heads { extras: true, rotated: 64, ..Heads::new(6, 1, 256) }),
        attend("wide", SHORT, Heads::new(8, 1, 512)),
        attend("many heads", SHORT, Heads::new(20, 1, 64)),
        attend("long", LONG, Heads::new(2, 1, 64)),
        attend("long", LONG, Heads::new(1, 1, 256)),
        attend("long window, sinks", LONG, Heads { window: Some(270), extras: true, ..Heads::new(1, 1, 64) }),
        Case { bidirectional: true, ..attend("bidirectional", RAGGED, Heads { window: Some(40), ..base }) },
        Case { bidirectional: true, ..attend("bidirectional", LONG, Heads::new(1, 1, 80)) },
        Case {
            cache_type: CacheType { k: DType::Q8_0, v: DType::Q8_0 },
            tolerance: INT8,
            ..attend("cache Q8_0, drafts", &[&[130], &[8, 7]], Heads::new(5, 1, 160))
        },
        Case {
            cache_type: CacheType { k: DType::Q8_0, v: DType::Q8_0 },
            tolerance: INT8,
            ..attend("cache Q8_0, split", &[&[150], &[1, 1]], Heads::new(2, 1, 256))
        },
        attend("split, many heads", &[&[135], &[1, 1]], Heads::new(9, 1, 64)),
        peaked(),
        quantised(DType::Q8_0, DType::Q8_0),
        quantised(DType::Q8_0, DType::F16),
        quantised(DType::F16, DType::Q8_0),
    ]
}

fn convolutions() -> Vec<Case> {
    let case = |(channels, taps): (usize, usize)| {
        Case::new(format!("conv {channels}x{taps}"), EXACT, RAGGED, move |r| {
            let (weight, bias) = (r.vector(channels * taps, -1.0, 1.0), r.vector(channels, -1.0, 1.0));
            r.ops.state(7);
            let state = r.ops.state((taps - 1) * channels);
            OpKind::Conv(Conv { x: r.inset(channels), taps, weight, bias, state })
        })
    };
    [(300, 4), (37, 2), (64, MAX_TAPS)].map(case).into()
}

fn scan(kind: &'static str, steps: &[&[usize]], sizes: [usize; 4], tiled_groups: bool) -> Case {
    let [heads, head_dim, state_dim, groups] = sizes;
    Case::new(format!("scan {kind} {heads}x{head_dim}x{state_dim} in {groups}"), HALF, steps, move |r| {
        let (width, bc) = (heads * head_dim, groups * state_dim);
        let (kind, rates) = match kind {
            "mamba" => (ScanKind::Mamba { skip: r.vector(heads, -1.0, 1.0), gate: r.inset(heads) }, heads * state_dim),
            "mamba2" => (ScanKind::Mamba2 { skip: r.vector(heads, -1.0, 1.0) }, heads),
            _ => (ScanKind::DeltaNet { beta: r.inset(heads), eps: 1e-6 }, heads),
        };
        // From a memory of hundreds of rows to decay that underflows within a chunk.
        let a = (0..rates).map(|index| -[0.02, 12.0, 0.3][index % 3]).collect();
        let [x, b, c] = r.inset(width + 2 * bc).split([width, bc, bc]);
        let (dt, dt_bias) = (r.inset(heads), r.vector(heads, -2.0, 1.0));
        r.ops.state(7);
        let state = r.ops.state(width * state_dim);
        OpKind::Scan(Scan { kind, x, b, c, dt, dt_bias, a, heads, head_dim, state_dim, groups, tiled_groups, state })
    })
}

fn scans() -> Vec<Case> {
    const CHUNKS: &[&[usize]] = &[&[131], &[1], &[64], &[1]];
    vec![
        scan("mamba", RAGGED, [75, 1, 16, 1], false),
        scan("mamba2", RAGGED, [6, 24, 64, 2], false),
        scan("mamba2", CHUNKS, [2, 64, 128, 1], false),
        scan("mamba2", SHORT, [2, 80, 256, 2], false),
        scan("deltanet", RAGGED, [6, 32, 48, 2], false),
        scan("deltanet", RAGGED, [4, 64, 64, 2], true),
        scan("deltanet", CHUNKS, [2, 128, 128, 1], true),
    ]
}

fn routes() -> Vec<Case> {
    let case = |(count, top_k, ties): (usize, usize, bool)| {
        Case::new(format!("route {top_k} of {count}"), 1e-5, ROWS, move |r| {
            let logits = if ties { r.table(count, |rng, _| f32::from(rng.i8(-2..2))) } else { r.inset(count) };
            OpKind::Route(Route { logits, top_k, expert_scale: ties.then(|| r.vector(count, 0.5, 2.0)) })
        })
    };
    [(8, 2, false), (37, 5, true), (3, 3, false), (512, 10, false), (MAX_EXPERTS, MAX_TOP_K, true)].map(case).into()
}

fn shortlists() -> Vec<Case> {
    const WIDTH: usize = 8269;
    let case = |(top_k, ties): (usize, bool)| {
        let build = move |r: &mut Random| {
            let x = if ties { r.table(WIDTH, |rng, _| f32::from(rng.i8(..-64))) } else { r.input(WIDTH) };
            OpKind::GatherRows(x)
        };
        Case { top_k, ..Case::new(format!("top {top_k} of {WIDTH}"), 1e-6, &[&[1], &[1, 2], &[10]], build) }
    };
    [(1, false), (16, false), (13, true), (5000, false)].map(case).into()
}

fn experts(dtype: DType, count: usize, top_k: usize) -> Case {
    // Two products in a row, each with its own rounding.
    let tolerance = 2.0 * tolerance(dtype);
    Case::new(format!("experts {dtype} {top_k} of {count}"), tolerance, &[&[1], &[1, 2], &[35]], move |r| {
        let (width, hidden) = match dtype.block_len() {
            1 => (50, 70),
            256 => (256, 256),
            block => (2 * block, 3 * block),
        };
        let logits = r.input(count);
        let route = r.ops.push(OpKind::Route(Route { logits, top_k, expert_scale: None }));
        let biased = matches!(dtype, DType::MXFP4 | DType::F32);
        let [gate, up] = [(); 2].map(|()| r.linear(dtype, count, hidden, width, biased));
        let down = r.linear(dtype, count, 45, hidden, biased);
        let (glu, residual) = (if biased { CLAMPED } else { Glu::Silu }, biased.then(|| r.inset(45)));
        OpKind::Experts(Experts { x: r.input(width), route, gate, up, down, glu, scale: 0.6, residual })
    })
}
